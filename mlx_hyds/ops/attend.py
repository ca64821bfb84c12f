"""Sparse attention: many heads read one shared row per key, by index, with a sink."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import mlx.core as mx

from mlx_hyds.ops.norm_rope import WIDEST, draw_rotation, rotate
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import Launcher
from mlx_hyds.ops.runtime.matrix import Format, Matrix
from mlx_hyds.ops.runtime.samples import Draw, Sample
from mlx_hyds.ops.runtime.tiles import EVERYTHING, in_tiles, slice_seq

MAX_DECODE_QUERIES = 8  # in each row of a batch
DECODE_SIMDGROUPS = 8
# Entries for one decode threadgroup. Every released top-k fits, so only heavily compressed layers
# past 262,144 tokens take a second launch. A multiple of the threadgroup's size.
SPAN = 2048
# With more threadgroups than this, two heads share one, which halves the reads of keys.
ENOUGH_GROUPS = 64
PREFILL_HEADS = 16


class Window(NamedTuple):
    """Each query sees the `size` positions up to its `last`, as far as they are not negative."""

    ring: mx.array  # [B, N, D], position p at row p % N
    last: mx.array  # int32 [B, L]
    size: int


class Entries(NamedTuple):
    """Each query sees its `chosen` entries or, without a choice, the first `visible` ones."""

    buffer: Matrix  # [B, N, D], N >= length
    visible: mx.array  # int32 [B, L]
    length: int  # no less than any of `visible`
    chosen: mx.array | None = None  # int32 [B, L, k], -1 for none


@dataclass(frozen=True)
class Heads:
    scale: float
    value_dims: int  # a value is the first channels of its key
    query_eps: float | None = None  # of an unweighted RMS norm on each query head
    unrotate: bool = False  # values that carry their key's rotation are turned back


@dataclass
class Keys:
    rows: mx.array  # float32 [B, L, K, D], or [B, 1, K, D] if all queries share them
    index: mx.array  # [B, L, K]: the position or entry that each row holds, -1 if unseen


def _unpacked(buffer: Matrix, index: tuple[mx.array | slice, ...]) -> mx.array:
    """The rows at `index` in float32. Packed ones are not rounded to their scales' type first."""
    data, *factors = (array[index] for array in buffer.arrays)
    if not factors:
        return data.astype(mx.float32)
    scales, biases = (factor.astype(mx.float32) for factor in factors)
    return mx.dequantize(data, scales, biases, buffer.group_size, buffer.bits)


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
        chosen = mx.stop_gradient(entries.chosen)[:, span]
        keys.append(Keys(_unpacked(entries.buffer, (batch, mx.maximum(chosen, 0))), chosen))
    elif entries is not None and entries.length:
        rows = _unpacked(entries.buffer, (slice(None), slice(entries.length)))[:, None]
        index = mx.arange(entries.length)
        seen = index < entries.visible[:, span, None]
        keys.append(Keys(rows, mx.where(seen, index, -1)))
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
        mx.where(k.index[:, :, None] >= 0, q @ k.rows.swapaxes(-1, -2), -mx.inf) for k in keys
    ]
    sink = mx.broadcast_to(sinks[:, None], (*q.shape[:3], 1))
    weights = mx.softmax(mx.concatenate([*logits, sink], axis=-1), axis=-1)
    ends = accumulate((part.shape[-1] for part in logits), initial=0)
    return [weights[..., start:end] for start, end in pairwise(ends)]


def _key_count(window: Window | None, entries: Entries | None) -> int:
    """The most keys that a query may see."""
    count = 0 if window is None else window.size
    if entries is None:
        return count
    return count + (entries.length if entries.chosen is None else entries.chosen.shape[2])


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

    return in_tiles(mix, q, _key_count(window, entries) * (q.shape[2] + q.shape[3]))


