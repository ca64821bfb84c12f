"""Sparse attention: many heads read one shared row per key, by index, with a sink."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlx_hyds.ops.dispatch import Op
from mlx_hyds.ops.matrix import Matrix
from mlx_hyds.ops.norm_rope import rotate
from mlx_hyds.ops.tiles import in_tiles


class Window(NamedTuple):
    """Each query sees the `size` positions up to its `last`, as far as they are not negative."""

    ring: mx.array  # [B, N, D], position p at row p % N
    last: mx.array  # int32 [B, L]
    size: int


class Entries(NamedTuple):
    """Each query sees its `chosen` entries or, without a choice, the first `visible` ones."""

    buffer: Matrix  # [B, N, D], N >= length
    visible: mx.array  # int32 [B, L]
    length: int  # the largest of `visible`
    chosen: mx.array | None = None  # int32 [B, L, k], -1 for none


@dataclass(frozen=True)
class Heads:
    scale: float
    value_dims: int  # a value is the first channels of its key
    query_eps: float | None = None  # of an unweighted RMS norm on each query head
    unrotate: bool = False  # values that carry their key's rotation are turned back


class Keys(NamedTuple):
    rows: mx.array  # float32 [B, L, K, D], or [B, 1, K, D] if all queries share them
    index: mx.array  # [B, L, K]: the position or entry that each row holds, -1 if unseen


def gather_keys(window: Window | None, entries: Entries | None, span: slice) -> list[Keys]:
    """What the queries in `span` see: the window first, then the entries."""
    keys = []
    if window is not None:
        batch = mx.arange(len(window.ring))[:, None, None]
        positions = window.last[:, span, None] + mx.arange(1 - window.size, 1)
        rows = window.ring[batch, positions % window.ring.shape[1]]
        keys.append(Keys(rows.astype(mx.float32), mx.maximum(positions, -1)))
    if entries is not None and entries.chosen is not None:
        batch = mx.arange(len(entries.chosen))[:, None, None]
        chosen = entries.chosen[:, span]
        rows = entries.buffer.rows((batch, mx.maximum(chosen, 0)))
        keys.append(Keys(rows.astype(mx.float32), chosen))
    elif entries is not None and entries.length:
        rows = entries.buffer.rows((slice(None), slice(entries.length)))[:, None]
        index = mx.arange(entries.length)
        seen = index < entries.visible[:, span, None]
        keys.append(Keys(rows.astype(mx.float32), mx.where(seen, index, -1)))
    return keys


def attention_weights(
    q: mx.array, rotation: mx.array, sinks: mx.array, heads: Heads, keys: list[Keys]
) -> list[mx.array]:
    """[B, L, H, K] for each of `keys`, from one softmax over all of them and the sink."""
    q = q.astype(mx.float32)
    if heads.query_eps is not None:
        q = mx.fast.rms_norm(q, None, heads.query_eps)
    q = rotate(q, rotation) * heads.scale
    logits = [
        mx.where(index[:, :, None] >= 0, q @ rows.swapaxes(-1, -2), -mx.inf) for rows, index in keys
    ]
    sink = mx.broadcast_to(sinks[:, None], (*q.shape[:3], 1))
    weights = mx.softmax(mx.concatenate([*logits, sink], axis=-1), axis=-1)
    ends = [sum(part.shape[-1] for part in logits[: n + 1]) for n in range(len(logits))]
    return mx.split(weights, ends, axis=-1)[:-1]


@Op
def attend(
    q: mx.array,
    rotation: mx.array,
    sinks: mx.array,
    heads: Heads,
    window: Window | None,
    entries: Entries | None,
) -> mx.array:
    """[B, L, H, value_dims] for queries [B, L, H, D] that are not yet normed or rotated."""

    def mix(q: mx.array, span: slice) -> mx.array:
        keys = gather_keys(window, entries, span)
        weights = attention_weights(q, rotation[:, span], sinks, heads, keys)
        parts = [w @ k.rows[..., : heads.value_dims] for w, k in zip(weights, keys, strict=True)]
        out = sum(parts[1:], parts[0])
        if heads.unrotate:
            out = rotate(out, rotation[:, span], inverse=True)
        return out.astype(q.dtype)

    key_count = 0 if window is None else window.size
    if entries is not None:
        key_count += entries.length if entries.chosen is None else entries.chosen.shape[-1]
    return in_tiles(mix, q, key_count * (q.shape[2] + q.shape[3]))
