"""Trellis experts in the decode and prefill kernels, and the search that encodes them."""

import itertools

import mlx.core as mx
import pytest

from devtools.graphcount.scratch import rejecting
from mlx_hyds.checkpoint import trellis
from mlx_hyds.checkpoint.formats import MXFP8, Trellis
from mlx_hyds.ops.experts import mix_experts, mix_on_our_kernels
from mlx_hyds.ops.runtime import slices
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.sorted_experts import sorted_experts
from mlx_hyds.ops.trellis_search import trellis_search
from tests.ops.compare import assert_close, assert_matches_definition
from tests.ops.layers import assert_rows_stand_alone, feed_forward


def experts_of(draw, dtype, dims, hidden, bits):
    groups = map(trellis.group_for, (dims, dims, hidden))
    forms = [Trellis(dtype, *sizes) for sizes in zip(bits, groups, strict=True)]
    routed = feed_forward(draw, dims, hidden, forms, 0.8, 4)
    routed.up_proj.channel_scales = routed.gate_proj.channel_scales
    return routed


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("bits", trellis.BITS)
def test_the_product_is_that_of_the_dequantized_weights(bits, tokens, monkeypatch):
    monkeypatch.setattr(slices, "MAX_SCRATCH_ELEMENTS", 3 * 8 * 256)
    draw = Draw()
    linear = experts_of(draw, mx.float32, 256, 32, [bits] * 3).gate_proj
    x, chosen = draw.normal([tokens, 1, 1, 256]), draw.integers([tokens, 2], 0, 4)
    weights = trellis.dequantize(linear.weight, linear.scales, linear.channel_scales, bits)
    assert_close(linear(x, chosen), x @ weights[chosen].swapaxes(-1, -2))


def test_the_gradient_is_that_of_the_dequantized_weights(monkeypatch):
    monkeypatch.setattr(slices, "MAX_SCRATCH_ELEMENTS", 2**13)
    draw = Draw()
    linear = experts_of(draw, mx.float32, 256, 32, [3] * 3).gate_proj
    x, chosen = draw.normal([20, 1, 256]), mx.sort(draw.integers([20], 0, 4))
    weights = trellis.dequantize(linear.weight, linear.scales, linear.channel_scales, 3)
    with plain():
        actual = mx.grad(lambda x: linear(x, chosen).square().sum())(x)
    assert_close(actual, mx.grad(lambda x: (x @ weights[chosen].swapaxes(1, 2)).square().sum())(x))


@pytest.mark.parametrize(
    ("lost", "rows", "kernel", "launches"),
    [("sorted_experts", 19, "experts_up", 3), ("mix_experts", 1, "sorted_experts_up", 1)],
)
def test_each_kernel_stands_in_for_the_other(metal, lost, rows, kernel, launches):
    draw, dtype, dims = Draw(), mx.float32, 192
    routed = experts_of(draw, dtype, dims, 128, (4, 2, 3))
    experts = draw.integers([2, rows, 2], -1, 4)
    arguments = draw.normal([2, rows, dims], dtype), experts, draw.normal(experts.shape)
    with rejecting([lost]):
        actual = mix_on_our_kernels(*arguments, routed, None)
    with plain():
        assert_close(actual, mix_experts(*arguments, routed, None))
    assert metal.launches[kernel] == launches


def test_decode_and_verify_give_a_row_the_same_bits(metal):
    draw, dtype, dims = Draw(), mx.float32, 1024
    routed = experts_of(draw, dtype, dims, 96, (2, 3, 4))  # the widest groups, and the narrowest
    shared = feed_forward(draw, dims, 32, [MXFP8] * 3, 0.8)
    experts = mx.array([[[3, 0], [-1, 3], [1, 2]]])
    arguments = draw.normal([1, 3, dims], dtype), experts, draw.normal(experts.shape)
    assert_matches_definition(mix_experts, *arguments, routed, shared)
    assert metal.launches["hadamard_choices"] == 2 and metal.launches.total() == 5
    assert_rows_stand_alone(lambda *rows: mix_experts(*rows, routed, shared), *arguments)


def test_prefill(metal):
    draw, dtype, dims = Draw(), mx.float32, 192
    routed = experts_of(draw, dtype, dims, 128, (4, 2, 3))
    experts = mx.array(draw.host.permutation([3] * 35 + [0] * 9 + [-1] * 4).tolist()).reshape(-1, 2)
    x, weights = draw.normal([24, dims], dtype), draw.normal(experts.shape)
    assert_matches_definition(sorted_experts, x, experts, weights, routed, None)
    assert metal.launches["hadamard_choices"] == 2


@pytest.mark.parametrize(("bits", "length"), [(2, 7), (3, 5), (4, 4)])
def test_no_sequence_is_nearer_than_the_one_found(bits, length):
    draw = Draw(bits)
    targets, importance = draw.normal([2, 6, length], scale=3.0), draw.normal([2, length]).abs()
    symbols, levels = trellis_search.definition(targets, importance, bits)
    assert mx.array_equal(trellis.levels(symbols, bits, length), levels)
    every = mx.array(list(itertools.product(range(2**bits), repeat=length)), mx.uint8)
    misses = trellis.levels(every, bits, length) - targets[:, :, None]
    least = (misses**2 * importance[:, None, None]).sum(-1).min(-1)
    assert_close(((levels - targets) ** 2 * importance[:, None]).sum(-1), least)


# The best scalar quantizers of a Gaussian reach 0.1175, 0.0345 and 0.0095 (Max, 1960).
@pytest.mark.parametrize(("bits", "bar"), [(2, 0.095), (3, 0.026), (4, 0.0072)])
def test_the_error_on_gaussian_weights(bits, bar):
    weights, scale = Draw().normal([1, 1024, 64]), trellis.SCALE_PER_RMS[bits]
    _, levels = trellis_search.definition(weights / scale, mx.ones((1, 64)), bits)
    assert 4.0**-bits < mx.square(levels * scale - weights).mean() < bar


@pytest.mark.parametrize(("bits", "run"), [(2, 64), (3, 32), (4, 64)])
def test_the_search_kernel_finds_the_same_symbols(metal, bits, run):
    launcher = trellis_search.launcher_for(mx.zeros((1, 1, run)), mx.ones((1, run)), bits)
    for example in launcher.examples(Draw()):
        assert_matches_definition(trellis_search, *example.args)
