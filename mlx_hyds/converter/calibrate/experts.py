"""Rounding a layer's routed experts, each for the tokens that choose it."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlx_hyds.converter.calibrate.drift import Drift
from mlx_hyds.converter.calibrate.layerwise import EXPERT_ROWS, Expert, Routed
from mlx_hyds.converter.calibrate.statistics import MIN_TOKENS
from mlx_hyds.converter.calibrate.watch import Inputs
from mlx_hyds.converter.quantize.moments import Moments

BATCH_WEIGHTS = 2**25  # of the matrices that are quantized together
STAND_IN_TOKENS = 256  # drawn from the whole text, to run through an expert that few tokens chose


@dataclass(frozen=True)
class Rounding:
    """How one projection of a layer's experts is rounded."""

    # (the first expert's number, matrices [M, rows, width], moments) -> the rounded matrices
    round: Callable[[int, mx.array, Moments], mx.array]
    feeds_back: bool


def batch_size(matrix_weights: int) -> int:
    """How many experts have their gate, or their up, quantized together."""
    return max(1, BATCH_WEIGHTS // matrix_weights)


def round_experts(
    experts: Iterator[Expert],
    roundings: tuple[Rounding, Rounding, Rounding],
    source: Routed,
    drift: Drift | None,
    watch: Callable[[int, mx.array, mx.array], None] = lambda number, x, hidden: None,
) -> Iterator[tuple[Expert, Expert]]:
    """Yields each expert and its rounded form, after adding their outputs to `source` and `drift`.

    Gate and up share the layer's moments, since an expert gets fewer tokens than it has inputs.
    Each down comes last, so that it can make up for the errors of all that was rounded before it.
    `watch` gets what an expert's gate and down read in the source.
    """
    gate, up, down = roundings
    routed, layer = drift.converted if drift else source, Inputs(feedback=gate.feeds_back)
    layer.add(routed.x)
    shared = layer.moments()
    for first in experts:
        batch = [first, *itertools.islice(experts, batch_size(first.gate.size) - 1)]
        gates = gate.round(first.number, mx.stack([each.gate for each in batch]), shared)
        ups = up.round(first.number, mx.stack([each.up for each in batch]), shared)
        for expert, new_gate, new_up in zip(batch, gates, ups, strict=True):
            _add_to_source(expert, source, watch)
            new = replace(expert, gate=new_gate, up=new_up)
            new = replace(new, down=_round_down(new, down, routed, drift))
            if drift:
                drift.converted.add(new)
            yield expert, new


def _add_to_source(
    expert: Expert, source: Routed, watch: Callable[[int, mx.array, mx.array], None]
) -> None:
    if len(source.tokens_of(expert.number)[0]) >= MIN_TOKENS:
        source.add(expert, lambda x, hidden: watch(expert.number, x, hidden))
    else:
        source.add(expert)
        x = _stand_in_tokens(source)
        watch(expert.number, x, expert.hidden(x))


def _round_down(expert: Expert, down: Rounding, routed: Routed, drift: Drift | None) -> mx.array:
    tokens, weights = routed.tokens_of(expert.number)
    inputs, values = Inputs(feedback=down.feeds_back), expert.down
    if len(tokens) < MIN_TOKENS:
        inputs.add(expert.hidden(_stand_in_tokens(routed)))
    else:
        some = _evenly(len(tokens), EXPERT_ROWS)
        hidden = expert.hidden(routed.x[tokens[some]]) * weights[some, None]
        inputs.add(hidden)
        if drift and down.feeds_back:
            values = drift.refit(values, tokens[some], hidden)
    return down.round(expert.number, values[None], inputs.moments())[0]


def _stand_in_tokens(routed: Routed) -> mx.array:
    """Inputs [n, D] from all over the text, for an expert that few tokens chose.

    No two experts share hidden channels, so the others' would say nothing about this one's.
    """
    return routed.x[_evenly(len(routed.x), STAND_IN_TOKENS)]


def _evenly(count: int, most: int) -> mx.array:
    return mx.array(np.linspace(0, count - 1, min(count, most), dtype=int))
