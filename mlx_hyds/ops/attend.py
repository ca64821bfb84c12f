"""Sparse attention with a sink, in which all heads share one vector per key as key and value."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise, product

import mlx.core as mx

from mlx_hyds.checkpoint.formats import Dense, Format
from mlx_hyds.ops.attend_keys import Entries, Keys, Window, gather_keys, key_count
from mlx_hyds.ops.norm_rope import MAX_WIDTH, draw_rotation, rotate, threads_for_pairs
from mlx_hyds.ops.round_rows import rounded_outputs, rounding_constants
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import LANES, MIN_ON_DEVICE, Kernel, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Trial
from mlx_hyds.ops.runtime.linears import Layout
from mlx_hyds.ops.runtime.slices import in_plain_slices, in_slices, slice_seq
from mlx_hyds.ops.runtime.tensor_units import TILE, tile_macros, tile_variants

MAX_DECODE_QUERIES = 16  # in each row of a batch: one token, or a verify
STEP = LANES  # keys that the kernel takes at a time


@dataclass(frozen=True)
class Heads:
    """A layer's settings for each head: what comes before the softmax, and what after it."""

    scale: float  # of the logits
    value_dims: int  # a value is the first channels of its key
    query_eps: float | None = None  # of an unweighted RMS norm on each query head
    unrotate: bool = False  # values that carry their key's rotation are rotated back


def attention_weights(
    q: mx.array, rotation: mx.array, sinks: mx.array, heads: Heads, keys: list[Keys]
) -> list[mx.array]:
    """The weights [B, L, H, K] of each of `keys`, from one softmax over them all and the sink."""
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


@Op
def attend(
    q: mx.array,
    rotation: mx.array,
    sinks: mx.array,
    heads: Heads,
    window: Window | None,
    entries: Entries | None,
) -> mx.array:
    """Attention's result [B, L, H, value_dims] for queries [B, L, H, D], not yet normed or rotated.

    The kernel's matrix products take the rotated query, the keys and the softmax's weights in q's
    dtype, as the released models' own kernels do, and sum in float32.
    """

    def mix(
        q: mx.array, queries: slice, sinks: mx.array, window: Window | None, entries: Entries | None
    ) -> mx.array:
        keys = gather_keys(window, entries, queries)
        weights = attention_weights(q, rotation[:, queries], sinks, heads, keys)
        parts = [w @ k.rows[..., : heads.value_dims] for w, k in zip(weights, keys, strict=True)]
        out = sum(parts[1:], parts[0])
        if heads.unrotate:
            out = rotate(out, rotation[:, queries], inverse=True)
        return out.astype(q.dtype)

    batch, _, count, width = q.shape
    scratch = key_count(window, entries) * (width + 2 * count) + 4 * count * width
    return in_plain_slices(mix, q, sinks, window, entries, scratch=batch * scratch)


@dataclass(frozen=True)
class AttentionLayout:
    """All that is compiled into a layer's kernel."""

    dtype: mx.Dtype
    head_count: int
    width: int
    pairs: int  # of channels that RoPE rotates
    heads: Heads
    window: int  # 0 without one
    stored: Format | None  # of the entries, None without any


