import pytest

import mlx_hyds
from mlx_hyds.converter.plan.ladder import ladder
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.plan.recipe import BUILT_IN, load_recipe
from mlx_hyds.converter.source import open_source
from mlx_hyds.errors import InputError

RECIPE = """version = 1
description = "größer am\u00a0Ende"

[[rule]]
tensors = ["all"]
bits = 4
group_size = 32

[[rule]]
tensors = ["expert_down"]
last_layers = 1
mode = "mxfp8"

[[rule]]
tensors = ["attention", "head"]
layers = [0]
mode = "keep"
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_last_rule_that_covers_a_tensor_decides(release, tmp_path, encoding, newline):
    (tmp_path / "mine.toml").write_text(RECIPE, encoding=encoding, newline=newline)
    plan = mlx_hyds.convert(
        release("bf16", "mtp"), tmp_path / "out", recipe=tmp_path / "mine.toml", dry_run=True
    )
    expected = {
        "model.layers.2.mlp.switch_mlp.down_proj": "mxfp8",
        "model.layers.2.mlp.switch_mlp.up_proj": "4-bit/32",
        "model.layers.1.mlp.switch_mlp.down_proj": "4-bit/32",
        "model.mtp_layers.0.mlp.switch_mlp.down_proj": "4-bit/32",
        "model.layers.0.self_attn.linear_gate": "bfloat16",
        "model.layers.0.self_attn.indexer.wk": "4-bit/32",
        "model.layers.1.self_attn.linear_gate": "4-bit/32",
        "model.layers.1.mlp.gate": "bfloat16",
        "lm_head": "4-bit/32",
    }
    assert {module: str(plan.formats[f"{module}.weight"]) for module in expected} == expected


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_recipe_survives_being_written_out(name, tmp_path):
    recipe = load_recipe(name).with_layers((0, 2), load_recipe("2.5bit"))
    (tmp_path / "copy.toml").write_text(recipe.as_toml())
    assert load_recipe(tmp_path / "copy.toml").rules == recipe.rules


@pytest.mark.parametrize("portable", [False, True])
def test_each_step_of_fit_is_a_named_recipe_and_no_larger_than_the_last(release, portable):
    source = open_source(release("bf16", "mtp"))
    recipes = ladder(source, portable)
    assert recipes == [load_recipe(recipe.name) for recipe in recipes]
    plans = [Plan(source, recipe, source.dtype) for recipe in recipes]
    sizes = [plan.total_bytes for plan in plans]
    assert sizes == sorted(sizes, reverse=True)
    assert all(plan.portable for plan in plans) == portable


@pytest.mark.parametrize(
    ("better", "experts", "attention"), [("trellis3", 3, 4), ("lossless", 0, 0)]
)
def test_raised_layers_take_the_better_recipe_s_experts(release, better, experts, attention):
    source = open_source(release("bf16"))
    recipe = load_recipe("trellis2").with_layers((2,), load_recipe(better))
    formats = Plan(source, recipe, source.dtype).formats
    modules = "mlp.switch_mlp.up_proj", "self_attn.o_proj"
    bits = [[formats[f"model.layers.{n}.{each}.weight"].bits for each in modules] for n in (1, 2)]
    assert bits == [[2, 4], [experts, attention]]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 1", "version = 2", "version must be 1, not 2"),
        ("version = 1", "", "version must be 1, not None"),
        ("bits = 4", "bit = 4", "rule 1: a key must be tensors, mode, .* not 'bit'"),
        ("bits = 4", "", "rule 1: mode affine needs bits: 2, 3, "),
        ("bits = 4", 'bits = "4"', "not '4'"),
        ("bits = 4", "bits = 4.0", "not 4.0"),
        ("bits = 4", "bits: 4", "line 6"),
        ("group_size = 32", "group_size = 48", "must be 32, 64 or 128, not 48"),
        ('["all"]', '"all"', "tensors must be a list"),
        ('["all"]', '["router"]', "not 'router'"),
        ('["all"]', '[["all"]]', r"not \['all'\]"),
        ('"keep"', '"keep"\nbits = 8', "takes neither"),
        ('"mxfp8"', '"trellis"', "rule 2: mode trellis needs bits: 2, 3 or 4"),
        (
            '"mxfp8"',
            '"trellis"\nbits = 3',
            "either all projections of .*layers.2.* must be trellis",
        ),
        ('"mxfp8"', '"trellis"\nbits = 3\ngroup_size = 64', "takes no group_size"),
        ('"keep"', '"trellis"\nbits = 2', "in mode trellis must be experts, .* not 'attention'"),
        ("version = 1", "version = 1\ncalibrate = 1", "calibrate must be true or false"),
        ("[0]", "[-1]", "rule 3: each of layers must be .* 0, not -1"),
        ('tensors = ["all"]', "", "rule 1: tensors is missing"),
        ("[0]", "3", "layers must be a list"),
        ("[0]", "[3]", "names layer 3, but the last one is 2"),
        ("[[rule]]", "[[rules]]", "not 'rules'"),
        ("größer", r"\u001b[2J", "one line of text"),
    ],
)
def test_a_bad_recipe_is_refused_by_its_cause(release, tmp_path, old, new, cause):
    (tmp_path / "bad.toml").write_text(RECIPE.replace(old, new))
    with pytest.raises(InputError, match=cause):
        mlx_hyds.convert(release("bf16"), tmp_path / "out", recipe=tmp_path / "bad.toml")


def test_a_tilde_means_home_only_where_a_shell_would_say_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "~mine.toml").write_text(RECIPE)
    assert load_recipe("~mine.toml").rules == load_recipe("~/~mine.toml").rules
