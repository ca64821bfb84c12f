"""Choose the codes and scales of matrices, so that their outputs change least."""

from collections.abc import Callable

import mlx.core as mx

from mlx_hyds.checkpoint import trellis
from mlx_hyds.checkpoint.formats import Affine, Format, Mxfp4, Mxfp8, Nvfp4, Packed, Trellis
from mlx_hyds.converter.quantize.feedback import Feedback
from mlx_hyds.converter.quantize.moments import Moments
from mlx_hyds.converter.quantize.search import pack, searcher
from mlx_hyds.ops.trellis_search import trellis_search

MAX_GAIN = 1.5
_TINY = 1e-30
# Above these, nvfp4 would clip a value, and the others might round it up to infinity.
_LARGEST = {"mxfp4": 2.0**126, "mxfp8": 2.0**126, "nvfp4": 6.0 * 448}
_NAN_SCALE = 0xFF


def quantize(values: mx.array, target: Format, moments: Moments | None = None) -> Packed:
    """`values` [M, rows, width] or [rows, width] in `target`, as M x rows rows.

    `moments` are those of each matrix's inputs, or one for all. No row affects another, so a large
    matrix may come in slices. If a value is too large for `target`, the result is not finite.
    """
    arrays = ROUNDERS[type(target)](values, target, moments)
    rows = tuple(mx.contiguous(array.reshape(-1, array.shape[-1])) for array in arrays)
    mx.eval(rows)
    return Packed(target, rows)


def _float_codes(values: mx.array, target: Format, _: Moments | None) -> list[mx.array]:
    """Tiny values become 0: in MLX the exponent of their scale would wrap around to a huge one."""
    sizes = mx.abs(values)
    codes, scales = mx.quantize(mx.where(sizes < _TINY, 0, values), **target.options)[:2]
    overflows = sizes.max(-1, keepdims=True).astype(mx.float32) > _LARGEST[target.mode]
    return [codes, mx.where(overflows, _NAN_SCALE, scales)]


def _affine(values: mx.array, target: Format, moments: Moments | None) -> list[mx.array]:
    """Packed codes, scales and biases, with error feedback if the moments have correlations."""
    if moments is None:  # the scales take the dtype of the values
        return list(mx.quantize(values.astype(target.dtype), **target.options))
    search, count = searcher(target, mx.default_device() == mx.gpu), len(moments)
    values = values.reshape(count, -1, values.shape[-1]).astype(mx.float32)

    def round_group(_: int, targets: mx.array, importance: mx.array) -> tuple[mx.array, ...]:
        codes, scale, bias = search(targets, importance[:, None])
        return codes.astype(mx.float32) * scale + bias, codes, scale, bias

    if moments.is_diagonal:  # no group can make up for another
        groups = (-1, target.group_size)
        importance = mx.unflatten(moments.mean_squares[:, None], -1, groups)
        found = [x.flatten(2) for x in search(mx.unflatten(values, -1, groups), importance)]
    else:
        feedback = moments.feedback(target)
        _, *found = feedback.round(_split(values, feedback), round_group)
        found = [_join(x, count) for x in found]
    codes, scales, biases = found
    return [pack(codes.flatten(0, 1), target.bits), scales, biases]


def _trellis(values: mx.array, target: Format, moments: Moments | None) -> list[mx.array]:
    """Packed symbols, group scales and channel scales."""
    moments = moments or Moments.diagonal(mx.ones(values.shape[-1]))
    group, count, width = target.group_size, len(moments), values.shape[-1]
    feedback, channel_scales = moments.feedback(target), moments.channel_scales(target.dtype)
    balanced = values.reshape(count, -1, width).astype(mx.float32) / channel_scales[:, None]
    transformed = _split(trellis.hadamard(balanced, group), feedback)
    rms = mx.sqrt(mx.square(mx.unflatten(transformed, -1, (-1, group))).mean(-1))
    scales = rms * trellis.SCALE_PER_RMS[target.bits]

    def round_run(start: int, targets: mx.array, importance: mx.array) -> tuple[mx.array, ...]:
        scale = scales[..., start // group, None]
        symbols, levels = trellis_search(targets / (scale + _TINY), importance, target.bits)
        return levels * scale, symbols

    rounded, symbols = feedback.round(transformed, round_run)
    scales = (scales * _gain(transformed, rounded, feedback.moments)).astype(target.dtype)
    return [
        trellis.pack(_join(symbols, count), target.bits),
        _join(scales, count),
        mx.broadcast_to(channel_scales, (values.size // values.shape[-2] // width, width)),
    ]


# For each quantized mode: from values to its arrays.
ROUNDERS: dict[type[Format], Callable[[mx.array, Format, Moments | None], list[mx.array]]] = {
    Affine: _affine,
    Mxfp4: _float_codes,
    Mxfp8: _float_codes,
    Nvfp4: _float_codes,
    Trellis: _trellis,
}


def _gain(values: mx.array, rounded: mx.array, moments: mx.array) -> mx.array:
    """[blocks, rows, 1]: the factor that makes each row's output error uncorrelated with it.

    The nearest code is a little shorter than the row. Later layers average noise away, but a
    shrinkage that all rows share adds up.
    """
    weighted = values @ moments
    wanted, found = ((weighted * x).sum(-1, keepdims=True) for x in (values, rounded))
    return mx.clip(wanted / (found + _TINY), 1 / MAX_GAIN, MAX_GAIN)


def _split(x: mx.array, feedback: Feedback) -> mx.array:
    """[M, rows, blocks x n] as [M x blocks, rows, n]."""
    return mx.unflatten(x, -1, (-1, feedback.moments.shape[-1])).swapaxes(1, 2).flatten(0, 1)


def _join(x: mx.array, count: int) -> mx.array:
    """The inverse of `_split`, where M is `count`."""
    return mx.unflatten(x, 0, (count, -1)).swapaxes(1, 2).flatten(2)
