"""The switch for int8 products, from a conversion's config.json to the ops of a prompt."""

import json

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_hyds
from devtools.releases import load, small_release
from devtools.tiny import random_tokens, relative_error, tiny_model
from mlx_hyds.cache.step import Step, Store
from mlx_hyds.errors import InputError
from mlx_hyds.models.fill import fill_cache
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.multiply_chunk import multiply_chunk
from mlx_hyds.ops.runtime.dispatch import OPS, recording, usable_gpu
from mlx_hyds.ops.sorted_experts import sorted_experts
from mlx_hyds.tools import tuner
from mlx_hyds.tuning import timer
from mlx_hyds.tuning.jobs import Pass


def test_only_a_lossy_conversion_allows_it_and_config_json_can_forbid_it(tmp_path):
    release = small_release(tmp_path / "release", "fp4", num_hidden_layers=1)
    (recipe := tmp_path / "recipe.toml").write_text(
        'version = 1\n[[rule]]\ntensors = ["head"]\nbits = 4'
    )
    mlx_hyds.convert(release, tmp_path / "lossless", quiet=True)
    mlx_hyds.convert(release, lossy := tmp_path / "lossy", recipe=str(recipe), quiet=True)
    mlx_hyds.convert(lossy, tmp_path / "lossless copy", quiet=True)
    folders = release, tmp_path / "lossless", tmp_path / "lossless copy", lossy
    assert [load(x).allows_int8 for x in folders] == [False, False, False, True]

    def loaded_with(value):
        config = json.loads((lossy / "config.json").read_text())
        (lossy / "config.json").write_text(json.dumps(config | {"int8_prefill": value}))
        return load(lossy)

    assert not loaded_with(False).allows_int8
    with pytest.raises(InputError, match="int8_prefill = 'false' is not supported"):
        loaded_with("false")


@pytest.mark.parametrize(
    ("model_type", "matrices"),
    [
        ("deepseek_v4", {"wq_b", "wo_a", "wo_b"}),
        ("hy_v4", {"q_a_proj", "q_b_proj", "linear_gate", "o_proj"}),
    ],
)
def test_only_a_prompts_ops_may_round(model_type, matrices):
    model = tiny_model(model_type)
    names = {id(module): path.rpartition(".")[2] for path, module in model.named_modules()}

    def allowed(length, batch=1, run=model.forward):
        store = Store(model.config.snapshot_interval)
        with recording() as calls:
            run(Step([0] * batch, length, random_tokens(length, batch=batch), store))
        inputs = {multiply_chunk: 1, sorted_experts: 3}  # which argument has the weights
        found = {names[id(args[inputs[op]])] for op, args, *_ in calls if op in inputs and args[-1]}
        return found | {op.name for op, args, *_ in calls if op is index_scores and args[-1]}

    assert not allowed(17)
    model.int8 = True
    assert allowed(17) >= matrices | {"switch_mlp"}
    assert "index_scores" in allowed(64)  # which is enough keys to choose among
    assert allowed(17, run=lambda step: list(fill_cache(model, step))) == allowed(17)
    assert not allowed(16, batch=3) and not allowed(1, batch=40)


def test_without_a_winning_kernel_the_switch_changes_no_bit():
    model, tokens = tiny_model("deepseek_v4", dtype=mx.bfloat16), random_tokens(20)
    before, model.int8 = model(tokens), True
    assert mx.array_equal(model(tokens), before)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.skipif(not usable_gpu().tensor_units, reason="needs tensor units")
def test_a_prompt_rounds_once_the_tuner_has_found_that_faster(unchecked_mac, monkeypatch):
    def seconds(timer, op):
        call = timer._calls[0]
        launcher = op.choose(op.key(*call.args), "auto")
        return 1 if launcher and launcher.variant.int8 else 2

    for name in OPS.keys() - {"sorted_experts"}:  # compiling all would take long
        monkeypatch.setattr(OPS[name], "key", lambda *args, **kwargs: None)
    monkeypatch.setattr(tuner, "PASSES", [Pass(32, 32)])
    monkeypatch.setattr(timer, "CACHE_BYTES", 2**16)
    monkeypatch.setattr(timer.Timer, "seconds", seconds)
    model, tokens = (
        tiny_model("deepseek_v4", dtype=mx.bfloat16, num_hidden_layers=1),
        random_tokens(32),
    )
    nn.quantize(model.layers[0].ffn.switch_mlp, 32, 4)
    model.int8 = True
    untuned = model(tokens)
    assert "round_rows" not in unchecked_mac.launches

    tuner.tune(model)
    assert 0 < relative_error(model(tokens), untuned) < 0.05
    model.int8 = False
    assert mx.array_equal(model(tokens), untuned)
