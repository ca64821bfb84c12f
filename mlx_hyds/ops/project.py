"""Several linear layers on one input."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.project_float32 import project_float32
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, Shape, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import Launcher, Race
from mlx_hyds.ops.runtime.layer_table import LayerTable, fits_one_launch
from mlx_hyds.ops.runtime.linears import (
    MATVEC_VARIANTS,
    MAX_OUTS,
    MAX_ROWS,
    SIMDGROUPS,
    Layout,
    layout_of,
    sample_rows,
    sharers_for,
    tile_for,
)
from mlx_hyds.ops.runtime.samples import Draw, Sample

# With fewer outputs than this, as in a router, a simdgroup takes just one: that fills the GPU.
FEW_OUTPUTS = 1024


class Float32:
    """Linear layers whose outputs are joined end to end and never rounded below float32."""

    def __init__(self, *linears: nn.Module) -> None:
        self.linears = linears


@Op
def project(
    x: mx.array, *linears: nn.Module | Float32, norm: nn.RMSNorm | None = None
) -> list[mx.array]:
    """`linear(norm(x))` for each of `linears`. x is [B, L, D]."""
    if norm is not None:
        x = norm(x).astype(x.dtype)
    groups = [linear.linears for linear in linears if isinstance(linear, Float32)]
    wide = iter(project_float32(x, *groups) if groups else ())
    return [
        next(wide) if isinstance(linear, Float32) else linear(x).astype(x.dtype)
        for linear in linears
    ]


@project.launcher
class Project(Launcher):
    @staticmethod
    def key(
        x: mx.array, *linears: nn.Module | Float32, norm: nn.RMSNorm | None = None
    ) -> tuple | None:
        shape = x.shape
        if shape[0] * shape[1] > MAX_ROWS:
            return None
        results: list = []  # a layout for each plain linear, and a tuple of them for each Float32
        count = 0
        for linear in linears:
            if type(linear) is Float32:
                layouts = (*map(layout_of, linear.linears),)
                results.append(None if None in layouts else layouts)
                count += len(layouts)
            else:
                results.append(layout_of(linear))
                count += 1
        if None in results or not fits_one_launch(count, len(results)):
            return None
        return shape, x.dtype, norm and (norm.eps, norm["weight"].dtype), *results

    @staticmethod
    def race(
        shape: Shape, dtype: mx.Dtype, norm: tuple | None, *results: Layout | tuple[Layout, ...]
    ) -> Race:
        layouts = [part for r in results for part in (r if isinstance(r, tuple) else (r,))]
        name = f"decode {', '.join(map(str, layouts))}{' normed' if norm else ''}"
        return Race(name, MATVEC_VARIANTS)

    def __init__(
        self,
        shape: Shape,
        dtype: mx.Dtype,
        norm: tuple[float, mx.Dtype] | None,
        *results: Layout | tuple[Layout, ...],
        outs: int,
        staged: bool,
    ) -> None:
        batch, length, self.width = shape
        self.dtype, self.norm, self.results = dtype, norm, results
        self.table = LayerTable([r if isinstance(r, tuple) else (r,) for r in results])
        self.shapes = [(batch, length, width) for width in self.table.widths]
        self.dtypes = [mx.float32 if isinstance(result, tuple) else dtype for result in results]
        self.tokens = scalar(batch * length)

        rows, counts = batch * length, [layout.outputs for layout in self.table.layouts]
        if sum(counts) < FEW_OUTPUTS or min(counts) < MAX_OUTS:
            outs, staged = 1, False
        self.tile, sharers = tile_for(rows), sharers_for(rows, norm is not None) if staged else 0
        simdgroups = sharers or SIMDGROUPS
        owners = self.table.threadgroups(outs * simdgroups)
        self.groups, self.threads = (ceil_div(rows, self.tile), owners, 1), simdgroups * LANES
        eps, gain = norm or (0.0, dtype)
        self.kernel = Kernel(
            "project",
            ["x", "tokens", *self.table.inputs, *(["gains"] if norm else [])],
            self.table.outputs,
            {"LAYERS": self.table.macro, "NORMED": int(norm is not None)},
            T=dtype,
            Gain=gain,
            WIDTH=self.width,
            EPS=float(eps),
            TILE=self.tile,
            OUTS=outs,
            SIMDGROUPS=simdgroups,
            SHARERS=sharers,
        )

    def __call__(
        self, x: mx.array, *linears: nn.Module | Float32, norm: nn.RMSNorm | None = None
    ) -> list[mx.array]:
        parts: list[nn.Module] = []
        for linear in linears:
            parts += linear.linears if type(linear) is Float32 else (linear,)
        inputs = [x, self.tokens, *self.table.arrays(parts)]
        if norm is not None:
            inputs.append(norm["weight"])
        return self.kernel(inputs, self.shapes, self.dtypes, self.groups, self.threads)

    def samples(self, draw: Draw) -> Iterator[Sample]:
        def like(layout: Layout) -> nn.Module:
            return layout.sample(draw, min(layout.outputs, FEW_OUTPUTS + 3))

        linears = [
            Float32(*map(like, result)) if isinstance(result, tuple) else like(result)
            for result in self.results
        ]
        norm = self.norm and draw.norm(self.width, self.norm[1], self.norm[0])
        for rows in sample_rows(self.tile):
            yield Sample(draw.normal([1, rows, self.width], self.dtype, 3.0), *linears, norm=norm)
