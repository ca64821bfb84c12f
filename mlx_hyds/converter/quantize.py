"""Choose codes and scales for one slice of a matrix."""

import mlx.core as mx

from mlx_hyds.checkpoint.formats import Format, Packed
from mlx_hyds.converter.search import quantize_weighted


def quantize(values: mx.array, target: Format, importance: mx.array | None = None) -> Packed:
    """`values` is [rows, inputs], and `importance` each input's mean square in calibration."""
    if target.mode == "affine" and importance is not None:
        return quantize_weighted(values, importance, target)
    if target.mode == "affine":
        values = values.astype(target.dtype)  # the scales take the dtype of the values
    return Packed(target, tuple(mx.quantize(values, **target.options)))
