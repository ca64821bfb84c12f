"""The KV compressor of CSA and HCA: pools each finished group of tokens into one entry."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.norm_rope import MAX_WIDTH, draw_rotation, rotate, threads_for_pairs
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import Kernel
from mlx_hyds.ops.runtime.launcher import Launcher


@Op
def compress_kv(
    kv_gate: mx.array,
    starts: mx.array,
    position_bias: mx.array,
    norm: nn.RMSNorm,
    rotation: mx.array,
    dtype: mx.Dtype,
    first_channel: int = 0,
) -> mx.array:
    """The entries [B, n, D] of the groups whose first positions are `starts` [B, n].

    `kv_gate` is a float32 ring [B, N, C] with position p at row p % N. From `first_channel` on, a
    row has W values and then W gates. `position_bias` is [ratio, W]. With W = 2D the groups
    overlap: an entry also pools the group before it, from the first half of the channels, and its
    own from the second.
    """
    ratio, width = position_bias.shape
    dims = norm.weight.size
    kv_gate = kv_gate[..., first_channel : first_channel + 2 * width]
    rows = mx.arange(kv_gate.shape[0])[:, None, None]

    def group(first: mx.array, channels: slice) -> tuple[mx.array, mx.array]:
        positions = first[..., None] + mx.arange(ratio)
        values, gates = mx.split(kv_gate[rows, positions % kv_gate.shape[1]], 2, axis=-1)
        gates = mx.where(positions[..., None] >= 0, gates + position_bias, -mx.inf)
        return values[..., channels], gates[..., channels]  # [B, n, ratio, D]

    groups = [group(starts, slice(width - dims, None))]
    if width > dims:
        groups.insert(0, group(starts - ratio, slice(dims)))
    values, gates = (mx.concatenate([*parts], axis=2) for parts in zip(*groups, strict=True))
    pooled = (values * mx.softmax(gates, axis=2)).sum(axis=2)
    return rotate(norm(pooled), rotation).astype(dtype)


@compress_kv.launcher
class CompressKv(Launcher):
    @staticmethod
    def key(
        kv_gate: mx.array,
        starts: mx.array,
        position_bias: mx.array,
        norm: nn.RMSNorm,
        rotation: mx.array,
        dtype: mx.Dtype,
        first_channel: int = 0,
    ) -> tuple | None:
        dims = norm["weight"].size
        if dims > MAX_WIDTH or dims % 2:
            return None
        return dtype, dims, *position_bias.shape, rotation.shape[2], norm.eps, first_channel

    def __init__(
        self, dtype: mx.Dtype, dims: int, ratio: int, width: int, pairs: int, eps: float, first: int
    ) -> None:
        self.dtype, self.dims, self.ratio, self.width = dtype, dims, ratio, width
        self.pairs, self.eps, self.first = pairs, eps, first
        self.kernel = Kernel(
            "compress_kv",
            ["kv_gate", "starts", "position_bias", "weight", "rotation"],
            ["out"],
            Out=dtype,
            WIDTH=dims,
            RATIO=ratio,
            OVERLAP=width > dims,
            PAIRS=pairs,
            EPS=float(eps),
            FIRST=first,
        )

    def __call__(
        self,
        kv_gate: mx.array,
        starts: mx.array,
        position_bias: mx.array,
        norm: nn.RMSNorm,
        rotation: mx.array,
        dtype: mx.Dtype,
        first_channel: int = 0,
    ) -> mx.array:
        batch, count = starts.shape
        inputs = [kv_gate, starts, position_bias, norm["weight"], rotation]
        shape, threads = (batch, count, self.dims), threads_for_pairs(self.dims)
        return self.kernel(inputs, [shape], [dtype], (count, batch, 1), threads)[0]

    def examples(self, draw: Draw) -> Iterator[Example]:
        norm = draw.norm(self.dims, self.dtype, self.eps)
        bias = draw.normal([self.ratio, self.width])
        for groups in ([[3]], [[0, 1, 2, 3], [5, 6, 7, 8]]):  # the first, and some that wrap round
            starts = mx.array(groups) * self.ratio
            batch, count = starts.shape
            shape = [batch, 2 * self.ratio + 3, self.first + 2 * self.width]
            rotation = draw_rotation(draw, batch, count, self.pairs)
            kv_gate = draw.normal(shape, scale=3.0)
            yield Example(kv_gate, starts, bias, norm, rotation, self.dtype, self.first)
