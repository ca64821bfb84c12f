"""The keys that a query attends to: a sliding window, cache entries, or both."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlx_hyds.checkpoint.formats import Packed


class Window(NamedTuple):
    """Each query sees the `size` positions up to its `last`, as far as they are not negative."""

    ring: mx.array  # [B, N, D], position p at row p % N
    last: mx.array  # int32 [B, L]
    size: int


class Entries(NamedTuple):
    """Each query sees its `chosen` entries or, without a choice, the first `visible` ones."""

    buffer: Packed  # [B, N, D], N >= length
    visible: mx.array  # int32 [B, L]
    length: int  # no less than any of `visible`
    chosen: mx.array | None = None  # int32 [B, L, k], -1 for none


@dataclass
class Keys:
    """A window or entries, gathered for each query."""

    rows: mx.array  # float32 [B, L, K, D], or [B, 1, K, D] if all queries share them
    index: mx.array  # [B, L, K]: the position or entry in each row, -1 if the query does not see it


def key_count(window: Window | None, entries: Entries | None) -> int:
    """The most keys that a query may see."""
    count = 0 if window is None else window.size
    if entries is None:
        return count
    return count + (entries.length if entries.chosen is None else entries.chosen.shape[2])


def gather_keys(window: Window | None, entries: Entries | None, queries: slice) -> list[Keys]:
    """What these queries see: the window first, then the entries."""
    keys = []
    if window is not None:
        batch = mx.arange(len(window.ring))[:, None, None]
        positions = window.last[:, queries, None] + mx.arange(1 - window.size, 1)
        rows = window.ring[batch, positions % window.ring.shape[1]]
        keys.append(Keys(rows.astype(mx.float32), mx.maximum(positions, -1)))
    if entries is not None and entries.chosen is not None:
        batch = mx.arange(len(entries.chosen))[:, None, None]
        chosen = mx.stop_gradient(entries.chosen)[:, queries]
        keys.append(Keys(_unpacked(entries.buffer, (batch, mx.maximum(chosen, 0))), chosen))
    elif entries is not None and entries.length:
        rows = _unpacked(entries.buffer, (slice(None), slice(entries.length)))[:, None]
        index = mx.arange(entries.length)
        seen = index < entries.visible[:, queries, None]
        keys.append(Keys(rows, mx.where(seen, index, -1)))
    return keys


def _unpacked(buffer: Packed, index: tuple[mx.array | slice, ...]) -> mx.array:
    """The rows at `index` in float32. Packed ones are not rounded to their scales' type first."""
    return buffer.mapped(lambda array: array[index]).values().astype(mx.float32)
