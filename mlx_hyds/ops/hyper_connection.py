"""Hyper-connections (mHC): several residual streams, read and written with learned weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.project import project
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import LANES, MAX_THREADS, Kernel, Shape, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import UNTUNED, Launcher, Trial
from mlx_hyds.ops.runtime.linears import (
    MATVEC_VARIANTS,
    MAX_OUTS,
    MAX_ROWS,
    Layout,
    layout_of,
    tile_for,
    tiling,
)
from mlx_hyds.ops.runtime.slices import BULKY_ELEMENTS, wait_for

MAX_STREAMS = 4  # Sinkhorn runs on 4 x 4 lanes
TILE = 8  # tokens that share one reading of `fn`
# The channels that a threadgroup owns: alone, and if it also computes them by a `last_layer`.
WIDE_SLICE, NARROW_SLICE = 2 * LANES, 16
EXAMPLE_OUTPUTS = 67  # that are drawn for the self-check's `last_layer`, and then repeated


class Streams(NamedTuple):
    """The residual streams, and the last branch's output if it is still to be added to them.

    Adding it is left to the next hyper-connection, which reads the streams anyway. With a
    `last_layer`, `branch` is that linear layer's input, and the product is left to it as well.
    """

    values: mx.array  # [B, L, M, D]
    post: mx.array | None = None  # float32 [B, L, M]: how much of the branch each stream takes
    comb: mx.array | None = None  # float32 [B, L, M, M]: from old stream j to new stream k
    branch: mx.array | None = None  # [B, L, D]
    last_layer: nn.Module | None = None

    def add(self, branch: mx.array, last_layer: nn.Module | None = None) -> "Streams":
        return Streams(self.values, self.post, self.comb, branch, last_layer)

    def projected(self) -> "Streams":
        """The same streams, with the `last_layer` applied."""
        if self.branch is None or self.last_layer is None:
            return self
        return self.add(project(self.branch, self.last_layer)[0])

    def merged(self) -> mx.array:
        """[B, L, M, D], with the branch added."""
        if (branch := self.projected().branch) is None:
            return self.values
        assert self.post is not None
        old = self.values.astype(mx.float32)
        if self.comb is not None:
            old = self.comb.swapaxes(-1, -2) @ old
        return (self.post[..., None] * branch[:, :, None] + old).astype(self.values.dtype)


@dataclass(frozen=True)
class Mixing:
    norm_eps: float
    eps: float
    post_gain: float = 2.0
    post_eps: float = 0.0
    sinkhorn_rounds: int = 0  # none: the streams do not mix


def sinkhorn(logits: mx.array, rounds: int, eps: float) -> mx.array:
    """Divides columns and then rows by their sums plus `eps`, repeatedly, after a row softmax.

    Trained weights have not converged after the last round, so count and order matter. Only the
    divisors are updated, since at this size time goes by the number of operations: a row that has
    been divided by r sums to (comb @ (1 / columns)) / r, and r times (that + eps) is its next one.
    """
    comb = mx.softmax(logits, axis=-1) + eps
    transposed = comb.swapaxes(-1, -2)
    ones = rows = mx.ones_like(comb[..., :1])
    columns = mx.addmm(ones, transposed, ones, beta=eps)
    for _ in range(rounds - 1):
        rows = mx.addmm(rows, comb, ones / columns, beta=eps)
        columns = mx.addmm(columns, transposed, ones / rows, beta=eps)
    return comb / (rows * columns.swapaxes(-1, -2))


@Op
def hyper_connect(
    streams: Streams,
    fn: mx.array,
    base: mx.array,
    scale: mx.array,
    rule: Mixing,
    norm: nn.RMSNorm | None,
) -> tuple[mx.array, Streams]:
    """The next branch's normed input [B, L, D], and the streams that wait for its output.

    The rows of `fn` and `base` are M for reading (pre), then M for writing (post), then M x M for
    mixing (comb), with one `scale` for each part present. The head has only the first.
    """
    if streams.last_layer is not None:
        return hyper_connect(streams.projected(), fn, base, scale, rule, norm)
    values = streams.merged()
    if values.size > BULKY_ELEMENTS:  # each half makes several copies of the streams in float32
        wait_for(values)
    count = values.shape[2]
    wide = values.astype(mx.float32)
    mixes = mx.fast.rms_norm(wide.flatten(2), None, rule.norm_eps) @ fn.T

    def logits(part: int, size: int) -> mx.array:
        rows = slice(part * count, part * count + size)
        return mixes[..., rows] * scale[part] + base[rows]

    pre = mx.sigmoid(logits(0, count)) + rule.eps
    post = comb = None
    if scale.size > 1:
        post = rule.post_gain * mx.sigmoid(logits(1, count)) + rule.post_eps
    if scale.size > 2:
        square = mx.unflatten(logits(2, count * count), -1, (count, count))
        comb = sinkhorn(square, rule.sinkhorn_rounds, rule.eps)
    x = (pre[..., None] * wide).sum(axis=2)
    return (x if norm is None else norm(x)).astype(values.dtype), Streams(values, post, comb)


def collapsing_simdgroups(dims: int) -> int:
    return min(ceil_div(dims, 4 * LANES), MAX_THREADS // LANES)


@hyper_connect.launcher
class HyperConnect(Launcher):
    """Two launches for any number of tokens. A token's result does not depend on the others.

    For a few tokens the first also runs the `last_layer`, with the bits of a launch of its own.
    """

    @staticmethod
    def key(
        streams: Streams,
        fn: mx.array,
        base: mx.array,
        scale: mx.array,
        rule: Mixing,
        norm: nn.RMSNorm | None,
    ) -> tuple | None:
        values, _, comb, branch, last_layer = streams
        batch, length, count, dims = values.shape
        if count > MAX_STREAMS or dims % LANES:
            return None
        pending = 0 if branch is None else 1 if comb is None else 2
        key = count, dims, values.dtype, pending, scale.size, rule, norm and norm.eps
        if branch is None or last_layer is None:
            return *key, None, TILE
        if batch * length > MAX_ROWS or dims % WIDE_SLICE or branch.dtype != values.dtype:
            return None
        layout = layout_of(last_layer)
        return None if layout is None else (*key, layout, tile_for(batch * length))

    @staticmethod
    def trial(*key: Any) -> Trial:
        *_, layout, _ = key
        return UNTUNED if layout is None else Trial(f"decode after {layout}", MATVEC_VARIANTS)

    def __init__(
        self,
        count: int,
        dims: int,
        dtype: mx.Dtype,
        pending: int,
        parts: int,
        rule: Mixing,
        norm_eps: float | None,
        last_layer: Layout | None,
        rows: int,
        outs: int = MAX_OUTS,
        staged: bool = False,
        halved: str = "",
        packed: bool = True,
    ) -> None:
        """`pending` counts which of `post` and `comb` wait with a branch.

        `rows` is the tile for this many tokens, and the options are those of `project`.
        """
        self.count, self.dims, self.dtype, self.rule = count, dims, dtype, rule
        self.pending, self.parts, self.norm_eps = pending, parts, norm_eps
        self.mixes = sum([count, count, count * count][:parts])
        self.last_layer, self.rows = last_layer, rows
        self.tile, outs = tiling(rows, outs, halved)
        macros: dict[str, str | int] = {"PENDING": int(pending > 0), "COMBINED": int(pending > 1)}
        waiting = ["branch", "post", "comb"][: pending and pending + 1]
        matvec: dict[str, Any] = {}
        if last_layer is None:
            width = LANES if dims % WIDE_SLICE else WIDE_SLICE
            mixing = min(self.mixes + 1, 9)
        else:
            width, mixing = NARROW_SLICE, NARROW_SLICE // outs
            sharers = mixing if staged and rows > 1 else 0
            macros["LAST_LAYER"] = last_layer.format.reader("w")
            waiting += last_layer.format.inputs("w")
            matvec = {"WIDTH": last_layer.width, "OUTS": outs, "SHARERS": sharers}
            matvec["PACKED"] = packed and sharers > 0 and dtype == mx.bfloat16
        self.slices, self.mix_threads = dims // width, mixing * LANES
        self.collapse_threads = collapsing_simdgroups(dims) * LANES
        self.mix_dtypes = [mx.float32, dtype][: 2 if pending else 1]
        self.collapse_dtypes = [dtype, mx.float32, mx.float32][:parts]
        self.common: dict[str, Any] = {"T": dtype, "STREAMS": count, "DIMS": dims}
        self.common |= {"MIXES": self.mixes, "SLICES": self.slices}
        self.mix = Kernel(
            "hyper_mix",
            ["values", "fn", "base", "scale", "tokens", *waiting],
            ["partials", "merged"][: len(self.mix_dtypes)],
            macros,
            ["matvec.h"] if matvec else [],
            **self.common,
            **matvec,
            SLICE=width,
            TILE=self.tile,
            SIMDGROUPS=mixing,
        )
        self.collapse = self.collapse_kernel([], [], {}, [])

    def collapse_kernel(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        macros: Mapping[str, str | int],
        headers: Sequence[str],
    ) -> Kernel:
        """The second kernel. The arguments are what `hyper_project` adds to it."""
        rule, normed = self.rule, self.norm_eps is not None
        return Kernel(
            "hyper_collapse",
            ["values", "partials", *["gains"] * normed, *inputs],
            [*["x", "post", "comb"][: self.parts], *outputs],
            {"PARTS": self.parts, "NORMED": int(normed), **macros},
            headers,
            **self.common,
            JOINED=1 if self.last_layer is None else WIDE_SLICE // NARROW_SLICE,
            SIMDGROUPS=collapsing_simdgroups(self.dims),
            MIX_EPS=float(rule.norm_eps),
            EPS=float(rule.eps),
            POST_GAIN=float(rule.post_gain),
            POST_EPS=float(rule.post_eps),
            ROUNDS=rule.sinkhorn_rounds,
            NORM_EPS=float(self.norm_eps or 0),
        )

    def __call__(
        self,
        streams: Streams,
        fn: mx.array,
        base: mx.array,
        scale: mx.array,
        rule: Mixing,
        norm: nn.RMSNorm | None,
    ) -> tuple[mx.array, Streams]:
        values, partials = self.mixed(streams, fn, base, scale)
        batch, length, *_ = values.shape
        x, *writing = self.collapse(
            [values, partials] if norm is None else [values, partials, norm["weight"]],
            self.collapse_shapes(batch, length),
            self.collapse_dtypes,
            (batch * length, min(self.parts, 2), 1),
            self.collapse_threads,
        )
        return x, Streams(values, *writing)

    def mixed(
        self, streams: Streams, fn: mx.array, base: mx.array, scale: mx.array
    ) -> tuple[mx.array, mx.array]:
        """The first launch: the streams with the branch added, and the mixes' partial sums."""
        values, post, comb, branch, last_layer = streams
        tokens = values.shape[0] * values.shape[1]
        inputs: list[Any] = [values, fn, base, scale, scalar(tokens)]
        shapes: list[Shape] = [(tokens, self.mixes + 1, self.slices + 2)]
        if branch is not None:
            inputs += (branch, post) if comb is None else (branch, post, comb)
            shapes.append(values.shape)
        groups = 1, self.slices, ceil_div(tokens, self.tile)
        if self.last_layer is not None:
            inputs += self.last_layer.arrays(last_layer)
            groups = groups[::-1]  # so that the tiles that read the same weights run together
        partials, *merged = self.mix(inputs, shapes, self.mix_dtypes, groups, self.mix_threads)
        return merged[0] if merged else values, partials

    def collapse_shapes(self, batch: int, length: int) -> list[Shape]:
        each = [(self.dims,), (self.count,), (self.count, self.count)]
        return [(batch, length, *shape) for shape in each[: self.parts]]

    def examples(
        self, draw: Draw, row_counts: Sequence[int] = (1, 4, 2 * TILE + 3)
    ) -> Iterator[Example]:
        count, dims, dtype = self.count, self.dims, self.dtype
        fn = draw.normal([self.mixes, count * dims], scale=(count * dims) ** -0.5)
        base, scale = draw.normal([self.mixes]), 1 + draw.normal([self.parts], scale=0.2)
        norm = None if self.norm_eps is None else draw.norm(dims, dtype, self.norm_eps)
        last_layer, width = None, dims
        if self.last_layer is not None:
            last_layer, width = self._example_layer(draw), self.last_layer.width
            row_counts = {1: [1], 4: [2, 4], 8: [5, 11]}[self.rows]  # the fewest, and more
        for rows in row_counts:  # `post` is `constant` for one
            streams = Streams(draw.normal([1, rows, count, dims], dtype))
            if self.pending:
                comb = draw.normal([1, rows, count, count]) if self.pending > 1 else None
                post, branch = draw.normal([1, rows, count]), draw.normal([1, rows, width], dtype)
                streams = Streams(streams.values, post, comb, branch, last_layer)
            yield Example(streams, fn, base, scale, self.rule, norm)

    def _example_layer(self, draw: Draw) -> nn.Module:
        assert self.last_layer is not None
        layer = self.last_layer.example(draw, EXAMPLE_OUTPUTS)
        outputs = mx.arange(self.dims) % EXAMPLE_OUTPUTS
        return layer.apply(lambda array: array[outputs])
