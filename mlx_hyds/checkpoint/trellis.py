"""The trellis code of routed experts, as docs/trellis.md specifies it.

A weight is stored as a symbol of 2, 3 or 4 bits, and stands for one of twice as many levels. Which
half of them it can name depends on the three symbols before it, and the encoder searches for the
best sequence. Matrices are Hadamard-transformed first, which makes their weights near Gaussian.
"""

import math
from typing import TypeVar

import mlx.core as mx

Bit = TypeVar("Bit", int, mx.array)

VERSION = 1
BITS = (2, 3, 4)
GROUPS = (32, 64, 128, 256, 512)  # the weights that are transformed together and share a scale
MAX_RUN = 64
STATES = 8
# For Gaussian weights the best scale is this many times their root mean square.
SCALE_PER_RMS = {2: 0.32, 3: 0.36, 4: 0.39}


def group_for(width: int) -> int:
    """The largest group that divides a row."""
    return math.gcd(width, GROUPS[-1])


def run_for(group_size: int) -> int:
    """How many weights are coded together. Each run starts in state 0, so runs are independent."""
    return min(group_size, MAX_RUN)


def magnitudes(bits: int) -> list[float]:
    """The positive levels, ascending: the middles of the steps of a float with 2 exponent bits.

    They suit a Gaussian, and a kernel gets them by moving bits into a half.
    """
    steps = 2 ** (bits - 2)
    fractions = [(step + 0.5) / steps for step in range(steps)]
    return fractions + [(1 + fraction) * power for power in (1, 2, 4) for fraction in fractions]


def subset(now: Bit, one_ago: Bit, two_ago: Bit, three_ago: Bit) -> Bit:
    """The output of Ungerboeck's 8-state code for a symbol's path bit and the three before it.

    Level j, counted from the most negative, is in subset j % 4.
    """
    return (now ^ one_ago ^ three_ago) << 1 | two_ago


def levels(symbols: mx.array, bits: int, run: int) -> mx.array:
    """The float32 levels that uint8 `symbols` [..., n x run] stand for."""
    return mx.array(_signed(bits))[_numbers(symbols, bits, run)]


def _signed(bits: int) -> list[float]:
    return [sign * size for sign in (1, -1) for size in magnitudes(bits)]


def _numbers(symbols: mx.array, bits: int, run: int) -> mx.array:
    """The place of each symbol's level in `_signed`.

    From its lowest bit up, a symbol holds the path bit, the sign, and the magnitude's high bits.
    """
    runs = symbols.reshape(-1, run)
    path, negative = mx.pad(runs & 1, [(0, 0), (3, 0)]), runs >> 1 & 1
    low = subset(*(path[:, 3 - ago : 3 - ago + run] for ago in range(4))) ^ negative * 3
    return (negative << bits | runs & 0b1100 | low).reshape(symbols.shape)


def pack(symbols: mx.array, bits: int) -> mx.array:
    """Uint8 `symbols` [..., width] as uint32 [..., width x bits / 32]."""
    spans = symbols.reshape(-1, 2, 16).astype(mx.uint32)
    words = [((spans & 3) << _places(4)).sum(-1)]
    if bits > 2:
        words.append(((spans >> 2) << _places(bits)).reshape(len(spans), bits - 2, -1).sum(-1))
    return mx.concatenate(words, axis=-1).reshape(*symbols.shape[:-1], -1)


def unpack(words: mx.array, bits: int) -> mx.array:
    """The inverse of `pack`."""

    def fields(part: mx.array, bits: int) -> mx.array:
        return part >> _places(bits)[:, None, :4].astype(mx.uint8)

    blocks = words.view(mx.uint8).reshape(-1, bits, 4, 1)  # by bytes, so no temporary is wider
    symbols = fields(blocks[:, :2], 4) & 3
    if bits > 2:
        symbols |= (fields(blocks[:, 2:], bits) & 2 ** (bits - 2) - 1) << 2
    return symbols.reshape(*words.shape[:-1], -1)


def _places(bits: int) -> mx.array:
    """[2, 16]: where the fields of two spans start in their words. At 3 bits they share one."""
    return mx.array([[2 * i + span * (bits == 3) for i in range(16)] for span in (0, 1)], mx.uint32)


def hadamard(x: mx.array, group_size: int) -> mx.array:
    """The orthonormal Hadamard transform of each group of the last axis. It is its own inverse."""
    return mx.hadamard_transform(x.reshape(-1, group_size)).reshape(x.shape)


def decode(words: mx.array, scales: mx.array, bits: int) -> mx.array:
    """Float32 weights [..., width] as coded, to multiply `hadamard(x * channel_scales)` by."""
    symbols = unpack(words, bits)
    group_size = symbols.size // scales.size
    values = levels(symbols, bits, run_for(group_size))
    return (values.reshape(*scales.shape, group_size) * scales[..., None]).reshape(values.shape)


def as_affine(words: mx.array, scales: mx.array, bits: int) -> tuple[mx.array, mx.array, mx.array]:
    """The weights of `decode` as MLX's 8-bit codes, scales and biases, with a group for each run.

    That is exact, since levels are multiples of 1/16 below 8, and takes a quarter of the memory.
    """
    symbols = unpack(words, bits)
    group_size = symbols.size // scales.size
    run = run_for(group_size)
    table = mx.array([int(16 * level) + 128 for level in _signed(bits)], mx.uint8)
    steps = mx.repeat(scales.astype(mx.float32) / 16, group_size // run, axis=-1)
    return table[_numbers(symbols, bits, run)].view(mx.uint32), steps, -128 * steps


def dequantize(words: mx.array, scales: mx.array, channel_scales: mx.array, bits: int) -> mx.array:
    """The float32 weights to multiply x itself by. Each matrix has a row of `channel_scales`."""
    width = channel_scales.shape[-1]
    weights = hadamard(decode(words, scales, bits), width // scales.shape[-1])
    rows = channel_scales.reshape(-1, 1, width)
    return (weights.reshape(len(rows), -1, width) * rows).reshape(weights.shape)
