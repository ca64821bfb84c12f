"""Every release at its real size, as sparse files."""

import csv
import functools
import json
import math
import re
from collections import Counter
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

import mlx_hyds
from devtools.releases import RELEASES, load, published, sparse_community_hy4, sparse_release
from mlx_hyds import settings
from mlx_hyds.checkpoint.header import DTYPES
from mlx_hyds.converter import report, slices
from mlx_hyds.converter.calibrate.calibrate import calibration_for
from mlx_hyds.converter.choices import describe as describe_choices
from mlx_hyds.converter.convert import Conversion
from mlx_hyds.converter.plan.classes import class_of
from mlx_hyds.converter.plan.fit import plan_to_fit, plans_to_fit
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.plan.recipe import load_recipe
from mlx_hyds.converter.source import open_source
from mlx_hyds.errors import InputError
from mlx_hyds.mac import Mac
from mlx_hyds.models import budget, read_config
from mlx_hyds.settings import GIB
from tests.converter.test_stored import STORED

pytestmark = pytest.mark.slow

# The numbers of tensors and their bytes that the makers' own indexes give.
TOTALS = {
    "flash": (69_187, 159_609_485_896),
    "flash-0731": (72_317, 166_878_536_440),
    "pro": (145_116, 864_704_792_696),
    "pro-0813": (149_782, 892_727_580_904),
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    return functools.cache(
        lambda name: open_source(sparse_release(tmp_path_factory.mktemp(name), name))
    )


def plan(source, recipe):
    return Plan(source, load_recipe(recipe), mx.bfloat16)


def listed_deepseek(name):
    listing = json.loads(published(f"deepseek-v4/tensors/{name}.json").read_text())
    for tensor in listing["tensors"]:
        experts = range(listing["n_routed_experts"] if "{E}" in tensor["name"] else 1)
        for layer in tensor.get("N", [0]):
            for expert in experts:
                yield tensor["name"].format(N=layer, E=expert), tensor["dtype"], tensor["shape"]


def listed_hy4(name):
    lines = published("hy4/tensors.reconstructed.tsv").read_text().splitlines()
    for row in csv.DictReader(lines, delimiter="\t"):
        layers = row["layers"].split(",")
        if span := re.fullmatch(r"(\d+)-(\d+)", row["layers"]):
            layers = range(int(span[1]), int(span[2]) + 1)
        dtype = row["dtype_bf16_release" if name == "hy4" else "dtype_fp8_release"]
        for layer in layers:
            yield row["name"].format(i=layer), dtype, row["shape"].split("x")
            if dtype == "F8_E4M3":
                yield row["fp8_scale_name"].format(i=layer), "U8", row["fp8_scale_shape"].split("x")


@pytest.mark.parametrize("name", [*TOTALS, "hy4", "hy4-fp8"])
def test_the_fixtures_have_the_published_tensors_and_config(opened, name):
    listed = listed_deepseek(name) if name in TOTALS else listed_hy4(name)
    expected = {key: (DTYPES[label], tuple(map(int, shape))) for key, label, shape in listed}
    assert {k: (t.dtype, t.shape) for k, t in opened(name).checkpoint.tensors.items()} == expected
    file = f"deepseek-v4/{name}/config.json" if name in TOTALS else "hy4/config.reconstructed.json"
    assert read_config(json.loads(published(file).read_text())) == opened(name).config


@pytest.mark.parametrize("name", RELEASES)
def test_each_row_of_each_tensor_is_planned_exactly_once(opened, name):
    source = opened(name)
    tensors, rows = source.checkpoint.tensors, Counter()
    for weight in source.weights.values():
        each = weight.shape[-1] if weight.transposed else weight.rows // len(weight.pieces)
        for stored, _ in weight.pieces:
            rows[stored.names] += each
    assert sorted(name for names in rows for name in names) == sorted(tensors)
    assert all(count == math.prod(tensors[names[0]].shape[:-1]) for names, count in rows.items())
    assert source.drafter == RELEASES[name][2]
    if name in TOTALS:
        assert (len(tensors), sum(tensor.nbytes for tensor in tensors.values())) == TOTALS[name]
    lossless = plan(source, "lossless")
    assert all(map(lossless.is_exact, source.weights.values()))


def test_sizes_agree_with_independent_arithmetic(opened):
    hy4, flash = opened("hy4"), opened("flash")
    assert sum(math.prod(weight.shape) for weight in hy4.weights.values()) == 779_960_992_733

    def without_drafter(plan, size):
        return sum(size(w) for name, w in plan.source.weights.items() if "mtp" not in name) / 1e9

    lossless, four_bits = plan(flash, "lossless"), plan(hy4, "4bit")
    assert round(without_drafter(lossless, lossless.nbytes), 1) == 156.2
    assert round(without_drafter(four_bits, four_bits.nbytes)) == 446
    assert without_drafter(four_bits, four_bits.bytes_per_token) == pytest.approx(39.9, abs=0.3)


def test_no_slice_of_the_largest_tensors_is_large(opened):
    for name in ("lm_head.weight", "model.layers.1.mlp.switch_mlp.up_proj.weight"):
        weight = opened("hy4").weights[name]
        parts = list(slices.cut(weight))
        assert [part.start for part in parts] + [weight.rows] == [0] + [part.stop for part in parts]
        assert max(part.stop - part.start for part in parts) * weight.shape[-1] <= 2**24


@functools.cache
def choices(opened, name, gib, portable=False):
    plans = plans_to_fit(opened(name), Mac.with_memory(gib), mx.bfloat16, portable=portable)
    return {prefer: plan for plan in plans for prefer in plan.preferences}


def fitted_once(opened, name, gib, portable=False):
    return choices(opened, name, gib, portable)["quality"]


def fitted(source, gib, context=None):
    return plan_to_fit(source, Mac.with_memory(gib), mx.bfloat16, context)


@pytest.mark.parametrize(
    ("name", "gib", "portable", "experts", "drafter", "context"),
    [
        ("flash-0731", 96, False, {"2-bit trellis", "3-bit trellis"}, "dspark", 2**17),
        ("flash-0731", 96, True, {"2-bit/64", "2-bit/128"}, None, 2**17),
        ("flash-0731", 128, False, {"3-bit trellis", "mxfp4"}, "dspark", 2**17),
        ("flash-0731", 192, False, {"mxfp4"}, "dspark", 2**18),
        ("hy4-fp8", 256, False, {"2-bit trellis", "3-bit trellis"}, "mtp", 2**15),
        ("hy4-fp8", 512, False, {"4-bit/64", "5-bit/64"}, "mtp", 2**17),
        ("pro-0813", 512, False, {"2-bit trellis", "3-bit trellis"}, "dspark", 2**17),
    ],
)
def test_the_largest_plan_stays_under_95_percent_and_the_rest_is_context(
    opened, name, gib, portable, experts, drafter, context
):
    made = fitted_once(opened, name, gib, portable)
    facts, text = report.summary(made, 0, None), report.describe(made, 0, None)
    limit, config = facts["wired_limit_mb"] * 2**20, made.source.config
    cache = budget.cache_bytes(config, facts["context"], drafter=drafter)
    draft_head = config.vocab_size * config.hidden_size * 4.5 / 8 if drafter else 0
    besides = draft_head + cache + budget.scratch_bytes(config)
    assert facts["weight_bytes"] + besides == facts["needed_bytes"]
    assert 0.94 * limit < facts["needed_bytes"] <= 0.95 * limit <= 0.95 * (gib - 8) * GIB
    assert limit == (gib - 8) * GIB or facts["context"] == config.max_position_embeddings
    assert facts["context"] >= context
    assert (facts["drafter"], facts["streams"]) == (drafter, False)
    routed = {str(f) for k, f in made.formats.items() if re.match(r"model\.layers.*switch_mlp", k)}
    assert routed == experts
    assert ("Only mlx_hyds reads" in text) == ("3-bit trellis" in experts) != facts["portable"]
    assert ("nobody has measured" in text) == min(experts).startswith("2")
    assert f"iogpu.wired_limit_mb={facts['wired_limit_mb']}" in text


@pytest.mark.parametrize(
    ("name", "gib", "recipes", "sudo"),
    [
        ("flash-0731", 96, ("trellis2+", "trellis2+", "trellis2+"), True),
        ("flash-0731", 128, ("trellis2.3+", "trellis3+", "trellis2.3+"), False),
        ("flash-0731", 192, ("lossless", "lossless", "fast"), True),
        ("hy4-fp8", 256, ("trellis2+", "trellis2+", "trellis2+"), True),
        ("hy4-fp8", 512, ("lean4+", "4bit+", "lean4+"), False),
        ("pro-0813", 512, ("trellis2.3+", "trellis2.3+", "trellis2.3+"), True),
    ],
)
def test_the_default_needs_sudo_only_for_the_release_or_to_save_the_last_bits(
    opened, name, gib, recipes, sudo
):
    plans = choices(opened, name, gib, False)
    assert tuple(plans[each].recipe.name for each in ("default", "quality", "speed")) == recipes
    default, started = plans["default"], Mac.with_memory(gib).limit
    assert default.drafter and default.context >= 2**17
    assert (default.needed_bytes > 0.95 * started) == default.streams(started) == sudo
    assert ("sysctl" in report.describe(default, 0, None)) == sudo


def test_a_first_run_shows_each_choice_with_its_cost(opened, tmp_path):
    plans = choices(opened, "flash-0731", 128, False)
    offers = [Conversion(plans[prefer], tmp_path) for prefer in ("default", "quality")]
    _, default, quality, _ = describe_choices(offers, tmp_path).split("\n\n")
    assert "1 default  105.1 GB, 191K of context" in default and "Experts at 2.7 bits" in default
    assert "2 quality  117.4 GB, 223K of context" in quality and "leaves 8 GB" in quality
    assert "sudo" in quality and "sudo" not in default


def test_hy4_on_512_gb_reads_little_more_for_its_larger_experts(opened):
    made = choices(opened, "hy4-fp8", 512, False)["default"]
    assert report.summary(made, 0, None)["bytes_per_token"] <= 35e9
    assert made.mean_bits("expert_gate_up", "expert_down") > 4 and calibration_for(made, None)


def test_a_limit_raised_since_the_restart_changes_no_plan(opened):
    raised = replace(Mac.with_memory(128), limit=120 * GIB)
    for made in plans_to_fit(opened("flash-0731"), raised, mx.bfloat16):
        usual = choices(opened, "flash-0731", 128, False)[made.preferences[0]]
        assert report.summary(made, 0, None) == report.summary(usual, 0, None)
        assert ("sysctl" in report.describe(made, 0, None)) == ("quality" in made.preferences)


def test_spare_memory_goes_to_the_layers_at_both_ends(opened):
    made = fitted_once(opened, "pro-0813", 512, False)
    gates = (f"model.layers.{n}.ffn.switch_mlp.gate_proj.weight" for n in range(61))
    raised = [n for n, name in enumerate(gates) if made.formats[name].bits == 3]
    first, last = sum(n < 30 for n in raised), sum(n > 30 for n in raised)
    assert raised == [*range(first), *range(61 - last, 61)] and 0 < last <= first <= last + 1


def test_the_largest_flash_on_128_gb_gives_the_documented_figures(opened, monkeypatch):
    monkeypatch.setattr(settings, "installed_memory", lambda: 128 * GIB)
    monkeypatch.setattr(report, "this_chip", lambda: None)
    made = fitted_once(opened, "flash-0731", 128, False)
    assert report.summary(made, 0, None)["bytes_per_token"] <= 7.8e9
    text = report.describe(made, 0, calibration_for(made, None))
    assert "an estimated 37 to 56 tokens/s on an M3 Ultra" in text
    assert "an estimated 22 min on an M3 Ultra" in text


@pytest.mark.parametrize(
    ("name", "least", "too_few"),
    [("flash-0731", 24, 16), ("hy4-fp8", 24, 16), ("pro-0813", 48, 36)],
)
def test_drift_is_corrected_where_the_memory_allows_and_the_plan_says_if_not(
    opened, name, least, too_few, monkeypatch
):
    for gib in (least, too_few):
        monkeypatch.setattr(settings, "installed_memory", lambda gib=gib: gib * GIB)
        calibration = calibration_for(made := plan(opened(name), "2bit"), None)
        assert calibration.corrects_drift == (gib == least)
        for said in (report.describe(made, 0, calibration), report.summary(made, 0, calibration)):
            assert ("Drift is not corrected" in str(said)) == (gib == too_few)
    assert not calibration_for(plan(opened(name), "fast"), None).corrects_drift


@pytest.mark.parametrize(
    ("name", "gib", "tokens"),
    [
        *(("flash-0731", *each) for each in [(24, 32_768), (32, 40_960), (48, 57_344)]),
        *(("hy4-fp8", *each) for each in [(24, 24_576), (48, 40_960), (96, 57_344)]),
        *(("pro-0813", *each) for each in [(48, 49_152), (96, 57_344)]),
    ],
)
def test_the_default_text_grows_with_the_memory(opened, name, gib, tokens, monkeypatch):
    monkeypatch.setattr(settings, "installed_memory", lambda: gib * GIB)
    assert calibration_for(plan(opened(name), "2bit"), None).tokens == tokens


def test_a_roomy_mac_needs_no_sysctl(opened):
    made = fitted(opened("flash-0731"), 256)
    assert made.context == 2**20
    assert "sysctl" not in report.describe(made, 0, None)


@pytest.mark.parametrize(
    ("name", "gib", "context"), [("flash-0731", 64, 2**17), ("hy4-fp8", 128, 2**15)]
)
def test_where_nothing_fits_the_smallest_experts_stream(opened, name, gib, context):
    made = fitted(opened(name), gib)
    facts, config = report.summary(made, 0, None), made.source.config
    assert (facts["streams"], facts["recipe"], facts["drafter"]) == (True, "trellis2", None)
    limit = facts["wired_limit_mb"] * 2**20
    held = made.total_bytes - made.expert_bytes + made.pool_bytes(limit)
    assert facts["context"] == context
    assert held + budget.cache_bytes(config, context) + budget.scratch_bytes(config) < 0.95 * limit
    assert "from the SSD" in report.describe(made, 0, None)


def test_a_streamed_model_keeps_its_drafter_if_most_experts_are_held(opened):
    made = fitted(opened("hy4-fp8"), 212)
    assert made.drafter and 0.8 <= made.share_held(made.streaming_limit) < 1


def test_a_longer_context_leaves_less_for_weights(opened):
    short, long = (fitted(opened("hy4-fp8"), 512, n) for n in (2**15, 2**19))
    assert short.total_bytes - long.total_bytes > 40 * GIB
    with pytest.raises(InputError, match="nothing fits 192 GB with 524,288 tokens"):
        fitted(opened("hy4-fp8"), 192, 2**19)
    with pytest.raises(InputError, match="nothing fits 16 GB: "):
        fitted(opened("hy4-fp8"), 16)


def test_the_recipe_on_an_earlier_version_s_card_gives_the_same_size(opened):
    source = opened("flash-0731")
    from_card = plan(source, STORED / "fit-128.toml")
    assert from_card.total_bytes == 121_630_149_640
    assert fitted_once(opened, "flash-0731", 128, False).total_bytes < from_card.total_bytes


def test_fast_leaves_the_experts_alone_and_reads_less(opened):
    fast = plan(opened("flash"), "fast")
    weights = fast.source.weights.values()
    assert all(fast.is_exact(weight) for weight in weights if "switch_mlp" in weight.name)
    assert sum(map(fast.bytes_per_token, weights)) <= 8.1e9
    bits = {class_of(weight): fast.formats[weight.name].bits for weight in weights}
    assert (bits["attention"], bits["mlp"], bits["compressor"]) == (4, 6, 8)
    assert calibration_for(fast, None)


@pytest.mark.parametrize(("ram", "advice"), [(384, "--fit makes the best model"), (640, None)])
def test_the_plan_suggests_fit_if_it_is_too_large(
    opened, ram, advice, capsys, monkeypatch, tmp_path
):
    monkeypatch.setattr(settings, "installed_memory", lambda: ram * GIB)
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", str(ram * 3 / 4))
    folder = opened("hy4").checkpoint.files.folder
    mlx_hyds.convert(folder, tmp_path / "out", quantize=True, dry_run=True)
    text = capsys.readouterr().out
    assert "512 GB or more" in text
    assert advice in text if advice else "--fit" not in text
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["flash", "pro-0813", "hy4-fp8", "community"])
def test_stock_mlx_lm_loads_it_without_reading_it(opened, name, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", "2048")
    source = open_source(sparse_community_hy4(tmp_path)) if name == "community" else opened(name)
    before = mx.get_active_memory()
    model = load(source.checkpoint.files.folder, lazy=True)
    assert mx.get_active_memory() - before < 64 * 2**20
    size = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    assert size == plan(source, "lossless").total_bytes
    if name == "community":
        assert round(size / 1e9, 1) in (433.3, 433.4)  # mlx-community's is 433.36 GB
