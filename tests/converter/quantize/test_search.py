import itertools

import mlx.core as mx
import pytest

from mlx_hyds.checkpoint.formats import FLOATS, MXFP4, MXFP8, NVFP4, Affine, Trellis
from mlx_hyds.converter.quantize.moments import Moments
from mlx_hyds.converter.quantize.quantize import quantize
from mlx_hyds.converter.quantize.search import searcher


def matrix_and_importance(seed, rows=48, width=384):
    first, second = mx.random.split(mx.random.key(seed))
    values = 0.02 * mx.random.laplace((rows, width), key=first)
    return values.astype(mx.bfloat16), mx.exp(2 * mx.random.normal((width,), key=second))


def quantize_weighted(values, importance, target):
    return quantize(values, target, Moments.diagonal(importance))


def error(packed, values, importance):
    return (mx.square(packed.values() - values) * importance).sum().item()


@pytest.mark.parametrize(("bits", "group"), list(itertools.product(Affine.BITS, Affine.GROUPS)))
def test_mlx_reads_it_and_the_weighted_error_is_lower_than_its_own(bits, group):
    values, importance = matrix_and_importance(bits * group)
    for dtype in FLOATS.values():
        target = Affine(dtype, bits, group)
        ours, stock = quantize_weighted(values, importance, target), quantize(values, target)
        assert [(x.shape, x.dtype) for x in ours.arrays] == [
            (x.shape, x.dtype) for x in stock.arrays
        ]
        assert error(ours, values, importance) < 0.9 * error(stock, values, importance)


@pytest.mark.parametrize("bits", Affine.BITS)
def test_values_on_a_grid_come_back_exactly(bits):
    codes = mx.random.randint(0, 2**bits, (8, 4, 32), key=mx.random.key(bits))
    codes[..., 0], codes[..., 1] = 0, 2**bits - 1
    values = (codes * 0.125 - 3).flatten(1)
    _, importance = matrix_and_importance(0, width=128)
    packed = quantize_weighted(values, importance, Affine(mx.bfloat16, bits, 32))
    assert mx.array_equal(packed.values(), values)


def test_the_inputs_that_matter_get_the_precision():
    values, _ = matrix_and_importance(1)
    target, favoured = Affine(mx.bfloat16, 3, 64), mx.arange(384) % 32 == 0
    weighted = quantize_weighted(values, mx.where(favoured, 1000.0, 1.0), target)
    flat = quantize_weighted(values, mx.ones(384), target)
    assert error(weighted, values, favoured) < 0.2 * error(flat, values, favoured)


def test_groups_keep_their_variance():
    """Least squares alone leaves 2-bit groups about 15% short of it."""
    values, _ = matrix_and_importance(2)
    packed = quantize_weighted(values, mx.ones(384), Affine(mx.float32, 2, 64))
    assert packed.values().var().item() == pytest.approx(
        values.astype(mx.float32).var().item(), 0.01
    )


def test_slicing_and_the_scale_of_the_importance_change_no_bit():
    values, importance = matrix_and_importance(3)
    target = Affine(mx.bfloat16, 3, 64)
    whole = quantize_weighted(values, importance, target)
    parts = [quantize_weighted(rows, importance * 1024, target) for rows in values.split([5, 6])]
    for number, array in enumerate(whole.arrays):
        assert mx.array_equal(array, mx.concatenate([part.arrays[number] for part in parts]))


def test_the_fused_search_of_the_gpu_can_be_traced():
    """Nothing is evaluated: on a CPU that would compile C++. On a Mac every test here runs it."""
    target = Affine(mx.bfloat16, 2, 64)
    codes, scales, biases = searcher(target, True)(mx.ones((5, 3, 64)), mx.ones((3, 64)))
    assert (codes.shape, scales.shape, biases.dtype) == ((5, 3, 64), (5, 3, 1), mx.bfloat16)


@pytest.mark.parametrize("dtype", FLOATS.values())
@pytest.mark.parametrize("importance", [mx.zeros(64), mx.ones(64), mx.eye(64)[5] * 1e30])
def test_degenerate_groups_stay_finite_and_close(dtype, importance):
    noise = mx.random.normal((64,), key=mx.random.key(0))
    values = mx.stack(
        [
            mx.zeros(64),
            mx.full(64, -0.75),
            mx.eye(64)[9],
            noise * 1e-20,
            noise * 1e3,
            5 + noise / 99,
        ]
    )
    result = quantize_weighted(values, importance, Affine(dtype, 3, 64)).values()
    assert mx.array_equal(result[:2], values[:2])
    assert (mx.abs(result - values).max(axis=1) <= 0.3 * mx.abs(values).max(axis=1) + 1e-7).all()


@pytest.mark.parametrize(
    "target",
    [
        MXFP4,
        MXFP8,
        NVFP4,
        *(Affine(dtype, 4, 32) for dtype in FLOATS.values()),
        Trellis(mx.float16, 3, 32),
    ],
    ids=repr,
)
def test_any_size_of_weight_is_rounded_or_seen_to_overflow(target):
    shape = mx.random.uniform(-1, 1, (1, 32), key=mx.random.key(0))
    small = mx.array([0, *(2.0**power for power in range(-149, 11, 3))])[:, None]
    for moments in (None, Moments.diagonal(mx.ones(32))):
        for size in (small, 6e4, 1e19, 8e37, 3.4e38):
            packed = quantize(shape * size, target, moments)
            if size is small or packed.is_finite():
                assert mx.all(mx.abs(packed.values() - shape * size) < 0.5 * size + 0.01)
