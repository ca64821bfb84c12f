import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from devtools.metalsim import simulate
from mlx_hyds.layers.moe import MLP, Experts
from mlx_hyds.ops import experts as module
from mlx_hyds.ops.experts import mix_experts
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.runtime.samples import Draw
from tests.ops.compare import assert_close, assert_matches_definition, formats
from tests.ops.layers import DTYPES, MXFP4, MXFP8, REAL, assert_rows_stand_alone, feed_forward


def choices(draw, rows, top_k, count):
    experts = np.argsort(draw.host.random((1, rows, count)))[..., :top_k]
    return mx.array(experts.astype(np.int32)), draw.normal([1, rows, top_k])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("model", REAL)
def test_real_sizes(metal, model, dtype):
    draw, (dims, _, hidden, _, top_k) = Draw(), REAL[model]
    form, limit = (MXFP8, math.inf) if model == "hy4" else (MXFP4, 10.0)
    routed = feed_forward(draw, dims, hidden, [form] * 3, 10.0, 2)
    shared = feed_forward(draw, dims, hidden, [MXFP8] * 3, limit)
    x, weights = draw.normal([1, 1, dims], dtype, 8.0), draw.normal([1, 1, top_k])
    experts = mx.array([[[-1] * (top_k - 1) + [1]]])
    with simulate(checked=False):
        actual = mix_experts(x, experts, weights, routed, shared)
    with plain():
        assert_close(actual, mix_experts(x, experts[..., -1:], weights[..., -1:], routed, shared))
    assert min(launch.threadgroups for launch in metal.log) >= 1024


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("first", [0, 3, 6])
def test_every_format_and_rows_that_stand_alone(metal, dtype, first):
    draw, forms = Draw(), formats(dtype) * 2
    routed = feed_forward(draw, 128, 128, forms[first : first + 3], 0.8, 5)
    shared = feed_forward(draw, 128, 256, forms[first + 1 : first + 4], math.inf)
    arguments = draw.normal([1, 3, 128], dtype), *choices(draw, 3, 3, 5)
    assert_matches_definition(mix_experts, *arguments, routed, shared)
    assert metal.launches == {"experts_up": 1, "experts_down": 1}
    assert_rows_stand_alone(lambda *rows: mix_experts(*rows, routed, shared), *arguments)


def test_each_chosen_expert_is_read_once(metal):
    draw = Draw()
    routed = feed_forward(draw, 96, 32, [MXFP4] * 3, 0.8, 40)
    shared = feed_forward(draw, 96, 32, [MXFP8] * 3, 0.8)
    experts, weights = choices(draw, 8, 6, 40)
    assert_matches_definition(
        mix_experts, draw.normal([1, 8, 96]), experts, weights, routed, shared
    )
    if read := metal.log[0].bytes_read | metal.log[1].bytes_read:
        chosen = len(np.unique(np.array(experts)))
        for name in ("gate", "up", "down"):
            assert read[name] == chosen * routed[f"{name}_proj"].weight[0].nbytes
            assert read[f"shared_{name}"] == shared[f"{name}_proj"].weight.nbytes


@pytest.mark.parametrize("seed", range(6))
def test_skipped_and_repeated_experts_over_several_tiles(metal, seed):
    draw = Draw(seed)
    rows = int(draw.host.integers(5, 30))
    routed = feed_forward(draw, 96, 32, [MXFP4] * 3, 0.8, 40)
    experts, weights = draw.integers([1, rows, 4], -1, 6), draw.normal([1, rows, 4])
    arguments = draw.normal([1, rows, 96]), experts, weights
    result = assert_matches_definition(mix_experts, *arguments, routed, None)
    with plain():
        unweighted = arguments[0], mx.abs(experts), weights * (experts >= 0)
        assert_close(result, mix_experts(*unweighted, routed, None))
    assert_rows_stand_alone(lambda *rows: mix_experts(*rows, routed, None), *arguments)


@pytest.mark.parametrize("quantized", [False, True])
def test_prefill_sorts_for_mlx_and_agrees_with_decode(metal, monkeypatch, quantized):
    monkeypatch.setattr(module, "MAX_SORTED_ROWS", 80)
    draw, routed, shared = Draw(), Experts(8, 64, 32, 0.8), MLP(64, 96)
    if quantized:
        nn.quantize(routed, 32, 5)
    x, experts = draw.normal([1, 45, 64], scale=3.0), draw.integers([1, 45, 2], -1, 8)
    weights = draw.normal([1, 45, 2])
    whole = mix_experts(x, experts, weights, routed, shared)
    assert metal.launches == {"swiglu": 4, "sum_experts": 2}
    spans = [slice(start, start + 15) for start in (0, 15, 30)]
    parts = [mix_experts(x[:, s], experts[:, s], weights[:, s], routed, shared) for s in spans]
    assert metal.launches["experts_down"] == 3
    assert_close(whole, mx.concatenate(parts, axis=1))