@attend.launcher
class Attend(Launcher):
    """`sharing` is the number of heads that a threadgroup owns, and tells prefill from decode."""

    @staticmethod
    def key(
        q: mx.array,
        rotation: mx.array,
        sinks: mx.array,
        heads: Heads,
        window: Window | None,
        entries: Entries | None,
    ) -> tuple | None:
        batch, length, count, width = q.shape
        if width % 32 or heads.value_dims % 32 or width > WIDEST:
            return None
        ring = None if window is None else (window.size, window.ring.dtype)
        form = entries.buffer.format if entries is not None and entries.buffer.data.size else None
        if entries is not None and form is not None and entries.buffer.few_scales:
            return None
        split = length <= MAX_DECODE_QUERIES and _key_count(None, entries) > SPAN
        paired = count % 2 == 0 and (split or batch * length * count > ENOUGH_GROUPS)
        sharing = PREFILL_HEADS if length > MAX_DECODE_QUERIES else 1 + paired
        return q.dtype, count, width, rotation.shape[2], heads, ring, form, sharing, split

    def __init__(
        self,
        dtype: mx.Dtype,
        count: int,
        width: int,
        pairs: int,
        heads: Heads,
        ring: tuple[int, mx.Dtype] | None,
        form: Format | None,
        sharing: int,
        split: bool,
    ) -> None:
        self.dtype, self.count, self.width, self.pairs = dtype, count, width, pairs
        self.heads, self.ring, self.form, self.sharing = heads, ring, form, sharing
        self.prefill = sharing == PREFILL_HEADS
        self.simdgroups = ceil_div(width, 64) if self.prefill else DECODE_SIMDGROUPS
        window_size, ring_dtype = ring or (0, dtype)
        latest, stored = Format("dense", ring_dtype), form or Format("dense", dtype)
        queries = ["q", "rotation", "sinks"]
        keys = ["ring", "last", *stored.inputs("entries"), "visible", "chosen", "choices"]
        self.kernel = Kernel(
            "attend_prefill" if self.prefill else "attend_decode",
            queries + keys,
            ["out"],
            {"RING": latest.reader("ring"), "ENTRIES": stored.reader("entries")},
            Value=dtype,
            Out=mx.float32 if split else dtype,
            HEADS=count,
            WIDTH=width,
            VALUE_WIDTH=heads.value_dims,
            PAIRS=pairs,
            SCALE=float(heads.scale),
            NORMED=heads.query_eps is not None,
            EPS=float(heads.query_eps or 0),
            UNROTATE=heads.unrotate,
            WINDOW=window_size,
            HAS_ENTRIES=form is not None,
            SHARING=sharing,
            SIMDGROUPS=self.simdgroups,
            RUN=8 if stored.bits in (0, 8) else 16,  # as many channels as are decoded together
            SPAN=SPAN,
            SPLIT=split,
        )
        self.merge = None
        if split:
            self.merge = Kernel(
                "attend_merge",
                ["parts"],
                ["out"],
                Out=dtype,
                VALUE_WIDTH=heads.value_dims,
                THREADS=self.simdgroups * LANES,
            )

    def __call__(
        self,
        q: mx.array,
        rotation: mx.array,
        sinks: mx.array,
        heads: Heads,
        window: Window | None,
        entries: Entries | None,
    ) -> mx.array:
        if not self.prefill:
            return self._launch(q, rotation, sinks, window, entries, EVERYTHING)
        # Nothing here needs scratch, but macOS interrupts long launches: 2^29 logits each at most.
        return in_tiles(
            lambda q, span: self._launch(
                q, slice_seq(span, rotation), sinks, window, entries, span
            ),
            q,
            _key_count(window, entries) * self.count // 8 + 1,
        )

    def _launch(
        self,
        q: mx.array,
        rotation: mx.array,
        sinks: mx.array,
        window: Window | None,
        entries: Entries | None,
        span: slice,
    ) -> mx.array:
        inputs = [q, rotation, sinks, *_key_inputs(q, window, entries, span)]
        batch, length, count, _ = q.shape
        tokens, width = batch * length, self.heads.value_dims
        shape = (batch, length, count, width)
        groups, threads = ceil_div(count, self.sharing), self.simdgroups * LANES
        if self.merge is None:
            return self.kernel(inputs, [shape], [self.dtype], (groups, tokens, 1), threads)[0]
        spans = ceil_div(_key_count(None, entries), SPAN)
        each = (batch, length, count, spans, width + 1)
        parts = self.kernel(inputs, [each], [mx.float32], (groups, tokens, spans), threads)
        return self.merge(parts, [shape], [self.dtype], (tokens * count, 1, 1), threads)[0]

    def samples(self, draw: Draw) -> Iterator[Sample]:
        if self.prefill:
            sizes = [(2, MAX_DECODE_QUERIES + 1, 21)]
        elif self.merge is not None:
            sizes = [(1, 1, SPAN + 9)]
        else:
            sizes = [(1, 1, 301), (ENOUGH_GROUPS // (2 * self.count) + 1, 2, 21)]
        for batch, length, count in sizes:
            for choosing in (False, True):
                window = entries = None
                if self.ring is not None:
                    size, dtype = self.ring
                    last = draw.integers([batch, length], 0, 2 * size)
                    window = Window(draw.normal([batch, size + 3, self.width], dtype), last, size)
                if self.form is not None:
                    buffer = draw.matrix([batch, count + 2, self.width], self.form)
                    visible = draw.integers([batch, length], 0, count)
                    visible[-1, -1] = count
                    chosen = draw.integers([batch, length, count], -1, count) if choosing else None
                    entries = Entries(buffer, visible, count, chosen)
                yield Sample(
                    draw.normal([batch, length, self.count, self.width], self.dtype),
                    draw_rotation(draw, batch, length, self.pairs),
                    draw.normal([self.count], scale=3.0),
                    self.heads,
                    window,
                    entries,
                )


def _key_inputs(
    q: mx.array, window: Window | None, entries: Entries | None, span: slice
) -> list[mx.array]:
    """The ring, `last`, the entries, `visible`, `chosen` and its width.

    Arrays that are at hand stand in for absent ones, which the kernels do not read.
    """
    if entries is None or not entries.buffer.data.size:
        assert window is not None
        last = slice_seq(span, window.last)
        return [window.ring, last, q, last, last, scalar(0)]
    visible = slice_seq(span, entries.visible)
    ring, last = (q, visible) if window is None else (window.ring, slice_seq(span, window.last))
    if entries.chosen is None:
        chosen, choices = visible, 0
    else:
        chosen, choices = slice_seq(span, entries.chosen), entries.chosen.shape[2]
    return [ring, last, *entries.buffer.arrays, visible, chosen, scalar(choices)]
