"""The trellis code of routed experts, as docs/trellis.md specifies it.

A weight is stored as a symbol of 2, 3 or 4 bits, and stands for one of twice as many levels. Which
half of them it can name depends on the three symbols before it, and the encoder searches for the
best sequence. Matrices are rotated first, which makes their weights near Gaussian.
"""

import math
from typing import TypeVar

import mlx.core as mx

Bit = TypeVar("Bit", int, mx.array)

VERSION = 1
BITS = (2, 3, 4)
GROUPS = (32, 64, 128, 256, 512)  # the weights that are rotated together and share a scale
MAX_RUN = 64
STATES = 8
DECODED_AT_ONCE = 2**26  # weights, by `multiply`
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
    """The float32 levels that uint8 `symbols` [..., n x run] stand for.

    From its lowest bit up, a symbol holds the path bit, the sign, and the magnitude's high bits.
    """
    runs = symbols.reshape(-1, run)
    path, negative = mx.pad(runs & 1, [(0, 0), (3, 0)]), runs >> 1 & 1
    low = subset(*(path[:, 3 - ago : 3 - ago + run] for ago in range(4))) ^ negative * 3
    table = mx.array([sign * size for sign in (1, -1) for size in magnitudes(bits)])
    return table[negative << bits | runs & 0b1100 | low].reshape(symbols.shape)


def pack(symbols: mx.array, bits: int) -> mx.array:
    """Uint8 `symbols` [..., width] as uint32 [..., width x bits / 32]."""
    spans = symbols.reshape(-1, 2, 16).astype(mx.uint32)
    words = [((spans & 3) << _places(4)).sum(-1)]
    if bits > 2:
        words.append(((spans >> 2) << _places(bits)).reshape(len(spans), bits - 2, -1).sum(-1))
    return mx.concatenate(words, axis=-1).reshape(*symbols.shape[:-1], -1)


def unpack(words: mx.array, bits: int) -> mx.array:
    """The inverse of `pack`."""
    blocks = words.reshape(-1, bits, 1)
    symbols = (blocks[:, :2] >> _places(4) & 3).astype(mx.uint8)
    if bits > 2:
        symbols |= (blocks[:, 2:] >> _places(bits) & 2 ** (bits - 2) - 1).astype(mx.uint8) << 2
    return symbols.reshape(*words.shape[:-1], -1)


def _places(bits: int) -> mx.array:
    """[2, 16]: where the fields of two spans start in their words. At 3 bits they share one."""
    return mx.array([[2 * i + span * (bits == 3) for i in range(16)] for span in (0, 1)], mx.uint32)


def rotate(x: mx.array, group_size: int) -> mx.array:
    """The orthonormal Hadamard transform of each group of the last axis. It is its own inverse."""
    return mx.hadamard_transform(x.reshape(-1, group_size)).reshape(x.shape)


def decode(words: mx.array, scales: mx.array, bits: int) -> mx.array:
    """Rotated weights [..., width] in float32, to multiply `rotate(x * channel_scales)` by."""
    symbols = unpack(words, bits)
    group_size = symbols.size // scales.size
    values = levels(symbols, bits, run_for(group_size))
    return (values.reshape(*scales.shape, group_size) * scales[..., None]).reshape(values.shape)


def dequantize(words: mx.array, scales: mx.array, channel_scales: mx.array, bits: int) -> mx.array:
    """The float32 weights to multiply x itself by. Each matrix has a row of `channel_scales`."""
    width = channel_scales.shape[-1]
    weights = rotate(decode(words, scales, bits), width // scales.shape[-1])
    rows = channel_scales.reshape(-1, 1, width)
    return (weights.reshape(len(rows), -1, width) * rows).reshape(weights.shape)


def multiply(
    x: mx.array,
    experts: mx.array,
    words: mx.array,
    scales: mx.array,
    channel_scales: mx.array,
    sorted_indices: bool = False,
) -> mx.array:
    """Rows x [..., 1, width] times the transposed matrices that `experts` [...] name.

    The rotated rows are rounded to x's type. Levels are multiples of 1/16 below 8, so MLX can
    multiply by them exactly as 8-bit affine codes, which take a quarter of float32's memory.
    """
    count, rows, groups = scales.shape
    width = channel_scales.shape[-1]
    bits, group_size = 32 * words.shape[-1] // width, width // groups
    run = run_for(group_size)
    rotated = rotate(x.astype(mx.float32) * channel_scales[experts], group_size).astype(x.dtype)
    if experts.size < count:
        words, scales = words[experts.flatten()], scales[experts.flatten()]
        experts = mx.arange(experts.size).reshape(experts.shape)
    batch = max(DECODED_AT_ONCE // (rows * width), 1)
    parts = (unpack(words[first : first + batch], bits) for first in range(0, len(words), batch))
    codes = mx.concatenate([(16 * levels(x, bits, run) + 128).astype(mx.uint8) for x in parts])
    steps = mx.repeat(scales.astype(mx.float32) / 16, group_size // run, axis=-1)
    return mx.gather_qmm(
        rotated.astype(mx.float32),
        codes.view(mx.uint32),
        steps,
        -128 * steps,
        rhs_indices=experts,
        group_size=run,
        bits=8,
        sorted_indices=sorted_indices,
    ).astype(x.dtype)
