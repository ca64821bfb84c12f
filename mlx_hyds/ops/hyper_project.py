"""A hyper-connection, and the linear layers that its branch begins with."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.hyper_connection import (
    HyperConnect,
    Mixing,
    Streams,
    collapsing_simdgroups,
    hyper_connect,
)
from mlx_hyds.ops.project import Float32, project
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import ceil_div
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Trial
from mlx_hyds.ops.runtime.layer_table import LayerTable, Result, layouts_in, results_of
from mlx_hyds.ops.runtime.linears import MAX_ROWS

MAX_THREADGROUPS = 96  # for a token, if its simdgroups can take that many outputs
MAX_HELD_BYTES = 30 * 1024  # of a token's input, in threadgroup memory
# Each threadgroup collapses the streams again, and each token reads the weights again. An M3
# Ultra's cores load this much from their cache in the time of the launch that is saved.
MAX_REPEATED_BYTES = 10e6


@Op
def hyper_project(
    streams: Streams,
    fn: mx.array,
    base: mx.array,
    scale: mx.array,
    rule: Mixing,
    norm: nn.RMSNorm,
    *linears: nn.Module | Float32,
) -> tuple[mx.array, Streams, list[mx.array]]:
    """The results of `hyper_connect`, and then those of `project` on the first of them."""
    x, streams = hyper_connect(streams, fn, base, scale, rule, norm)
    return x, streams, project(x, *linears)


@cache
def _tiling(dims: int, *results: Result) -> tuple[int, int]:
    """How many outputs a simdgroup takes, and how many threadgroups that makes for a token."""
    counts = [layout.outputs for layout in layouts_in(*results)]
    for outs in (1, 2, 4):
        groups = sum(ceil_div(count, outs * collapsing_simdgroups(dims)) for count in counts)
        if groups <= MAX_THREADGROUPS or 2 * outs > min(counts):
            break
    return outs, groups


def repeated_bytes(values: mx.array, *results: Result) -> int:
    """What the kernel loads beyond one reading of the weights, for streams [B, L, M, D]."""
    batch, length, count, dims = values.shape
    collapses = _tiling(dims, *results)[1] * (count + 1) * dims * values.itemsize  # gains too
    weights = sum(layout.format.nbytes(layout.shape) for layout in layouts_in(*results))
    return batch * length * (collapses + weights) - weights


@hyper_project.launcher
class HyperProject(Launcher):
    """Two launches instead of three, with the same bits, where few tokens meet narrow layers."""

    @staticmethod
    def key(
        streams: Streams,
        fn: mx.array,
        base: mx.array,
        scale: mx.array,
        rule: Mixing,
        norm: nn.RMSNorm,
        *linears: nn.Module | Float32,
    ) -> tuple | None:
        values = streams.values
        batch, length, _, dims = values.shape
        if batch * length > MAX_ROWS or dims * values.itemsize > MAX_HELD_BYTES or scale.size < 2:
            return None
        connect, results = (
            hyper_connect.key(streams, fn, base, scale, rule, norm),
            results_of(linears),
        )
        if not connect or not results or repeated_bytes(values, *results) > MAX_REPEATED_BYTES:
            return None
        return connect, *results

    @staticmethod
    def trial(connect: tuple, *results: Result) -> Trial:
        name, variants = HyperConnect.trial(*connect)
        name = f"{name}, into" if name else "decode"
        name += f" {', '.join(map(str, layouts_in(*results)))}"
        return Trial(name, variants if PLAIN in variants else [*variants, PLAIN])

    def __init__(self, connect: tuple, *results: Result, **options: Any) -> None:
        self.connect = HyperConnect(*connect, **options)
        self.table = LayerTable(self.connect.dtype, results)
        outs, self.groups = _tiling(self.connect.dims, *results)
        # With `sizes` as an input, the seven quantized layers of CSA would take 32 buffers.
        sizes = ", ".join(map(str, self.table.sizes.tolist()))  # type: ignore[arg-type]
        self.mix = self.connect.mix
        self.collapse = self.connect.collapse_kernel(
            self.table.inputs[1:],
            self.table.outputs,
            {"LAYERS": self.table.macro, "SIZES": sizes, "PER_SIMDGROUP": outs},
            ["matvec.h"],
        )

    def __call__(
        self,
        streams: Streams,
        fn: mx.array,
        base: mx.array,
        scale: mx.array,
        rule: Mixing,
        norm: nn.RMSNorm,
        *linears: nn.Module | Float32,
    ) -> tuple[mx.array, Streams, list[mx.array]]:
        connect, table = self.connect, self.table
        values, partials = connect.mixed(streams, fn, base, scale)
        batch, length, *_ = values.shape
        x, *rest = self.collapse(
            [values, partials, norm["weight"], *table.arrays(linears)[1:]],
            [*connect.collapse_shapes(batch, length), *table.shapes(batch, length)],
            [*connect.collapse_dtypes, *table.dtypes],
            (batch * length, 2 + self.groups, 1),
            connect.collapse_threads,
        )
        return x, Streams(values, *rest[: connect.parts - 1]), rest[connect.parts - 1 :]

    def examples(self, draw: Draw) -> Iterator[Example]:
        linears = self.table.example(draw, max(layout.outputs for layout in self.table.layouts))
        for example in self.connect.examples(draw, row_counts=(1, 2)):
            yield Example(*example.args, *linears)
