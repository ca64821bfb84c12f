"""The indexer's scores on int8: the kernels, and what the rounding does to the choice of keys."""

import mlx.core as mx
import numpy as np
import pytest

from devtools.attention.choices import changed_shares, with_outliers
from devtools.attention.layers import index_arguments
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import forget_verdicts, plain, usable_gpu
from tests.ops.planting import plant
from tests.ops.test_int8 import rms_error

BF16 = mx.bfloat16
pytestmark = pytest.mark.skipif(not usable_gpu().tensor_units, reason="needs tensor units")


def int8_launchers(*arguments):
    return [each for each in index_scores.launchers_for(*arguments) if each.variant.int8]


@pytest.mark.parametrize(
    ("heads", "width", "pairs", "dtype"),
    [(64, 128, 32, BF16), (32, 128, 32, mx.float16), (3, 32, 5, BF16)],
    ids=["deepseek", "hy4", "ragged"],
)
def test_it_rounds_as_defined_at_ragged_lengths(heads, width, pairs, dtype, metal):
    visible = np.array([[0], [123]]) + np.arange(19)
    arguments = *with_outliers(*index_arguments(heads, width, pairs, dtype, visible, 141)), True
    (launcher,) = int8_launchers(*arguments)
    actual = launcher(*arguments)
    with plain():
        rounded = index_scores.definition_of(launcher.variant)(*arguments)
        unrounded = index_scores(*arguments)
    hidden = mx.isneginf(unrounded)
    assert mx.array_equal(mx.isneginf(actual), hidden)
    actual, rounded, unrounded = (mx.where(hidden, 0, x) for x in (actual, rounded, unrounded))
    # Not to the last bits: a value that lies between two codes may get either.
    assert rms_error(actual, rounded) < rms_error(actual, unrounded) / 20
    assert metal.launches == {"round_heads": 2, "index_scores": 1}


def test_the_largest_sums_are_exact(metal):
    """The transform makes all 128 codes of a lone channel 127."""
    q, rotation, weights, keys, *rest = index_arguments(64, 128, 32, BF16, [[9] * 17], 9)
    q, keys = (mx.broadcast_to(mx.arange(128) == 0, x.shape).astype(BF16) for x in (q, keys))
    arguments = 3 * q, rotation, mx.ones_like(weights), 5 * keys, *rest, True
    assert mx.allclose(int8_launchers(*arguments)[0](*arguments), mx.array(64 * 15), rtol=1e-6)


def test_an_odd_key_or_query_changes_no_other_score(metal):
    q, rotation, weights, keys, *rest = index_arguments(3, 32, 5, BF16, [[40] * 17], 45)
    (launcher,) = int8_launchers(q, rotation, weights, keys, *rest, True)
    usual = launcher(q, rotation, weights, keys, *rest)
    q[0, 0, 1, 2], keys[0, 0, 7], keys[0, 1], keys[0, 2], keys[0, 40:] = (
        mx.nan,
        3e4,
        0,
        mx.inf,
        mx.nan,
    )
    spoilt = launcher(q, rotation, weights, keys, *rest)
    assert mx.array_equal(usual[:, 1:, 3:], spoilt[:, 1:, 3:])
    assert mx.isfinite(spoilt[0, 1:, 0]).all() and (mx.abs(spoilt[0, 1:, 1]) == 0).all()


@pytest.mark.slow
def test_it_runs_only_where_it_is_allowed_and_has_won(unchecked_mac):
    def rounds(count, *allowed):
        key = index_scores.key(*index_arguments(3, 32, 5, BF16, [[9] * count], 9), *allowed)
        return index_scores.choose(key, "auto").variant.int8

    assert not rounds(17, True)
    key = index_scores.key(*index_arguments(3, 32, 5, BF16, [[9] * 17], 9), True)
    name, variants = index_scores.trial(key)
    verdicts.store_winners({name: variants[-1].name})
    forget_verdicts()
    assert rounds(17, True) and not rounds(17) and not rounds(16, True)


@pytest.mark.parametrize(("width", "dtype"), [(160, BF16), (32, mx.float32)], ids=str)
def test_other_widths_and_float32_are_not_offered_it(width, dtype):
    assert not int8_launchers(*index_arguments(3, width, 5, dtype, [[9] * 17], 9), True)


@pytest.mark.parametrize("outliers", [False, True])
def test_it_changes_fewer_choices_than_the_releases_rounding(outliers):
    arguments = index_arguments(64, 128, 32, BF16, [[2048] * 8], 2048)
    shares = changed_shares(with_outliers(*arguments) if outliers else arguments, 128)
    assert 0 < shares["int8"] < shares["FP8"] / 2 < shares["FP4"] / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("tiles.h", "i == 0 ? upper : lower", "i == 0 ? lower : upper"),
        ("tiles.h", "(lane & 4) >> 1 | lane >> 4", "(lane & 4) >> 2 | lane >> 4 << 1"),
        ("index_scores.metal", "min(own, length - 1)", "min(first + lane, length - 1)"),
        ("index_scores.metal", "q_scales[place]", "q_scales[token * HEADS]"),
        ("round_heads.metal", "batch * x_shape[1] * HEADS", "batch * count"),
    ],
    ids=["order of rows", "order of sums", "a key's scale", "a head's scale", "a row's keys"],
)  # fmt: skip
def test_the_self_check_finds_a_wrong_layout(
    file, right, wrong, unchecked_mac, monkeypatch, tmp_path
):
    plant(monkeypatch, tmp_path, file, right, wrong)
    (launcher,) = int8_launchers(*index_arguments(3, 32, 5, BF16, [[9] * 17], 9), True)
    assert "wrong" in index_scores.check(launcher)
