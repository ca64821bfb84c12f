"""The KV compressor of CSA and HCA: pools each finished group of tokens into one entry."""

from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.checkpoint.formats import METAL_TYPES
from mlx_hyds.ops.norm_rope import MAX_WIDTH, draw_rotation, rotate, threads_for_pairs
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import Kernel
from mlx_hyds.ops.runtime.launcher import Launcher


class Pool(NamedTuple):
    """A compressor's parameters. Its entries have the width D and the dtype of its norm.

    With W = 2D the groups overlap: an entry also pools the group before it, from the first half of
    the channels, and its own from the second.
    """

    position_bias: mx.array  # [ratio, W]
    norm: nn.RMSNorm


@Op
def compress_kv(
    kv_gate: mx.array,
    write: tuple[mx.array, mx.array] | None,
    starts: mx.array,
    rotation: mx.array,
    *pools: Pool,
) -> tuple[mx.array, list[mx.array]]:
    """The ring, and each pool's entries [B, n, D] for the groups that begin at `starts` [B, n].

    `kv_gate` is a float32 ring [B, N, C] with position p at row p % N. A row has W values and then
    W gates for each of the pools, which have one ratio. A `write` is done first: it has rows
    [B, L, C], and their slots [B, L, 1], which follow each other round the ring.
    """
    if write is not None:
        added, slots = write
        kv_gate = mx.put_along_axis(kv_gate, slots, added, axis=1)
    entries, first = [], 0
    for pool in pools:
        own = kv_gate[..., first : (first := first + 2 * pool.position_bias.shape[1])]
        entries.append(_entries(own, starts, rotation, *pool))
    return kv_gate, entries


def _entries(
    kv_gate: mx.array,
    starts: mx.array,
    rotation: mx.array,
    position_bias: mx.array,
    norm: nn.RMSNorm,
) -> mx.array:
    (ratio, width), dims = position_bias.shape, norm.weight.size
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
    return rotate(norm(pooled), rotation).astype(norm.weight.dtype)


class PoolLayout(NamedTuple):
    dims: int
    width: int
    dtype: mx.Dtype
    eps: float


@compress_kv.launcher
class CompressKv(Launcher):
    """One launch for all pools. A kernel cannot write in place, so a `write` copies the ring."""

    @staticmethod
    def key(
        kv_gate: mx.array,
        write: tuple[mx.array, mx.array] | None,
        starts: mx.array,
        rotation: mx.array,
        *pools: Pool,
    ) -> tuple | None:
        layouts = [
            PoolLayout(norm["weight"].size, bias.shape[1], norm["weight"].dtype, norm.eps)
            for bias, norm in pools
        ]
        if any(pool.dims > MAX_WIDTH or pool.dims % 2 for pool in layouts):
            return None
        return write is not None, len(pools[0].position_bias), rotation.shape[2], *layouts

    def __init__(self, writes: bool, ratio: int, pairs: int, *pools: PoolLayout) -> None:
        self.writes, self.ratio, self.pairs, self.pools = writes, ratio, pairs, pools
        self.threads = threads_for_pairs(max(pool.dims for pool in pools))
        self.channels, macros = 0, []
        inputs: list[str] = []
        for n, (dims, width, dtype, eps) in enumerate(pools):
            constants = f"{dims}, {str(width > dims).lower()}, {self.channels}, {float(eps)!r}f"
            macros.append(f"POOL({constants}, bias{n}, weight{n}, {METAL_TYPES[dtype]}, out{n})")
            inputs += f"bias{n}", f"weight{n}"
            self.channels += 2 * width
        self.kernel = Kernel(
            "compress_kv",
            ["kv_gate", "starts", "rotation", *inputs, *["added", "slots"] * writes],
            [*(f"out{n}" for n in range(len(pools))), *["written"] * writes],
            {"POOLS": " ".join(macros), "WRITES": int(writes)},
            RATIO=ratio,
            PAIRS=pairs,
            THREADS=self.threads,
        )

    def __call__(
        self,
        kv_gate: mx.array,
        write: tuple[mx.array, mx.array] | None,
        starts: mx.array,
        rotation: mx.array,
        *pools: Pool,
    ) -> tuple[mx.array, list[mx.array]]:
        batch, count = starts.shape
        parameters = [array for bias, norm in pools for array in (bias, norm["weight"])]
        results = self.kernel(
            [kv_gate, starts, rotation, *parameters, *(write or ())],
            [*((batch, count, pool.dims) for pool in self.pools), *[kv_gate.shape] * self.writes],
            [*(pool.dtype for pool in self.pools), *[kv_gate.dtype] * self.writes],
            (len(pools) * count + self.writes * kv_gate.shape[1], batch, 1),
            self.threads,
        )
        return results[-1] if self.writes else kv_gate, results[: len(pools)]

    def examples(self, draw: Draw) -> Iterator[Example]:
        pools = [
            Pool(draw.normal([self.ratio, width]), draw.norm(dims, dtype, eps))
            for dims, width, dtype, eps in self.pools
        ]
        size = 2 * self.ratio + 3
        # The first group, and some that wrap round. Few `starts` and few slots are `constant`.
        for groups, length in (([[3]], 1), ([[0], [2]], 4), ([[0, 1, 2, 3], [5, 6, 7, 8]], 4)):
            starts = mx.array(groups) * self.ratio
            batch, count = starts.shape
            write = None
            if self.writes:
                slots = (starts[:, -1:] + self.ratio - 1 + mx.arange(length)) % size
                write = draw.normal([batch, length, self.channels], scale=3.0), slots[..., None]
            kv_gate = draw.normal([batch, size, self.channels], scale=3.0)
            yield Example(
                kv_gate, write, starts, draw_rotation(draw, batch, count, self.pairs), *pools
            )
