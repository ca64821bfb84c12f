import math

import mlx.core as mx
import numpy as np
import pytest

from devtools.metalsim import simulate
from mlx_hyds.checkpoint.formats import MXFP4, MXFP8
from mlx_hyds.ops.choices import SortChoices
from mlx_hyds.ops.experts import mix_experts
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.runtime.examples import Draw
from tests.ops.compare import (
    assert_close,
    assert_matches_definition,
    assert_variants_match_definition,
    formats,
)
from tests.ops.layers import DTYPES, REAL, assert_rows_stand_alone, feed_forward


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


def test_masked_rows_read_no_expert(metal):
    draw = Draw()
    routed = feed_forward(draw, 96, 32, [MXFP4] * 3, 0.8, 40)
    shared = feed_forward(draw, 96, 32, [MXFP8] * 3, 0.8)
    experts, weights = choices(draw, 16, 6, 40)
    experts[:, 1:] = -1
    x = draw.normal([1, 16, 96])
    assert_matches_definition(mix_experts, x, experts, weights, routed, shared)
    if read := metal.log[0].bytes_read | metal.log[1].bytes_read:
        for name in ("gate", "up", "down"):
            assert read[name] == 6 * routed[f"{name}_proj"].weight[0].nbytes


def test_every_variant_gives_the_same_bits(metal):
    draw = Draw()
    routed = feed_forward(draw, 96, 32, [MXFP4] * 3, 0.8, 40)
    arguments = draw.normal([1, 16, 96]), draw.integers([1, 16, 4], -1, 5), draw.normal([1, 16, 4])
    first, *others = assert_variants_match_definition(
        mix_experts, *arguments, routed, None
    ).values()
    assert all(mx.array_equal(first, other) for other in others)


@pytest.mark.parametrize(("tokens", "count"), [(1, 1), (3, 256), (40, 5), (300, 384), (90, 5000)])
def test_sorting_puts_every_choice_in_one_tile_of_its_expert(metal, tokens, count):
    experts = Draw().integers([tokens, 4], -1, count)
    experts[0, 0] = count - 1
    tiles, sources, places = map(np.array, SortChoices(4, 8).sort(experts, count))
    ids, kept = np.array(experts), places >= 0
    expert, start, rows = tiles[tiles[:, 2] > 0].T
    assert np.array_equal(np.repeat(expert, rows), np.sort(ids, axis=None))
    assert np.array_equal(start, np.cumsum(rows) - rows)
    assert len(rows) == sum(-(-np.bincount(ids.flatten() + 1) // 8)) and rows.max() <= 8
    assert np.array_equal(kept, ids >= 0) and len(set(places[kept])) == kept.sum()
    assert np.array_equal(np.repeat(expert, rows)[places[kept]], ids[kept])
    assert np.array_equal(sources[places[kept]], np.nonzero(kept)[0])


@pytest.mark.parametrize("seed", range(4))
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
