"""Granite's experts, rounded by the converter's own code from as few tokens as Flash's get."""

import math
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import torch

from benchmarks.low_bits.granite import Rounded
from benchmarks.low_bits.texts import excerpts
from mlx_hyds.checkpoint import trellis
from mlx_hyds.checkpoint.formats import Trellis
from mlx_hyds.converter.calibrate.calibrate import (
    MAX_DEFAULT_TOKENS,
    PASSAGE_TOKENS,
    VALIDATION_SHARE,
)
from mlx_hyds.converter.calibrate.default_text import default_passages
from mlx_hyds.converter.calibrate.drift import Drift
from mlx_hyds.converter.calibrate.experts import Rounding, round_experts
from mlx_hyds.converter.calibrate.layerwise import Expert, Routed
from mlx_hyds.converter.quantize.quantize import quantize
from mlx_hyds.ops.hyper_connection import Streams

# With their openings, that is 4 tokens for each input of a layer, where Flash has 14. They are
# short so that a language with a sixtieth of the text gets about one.
PASSAGES, PASSAGE = 64, 61
# Flash sends a token to 6 of 256 experts, whose downs have 2,048 inputs. Granite's 8 of 32, with
# 512 inputs, have as many tokens for each input if they get to see only this many of the text's.
SEEN_TOKENS = MAX_DEFAULT_TOKENS * 6 // 256 * 512 // 2048 * 32 // 8


def calibration_text(granite):
    """Excerpts from all over the text that Flash is calibrated on."""
    count = MAX_DEFAULT_TOKENS // PASSAGE_TOKENS
    passages = default_passages(granite.encode, "deepseek_v4", count, PASSAGE_TOKENS)
    return excerpts([token for ids in passages for token in ids], PASSAGES, PASSAGE)


class Waiting(NamedTuple):
    """Granite's one residual stream before a layer's experts, as the converter holds ours."""

    streams: list[Streams]
    routed: Routed

    @staticmethod
    def of(granite, layer, hidden):
        x, chosen, weights = granite.route(layer, hidden)
        seen = np.arange(SEEN_TOKENS) * (len(x) // SEEN_TOKENS)
        chosen[np.setdiff1d(np.arange(len(x)), seen)] = -1  # no expert
        x, chosen, weights = (_to_mlx(each)[None] for each in (x, chosen, weights))
        post = mx.full((1, hidden.shape[1], 1), granite.config.residual_multiplier)
        streams = [Streams(values[None, :, None], post) for values in _to_mlx(hidden)]
        return Waiting(streams, Routed([(x, chosen, weights, mx.zeros_like(x))]))


def round_trellis(granite, passages, first, bits):
    """The experts of each layer from `first` on."""
    source = converted = granite.before(first, passages)
    validation = [round((1 - VALIDATION_SHARE) * len(source)) * source.shape[1]]
    for layer in range(first, granite.layers):
        source, converted = (granite.attend(layer, each) for each in (source, converted))
        waiting = [Waiting.of(granite, layer, each) for each in (source, converted)]
        rounded = _round_layer(
            granite.experts(layer), bits, waiting[0].routed, Drift(*waiting, validation)
        )
        yield rounded
        source, converted = granite.mix(layer, source, {}), granite.mix(layer, converted, rounded)


def _round_layer(stacks, bits, routed, drift):
    sizes = dict.fromkeys(stacks, 0)

    def rounding(name):
        def counted(_, matrices, moments):
            target = Trellis(mx.bfloat16, bits, trellis.group_for(matrices.shape[-1]))
            packed = quantize(matrices, target, moments)
            sizes[name] += sum(array.nbytes for array in packed.arrays)
            return packed.values().reshape(matrices.shape)

        return Rounding(counted, feeds_back=True)

    matrices = zip(*map(_to_mlx, stacks.values()), strict=True)
    experts = (Expert(number, *each, math.inf) for number, each in enumerate(matrices))
    new = [each for _, each in round_experts(experts, [*map(rounding, stacks)], routed, drift)]
    values = {name: np.stack([getattr(each, name) for each in new]) for name in stacks}
    return {name: Rounded(torch.from_numpy(values[name]).half(), sizes[name]) for name in stacks}


def _to_mlx(tensor):
    return mx.array(tensor.numpy())
