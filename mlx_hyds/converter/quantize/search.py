"""The affine grid that minimises a group's error, weighted by the importance of its inputs."""

import functools
import itertools
import operator
from collections.abc import Callable

import mlx.core as mx

from mlx_hyds.checkpoint.formats import Format

# The grids tried start with each end this many steps inside the group's range.
INSETS = (0.0, 0.35, 0.7)
REFITS = 2
# An input that calibration never excited still counts this much, relative to its group's mean.
IMPORTANCE_FLOOR = 1e-3
LARGEST_GAIN = 1.5
_RIDGE = 1e-6  # where the codes are all equal, their line keeps the slope that it had
_TINY = 1e-30


@functools.cache
def searcher(target: Format, fused: bool) -> Callable[..., tuple[mx.array, ...]]:
    """`_search` for a format, compiled if `fused`. On the CPU, that runs a slow C++ compiler."""

    def search(groups: mx.array, importance: mx.array) -> tuple[mx.array, ...]:
        return _search(groups, importance, 2**target.bits - 1, target.dtype)

    return mx.compile(search) if fused else search


def _search(
    groups: mx.array, importance: mx.array, top: int, dtype: mx.Dtype
) -> tuple[mx.array, mx.array, mx.array]:
    """Codes from 0 to `top` for `groups` [..., size], and scales and biases [..., 1]."""
    shares = importance / (importance.mean(axis=-1, keepdims=True) + _TINY) + IMPORTANCE_FLOOR
    shares = shares / shares.sum(axis=-1, keepdims=True)

    def mean(x: mx.array) -> mx.array:
        return (shares * x).sum(axis=-1, keepdims=True)

    def nearest(x: mx.array, scale: mx.array, bias: mx.array) -> mx.array:
        return mx.clip(mx.round((x - bias) / mx.maximum(scale, _TINY)), 0, top)

    low, high = groups.min(axis=-1, keepdims=True), groups.max(axis=-1, keepdims=True)
    centre = mx.clip(mean(groups), low, high)  # exact for a constant group
    x, low, high = groups - centre, low - centre, high - centre
    step = (high - low) / top

    scale, bias, least = step, low, mx.array(mx.inf)
    for below, above in itertools.product(INSETS, repeat=2):
        tried_scale, tried_bias = step * (1 - (below + above) / top), low + below * step
        codes = nearest(x, tried_scale, tried_bias)
        error = mean(mx.square(codes * tried_scale + tried_bias - x))
        better, least = error < least, mx.minimum(error, least)
        scale, bias = mx.where(better, tried_scale, scale), mx.where(better, tried_bias, bias)

    for _ in range(REFITS):  # the least-squares line through the codes
        codes = nearest(x, scale, bias)
        middle = mean(codes)
        covariance = mean((codes - middle) * x)
        scale = (covariance + _RIDGE * scale) / (mean(mx.square(codes - middle)) + _RIDGE)
        bias = -scale * middle

    # Least squares shrinks every group toward its centre. Rounding errors cancel along a row, but
    # a shrinkage adds up, so stretch the grid until the group has its variance back.
    gain = mx.sqrt(mx.clip(mean(x * x) / (covariance * scale + _TINY), 1, LARGEST_GAIN**2))
    scale = (scale * gain).astype(dtype)
    bias = (centre - scale * middle).astype(dtype)
    # The codes are chosen last, for the scale and bias as they are stored.
    codes = nearest(centre + gain * x, scale.astype(mx.float32), bias.astype(mx.float32))
    return codes.astype(mx.uint8), scale, bias


def pack(codes: mx.array, bits: int) -> mx.array:
    """Codes [rows, width] as MLX's uint32 words: each row is one stream of bits, lowest first."""
    eights = codes.reshape(len(codes), -1, 8)  # eight codes fill `bits` whole bytes
    shifted = (eights[..., i : i + 1].astype(mx.uint64) << (i * bits) for i in range(8))
    words = functools.reduce(operator.or_, shifted)
    return mx.contiguous(words.view(mx.uint8)[..., :bits].flatten(1)).view(mx.uint32)