@attend.launcher
class Attend(Launcher):
    """Attention in one pass over each query's keys, with an online softmax.

    With a `span`, for decoding, each threadgroup takes that many keys, and a second launch merges.
    With `queries=2`, for prefill with a window and no choice, neighbours share each load of keys.
    With `rounded_for`, the kernel rounds its result to int8, as the input of such a layer.
    """

    @staticmethod
    def key(
        q: mx.array,
        rotation: mx.array,
        sinks: mx.array,
        heads: Heads,
        window: Window | None,
        entries: Entries | None,
    ) -> tuple | None:
        _, length, count, width = q.shape
        if width % 32 or heads.value_dims % 32 or width > MAX_WIDTH:
            return None
        if window is not None and window.ring.dtype != q.dtype:
            return None
        stored = None
        if entries is not None and entries.buffer.data.size:
            stored = entries.buffer.format
            if stored.dtype != q.dtype:
                return None
        size = 0 if window is None else window.size
        layout = AttentionLayout(q.dtype, count, width, rotation.shape[2], heads, size, stored)
        decoding = length <= MAX_DECODE_QUERIES
        choosing = entries is not None and entries.chosen is not None
        return layout, decoding, size > 0 and not (decoding or choosing)

    @staticmethod
    def trial(layout: AttentionLayout, decoding: bool, shareable: bool) -> Trial:
        name = f"{layout.head_count}x{layout.width} window {layout.window}"
        if layout.stored is not None:
            name += f", {layout.stored} entries"
        if shareable:
            # Two queries halve the loads but cost registers and padding: only tuning picks them.
            ours = [*tile_variants(layout.dtype), *tile_variants(layout.dtype, queries=2)]
            return Trial(f"prefill {name}, no choice", [*ours, PLAIN])
        if not decoding:
            return Trial(f"prefill {name}", [*tile_variants(layout.dtype), PLAIN])
        # Either default makes 40 to 150 threadgroups of a released model's sparse layer.
        span = 64 if layout.window else 128
        longer = tile_variants(layout.dtype, span=2 * span)[0]
        return Trial(f"decode {name}", [*tile_variants(layout.dtype, span=span), longer, PLAIN])

    def __init__(
        self,
        layout: AttentionLayout,
        decoding: bool,
        shareable: bool,
        *,
        span: int = 0,
        queries: int = 1,
        rounded_for: Layout | None = None,
        **tiles: bool,
    ) -> None:
        self.layout, self.span, self.queries = layout, span, queries
        self.rounded_for = rounded_for
        dtype, heads = layout.dtype, layout.heads
        stored = layout.stored or Dense(dtype)
        keys = ["ring", "last", *stored.inputs("entries"), "visible", "chosen", "choices"]
        reader = stored.reader("entries") if stored.quantized else "entries"
        self.kernel = Kernel(
            "attend",
            ["q", "rotation", "sinks", *keys],
            ["out", "scales"] if rounded_for else ["out"],
            {**tile_macros(**tiles), "ENTRIES": reader, "ROUNDED": int(rounded_for is not None)},
            ["int8.h"] if rounded_for else [],
            **(rounding_constants(rounded_for) if rounded_for else {}),
            Value=dtype,
            HEADS=layout.head_count,
            WIDTH=layout.width,
            VALUE_WIDTH=heads.value_dims,
            PAIRS=layout.pairs,
            SCALE=float(heads.scale),
            NORMED=heads.query_eps is not None,
            EPS=float(heads.query_eps or 0),
            UNROTATE=heads.unrotate,
            WINDOW=layout.window,
            HAS_ENTRIES=layout.stored is not None,
            SPAN=span,
            QUERIES=queries,
        )
        if decoding:
            self.merge = Kernel(
                "attend_merge", ["spans"], ["out"], Out=dtype, VALUE_WIDTH=heads.value_dims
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
        return self.sliced(q, rotation, sinks, window, entries, lambda out: out)

    def sliced(
        self,
        q: mx.array,
        rotation: mx.array,
        sinks: mx.array,
        window: Window | None,
        entries: Entries | None,
        then: Callable[..., mx.array],
    ) -> mx.array:
        """Joins what `then` makes of each slice of queries' result, or of its codes and scales."""
        batch, _, count, width = q.shape
        values, threads = self.layout.heads.value_dims, threads_for_pairs(width)
        slots = ceil_div(self.layout.window, STEP) * STEP + key_count(None, entries)

        def launch(q: mx.array, queries: slice) -> mx.array:
            keys = _key_inputs(q, window, entries, queries)
            inputs = [q, slice_seq(queries, rotation), sinks, *keys]
            shape, tokens = (*q.shape[:3], values), batch * q.shape[1]
            if not self.span:
                groups = (ceil_div(count, TILE), batch * ceil_div(q.shape[1], self.queries), 1)
                layer = self.rounded_for
                outputs = rounded_outputs(layer, shape) if layer else ([shape], [q.dtype])
                return then(*self.kernel(inputs, *outputs, groups, threads))
            groups = (ceil_div(count, TILE), tokens, max(ceil_div(slots, self.span), 1))
            each = (*q.shape[:3], groups[2], values + 2)
            spans = self.kernel(inputs, [each], [mx.float32], groups, threads)
            return then(*self.merge(spans, [shape], [q.dtype], (tokens * count, 1, 1), values // 2))

        scratch = count * values * (slots // self.span + 1) if self.span else 1
        return in_slices(launch, q, scratch=scratch, flops=2 * count * (width + values) * slots + 1)

    def examples(self, draw: Draw) -> Iterator[Example]:
        layout, dtype = self.layout, self.layout.dtype
        decode_sizes = [(1, 1, self.span + 45), (2, 4, 21)]
        sizes = decode_sizes if self.span else [(1, MAX_DECODE_QUERIES + 1, 45)]
        choices = (False, True) if self.queries == 1 else (False,)
        for (batch, length, count), choosing in product(sizes, choices):
            window = entries = None
            if layout.window:
                ring = draw.normal([batch, layout.window + 3, layout.width], dtype)
                last = draw.integers([batch, length], 0, 2 * layout.window)
                window = Window(ring, last, layout.window)
            if layout.stored is not None:
                buffer = draw.matrix([batch, count + 2, layout.width], layout.stored)
                visible = draw.integers([batch, length], 0, count)
                visible[-1, -1] = count
                chosen = draw.integers([batch, length, count], -1, count) if choosing else None
                entries = Entries(buffer, visible, count, chosen)
            elif choosing:
                continue
            yield Example(
                draw.normal([batch, length, layout.head_count, layout.width], dtype, scale=2.0),
                draw_rotation(draw, batch, length, layout.pairs),
                draw.normal([layout.head_count], scale=3.0),
                layout.heads,
                window,
                entries,
            )


def _key_inputs(
    q: mx.array, window: Window | None, entries: Entries | None, queries: slice
) -> list[mx.array]:
    """The kernel's inputs `ring`, `last`, `entries`, `visible`, `chosen` and `choices`.

    Arrays that are at hand stand in for absent ones, which the kernel does not read.
    """
    if entries is None or not entries.buffer.data.size:
        assert window is not None
        last = slice_seq(queries, window.last)
        return [window.ring, last, q, last, last, scalar(0)]
    visible = slice_seq(queries, entries.visible)
    ring, last = (q, visible) if window is None else (window.ring, slice_seq(queries, window.last))
    if entries.chosen is None:
        chosen, choices = visible, 0
    else:
        chosen, choices = slice_seq(queries, entries.chosen), entries.chosen.shape[2]
    buffer = entries.buffer
    # The kernel reads device memory. A short row that has left a batch may have too few scales.
    if any(array.size < MIN_ON_DEVICE for array in buffer.arrays):
        buffer = buffer.mapped(lambda array: mx.pad(array, [(0, 0), (0, MIN_ON_DEVICE), (0, 0)]))
    return [ring, last, *buffer.arrays, visible, chosen, scalar(choices)]
