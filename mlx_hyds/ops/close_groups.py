"""DeepSeek's compressor: pools each finished group of tokens into one entry."""

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.dispatch import Op
from mlx_hyds.ops.norm_rope import rotate


@Op
def close_groups(
    slots: mx.array,
    starts: mx.array,
    position_bias: mx.array,
    norm: nn.RMSNorm,
    rotation: mx.array,
    dtype: mx.Dtype,
) -> mx.array:
    """The entries [B, n, D] of the groups whose first positions are `starts` [B, n].

    `slots` is a float32 ring [B, N, 2W] with position p at row p % N: W values, then W gates.
    `position_bias` is [ratio, W]. With W = 2D the groups overlap: an entry also pools the group
    before it, from the first half of the channels, and its own from the second.
    """
    ratio, width = position_bias.shape
    dims = norm.weight.size
    rows = mx.arange(slots.shape[0])[:, None, None]

    def group(first: mx.array, channels: slice) -> tuple[mx.array, mx.array]:
        positions = first[..., None] + mx.arange(ratio)
        values, gates = mx.split(slots[rows, positions % slots.shape[1]], 2, axis=-1)
        gates = mx.where(positions[..., None] >= 0, gates + position_bias, -mx.inf)
        return values[..., channels], gates[..., channels]  # [B, n, ratio, D]

    groups = [group(starts, slice(width - dims, None))]
    if width > dims:
        groups.insert(0, group(starts - ratio, slice(dims)))
    values, gates = (mx.concatenate(parts, axis=2) for parts in zip(*groups, strict=True))
    pooled = (values * mx.softmax(gates, axis=2)).sum(axis=2)
    return rotate(norm(pooled), rotation).astype(dtype)
