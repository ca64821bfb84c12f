import gc

import mlx.core as mx
import numpy as np
import pytest

from mlx_hyds.checkpoint import trellis
from mlx_hyds.checkpoint.formats import Affine, Trellis
from mlx_hyds.converter.quantize import moments as moments_module
from mlx_hyds.converter.quantize.feedback import Feedback
from mlx_hyds.converter.quantize.moments import Moments
from mlx_hyds.converter.quantize.quantize import quantize

WIDTH = 192
TRELLIS, AFFINE = Trellis(mx.bfloat16, 2, trellis.group_for(WIDTH)), Affine(mx.bfloat16, 4, 32)
both_modes = pytest.mark.parametrize("target", [TRELLIS, AFFINE], ids=str)


def weights(seed, *shape):
    return mx.array(0.02 * np.random.default_rng(seed).laplace(size=(*shape, WIDTH)))


def inputs(seed, tokens):
    """Tokens whose channels are correlated and of unequal loudness, in a way that `seed` picks."""
    chance = np.random.default_rng(seed)
    mix, loudness = chance.normal(size=(12, WIDTH)), np.exp(chance.normal(size=WIDTH))
    x = chance.normal(size=(tokens, 12)) @ mix + chance.normal(size=(tokens, WIDTH))
    return mx.array(x * loudness)


def output_error(packed, values, x):
    return (
        mx.square(x @ (packed.values() - values).T).sum() / mx.square(x @ values.T).sum()
    ).item()


def same(first, second):
    return all(mx.array_equal(a, b) for a, b in zip(first, second, strict=True))


def test_each_run_aims_at_the_least_squares_answer_to_the_errors_before_it():
    x, values, aimed = np.array(inputs(0, 400), np.float64), weights(0, 1, 3), {}
    moments = x.T @ x / len(x) + np.eye(WIDTH)

    def round_run(start, targets, importance):
        aimed[start] = np.array(targets[0]), np.array(importance[0])
        return (mx.round(targets * 50) / 50,)

    (rounded,) = Feedback.of(mx.array(moments)[None], 32).round(values, round_run)
    errors = np.array(values - rounded)[0]
    assert list(aimed) == list(range(0, WIDTH, 32))
    for start, (targets, importance) in aimed.items():
        inverse = np.linalg.inv(moments[start:, start:])
        moved = errors[:, :start] @ moments[:start, start:] @ inverse[:, :32]
        np.testing.assert_allclose(targets, np.array(values)[0, :, start:][:, :32] + moved, 0, 1e-4)
        np.testing.assert_allclose(importance, np.linalg.inv(inverse[:32, :32]).diagonal(), 1e-3)


@both_modes
@pytest.mark.parametrize("tokens", [48, 600])
def test_more_statistics_give_less_error_on_other_tokens(target, tokens):
    values, x = weights(1, 32), inputs(1, tokens + 200)
    full = Moments.of(x[:tokens])
    unweighted, weighted, fed = (
        output_error(quantize(values, target, moments), values, x[tokens:])
        for moments in (None, Moments.diagonal(full.mean_squares), full)
    )
    assert weighted < 0.8 * unweighted
    assert fed < 0.8 * weighted


@pytest.mark.parametrize(("bits", "gaussian"), [(2, 0.092), (3, 0.025), (4, 0.0068)])
def test_trellis_rows_reach_the_codes_error_and_do_not_shrink(bits, gaussian):
    values = weights(2, 64)
    rounded = quantize(values, Trellis(mx.bfloat16, bits, trellis.group_for(WIDTH))).values()
    power = mx.square(values).sum().item()
    assert mx.square(rounded - values).sum().item() / power < 1.1 * gaussian / (1 - gaussian)
    assert (rounded * values).sum().item() / power == pytest.approx(1, abs=0.003)


@both_modes
@pytest.mark.parametrize("shared", [False, True])
def test_a_stack_in_blocks_is_its_matrices_one_by_one(target, shared, monkeypatch):
    monkeypatch.setattr(moments_module, "MAX_BLOCK", 64)
    values = weights(3, 2, 8)
    x = mx.stack([inputs(0 if shared else n, 100) for n in range(2)])
    each = [Moments.of(own) for own in x]
    assert each[0].sums.shape == (1, 3, 64, 64)
    whole = quantize(values, target, each[0] if shared else Moments.of(x))
    parts = [quantize(matrix, target, own).arrays for matrix, own in zip(values, each, strict=True)]
    assert same(whole.arrays, [mx.concatenate(arrays) for arrays in zip(*parts, strict=True)])
    stored = target.arrays("w", values.shape).values()
    assert [(x.dtype, x.shape[-1]) for x in whole.arrays] == [(t, s[-1]) for t, s in stored]


def test_gate_and_up_get_the_same_channel_scales_whatever_their_bits():
    moments = Moments.of(inputs(4, 100))
    gate = quantize(weights(4, 4), TRELLIS, moments)
    up = quantize(weights(5, 4), Trellis(mx.bfloat16, 3, trellis.group_for(WIDTH)), moments)
    assert mx.array_equal(gate.arrays[2], up.arrays[2])


def test_moments_add_up():
    x = inputs(5, 30)
    total = Moments.of(x[:10]) + Moments.of(x[10:])
    assert total.tokens == 30
    assert mx.allclose(total.mean_squares, mx.square(x).mean(0), 1e-4)


@both_modes
@pytest.mark.parametrize(
    "x",
    [mx.zeros((0, WIDTH)), mx.zeros((9, WIDTH)), mx.ones((5000, WIDTH)), mx.eye(WIDTH)[:1] * 1e15],
    ids=["no tokens", "silent", "all alike", "one spike"],
)
def test_degenerate_inputs_and_rows_stay_close(target, x):
    values = mx.concatenate([mx.zeros((1, WIDTH)), mx.ones((1, WIDTH)), weights(6, 2) * 1e3])
    rounded = quantize(values, target, Moments.of(x)).values()
    assert (mx.square(rounded - values).sum(1) <= 0.3 * mx.square(values).sum(1)).all()


@both_modes
def test_its_memory_is_freed_without_the_cycle_collector(target):
    # The collector counts objects, not bytes, and all but never visits those that outlive a call.
    def held():
        quantize(weights(0, 4), target, Moments.of(inputs(0, 8)))
        mx.synchronize()
        return mx.get_active_memory()

    gc.disable()
    try:
        assert held() > held() - 4 * WIDTH**2
    finally:
        gc.enable()
