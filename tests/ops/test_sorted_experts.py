import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from devtools.metalsim import simulate
from mlx_hyds.checkpoint.formats import MXFP4, MXFP8
from mlx_hyds.layers.moe import MLP, Experts
from mlx_hyds.ops import sorted_experts as module
from mlx_hyds.ops.experts import mix_experts
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.sorted_experts import sorted_experts
from tests.ops.compare import (
    assert_close,
    assert_matches_definition,
    assert_variants_match_definition,
    formats,
)
from tests.ops.layers import REAL, feed_forward
from tests.ops.planting import plant


def ragged(draw, counts, top_k):
    """Choices in which expert e has counts[e] rows, and the others are skipped."""
    ids = np.repeat(np.arange(len(counts)), counts).tolist()
    ids += [-1] * (top_k * max(len(ids) // top_k + 2, 17) - len(ids))
    experts = mx.array(draw.host.permutation(ids).tolist()).reshape(-1, top_k)
    return experts, draw.normal(experts.shape)


def test_every_variant_at_ragged_lengths_and_widths(metal):
    draw, dtype = Draw(), mx.bfloat16
    routed = feed_forward(draw, 160, 96, [MXFP4, MXFP4, MXFP8], 0.8, 7)
    experts, weights = ragged(draw, [1, 0, 8, 9, 17, 32, 70], 3)
    x, shared = (draw.normal([len(experts), 160], dtype) for _ in range(2))
    results = assert_variants_match_definition(sorted_experts, x, experts, weights, routed, shared)
    assert len(results) >= 2


@pytest.mark.parametrize("first", [0, 3, 6])
def test_every_format(metal, first):
    draw = Draw()
    routed = feed_forward(draw, 128, 128, formats(mx.float32)[first : first + 3], 0.8, 3)
    experts, weights = ragged(draw, [3, 0, 35], 3)
    x = draw.normal([len(experts), 128])
    assert_matches_definition(sorted_experts, x, experts, weights, routed, None)
    kernels = "sort_choices", "sorted_experts_up", "sorted_experts_down", "sum_experts"
    assert metal.launches == dict.fromkeys(kernels, 1)
    if read := metal.log[1].bytes_read | metal.log[2].bytes_read:
        for name in ("gate", "up", "down"):  # once for 3 rows, and twice for 35
            assert read[name] == 3 * routed[f"{name}_proj"].weight[0].nbytes


def test_real_widths(metal):
    draw, (dims, _, hidden, _, top_k) = Draw(), REAL["flash"]
    routed = feed_forward(draw, dims, hidden, [MXFP4] * 3, 10.0, 4)
    x, weights = draw.normal([17, dims], mx.bfloat16, 8.0), draw.normal([17, top_k])
    experts = mx.full((17, top_k), -1)
    experts[-1, -1] = 3
    with simulate(checked=False):
        actual = sorted_experts(x, experts, weights, routed, None)
    with plain():
        alone = sorted_experts(x[-1:], experts[-1:, -1:], weights[-1:, -1:], routed, None)
    assert_close(actual, mx.concatenate([mx.zeros_like(x[1:]), alone]))
    assert metal.launches["sorted_experts_down"] == 1


def test_the_samples_notice_a_wrong_expert(unchecked_mac, monkeypatch, tmp_path):
    draw = Draw()
    routed = feed_forward(draw, 160, 96, [MXFP4, MXFP4, MXFP8], 0.8, 7)
    arguments = draw.normal([17, 160], mx.bfloat16), mx.zeros((17, 3), mx.int32), None, routed, None
    assert sorted_experts.check(sorted_experts.launcher_for(*arguments)) == verdicts.PASSED
    plant(monkeypatch, tmp_path, "sorted_experts_down.metal", "expert, 0)", "expert % 2, 0)")
    assert "wrong" in sorted_experts.check(sorted_experts.launcher_for(*arguments))


def test_a_long_launch_is_cut_without_changing_a_bit(metal, monkeypatch):
    draw = Draw()
    routed = feed_forward(draw, 160, 96, [MXFP4, MXFP4, MXFP8], 0.8, 7)
    experts, weights = ragged(draw, [5, 12], 3)
    x, shared = (draw.normal([len(experts), 160], mx.bfloat16) for _ in range(2))
    whole = sorted_experts(x, experts, weights, routed, shared)
    monkeypatch.setattr(module, "MAX_MULTIPLY_ADDS", experts.size * 160 * 96 // 2)
    assert mx.array_equal(sorted_experts(x, experts, weights, routed, shared), whole)
    assert metal.launches["sorted_experts_up"] == metal.launches["sorted_experts_down"] == 1 + 2


@pytest.mark.parametrize("quantized", [False, True])
def test_prefill_agrees_with_decode_on_mlx_own_layers(metal, quantized):
    draw, routed, shared = Draw(), Experts(8, 64, 32, 0.8), MLP(64, 96)
    if quantized:
        nn.quantize(routed, 32, 5)
    x, experts = draw.normal([1, 45, 64], scale=3.0), draw.integers([1, 45, 2], -1, 8)
    weights = draw.normal([1, 45, 2])
    whole = mix_experts(x, experts, weights, routed, shared)
    assert metal.launches["sorted_experts_down"] == 1
    spans = [slice(start, start + 15) for start in (0, 15, 30)]
    parts = [mix_experts(x[:, s], experts[:, s], weights[:, s], routed, shared) for s in spans]
    assert metal.launches["experts_down"] == 3
    assert_close(whole, mx.concatenate(parts, axis=1))
    with plain():
        assert_close(whole, mix_experts(x, experts, weights, routed, shared))
