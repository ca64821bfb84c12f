"""Several linear layers on one input."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.lora import add_lora, bases_of, has_adapter
from mlx_hyds.ops.project_chunk import project_chunk
from mlx_hyds.ops.runtime.adapters import Norm
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, Shape, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import Launcher, Trial
from mlx_hyds.ops.runtime.layer_table import Float32, LayerTable, Result, layouts_in, results_of
from mlx_hyds.ops.runtime.linears import (
    MATVEC_VARIANTS,
    MAX_OUTS,
    MAX_ROWS,
    SIMDGROUPS,
    example_rows,
    sharers_for,
    tile_for,
    tiling,
)

__all__ = ["Float32", "project"]

# With fewer outputs than this, as in a router, a simdgroup takes just one: that fills the GPU.
FEW_OUTPUTS = 1024


@Op
def project(
    x: mx.array, *linears: nn.Module | Float32, norm: nn.RMSNorm | None = None, int8: bool = False
) -> list[mx.array]:
    """`linear(norm(x))` for each of `linears`. x is [B, L, D].

    The layers under LoRA adapters are projected alone, so that they keep their kernel. `int8`
    allows a prompt's matrix products to round their inputs.
    """
    if has_adapter(*linears) and results_of(bases := bases_of(linears)):
        return add_lora(x, project(x, *bases, norm=norm, int8=int8), *linears, norm=norm)
    x = x if norm is None else norm(x).astype(x.dtype)
    return project_chunk(x, *linears, int8=int8)


@project.launcher
class Project(Launcher):
    """One launch of matvecs, for decoding and verifying."""

    @staticmethod
    def key(
        x: mx.array,
        *linears: nn.Module | Float32,
        norm: nn.RMSNorm | None = None,
        int8: bool = False,
    ) -> tuple | None:
        shape = x.shape
        if shape[0] * shape[1] > MAX_ROWS or (results := results_of(linears)) is None:
            return None
        return shape, x.dtype, norm and (norm.eps, norm["weight"].dtype), *results

    @staticmethod
    def trial(shape: Shape, dtype: mx.Dtype, norm: Norm | None, *results: Result) -> Trial:
        name = f"decode {', '.join(map(str, layouts_in(*results)))}{' normed' if norm else ''}"
        return Trial(name, MATVEC_VARIANTS)

    def __init__(
        self,
        shape: Shape,
        dtype: mx.Dtype,
        norm: Norm | None,
        *results: Result,
        outs: int,
        staged: bool,
        halved: str = "",
        packed: bool = True,
    ) -> None:
        batch, length, self.width = shape
        self.dtype, self.norm, self.table = dtype, norm, LayerTable(dtype, results)
        rows, counts = batch * length, [layout.outputs for layout in self.table.layouts]
        if sum(counts) < FEW_OUTPUTS or min(counts) < MAX_OUTS:
            outs, staged = 1, False
        sharers = sharers_for(rows, norm is not None) if staged else 0
        simdgroups = sharers or SIMDGROUPS
        tile, outs = tiling(rows, outs, halved)
        self.rows, self.tokens = rows, scalar(rows)
        groups = ceil_div(rows, tile), self.table.threadgroups(outs * simdgroups), 1
        self.launch = (
            self.table.shapes(batch, length),
            self.table.dtypes,
            groups,
            simdgroups * LANES,
        )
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
            TILE=tile,
            OUTS=outs,
            SIMDGROUPS=simdgroups,
            SHARERS=sharers,
            PACKED=packed and sharers > 0 and dtype == mx.bfloat16 and not norm,
        )

    def __call__(
        self,
        x: mx.array,
        *linears: nn.Module | Float32,
        norm: nn.RMSNorm | None = None,
        int8: bool = False,
    ) -> list[mx.array]:
        inputs = [x, self.tokens, *self.table.arrays(linears)]
        if norm is not None:
            inputs.append(norm["weight"])
        return self.kernel(inputs, *self.launch)

    def examples(self, draw: Draw) -> Iterator[Example]:
        linears = self.table.example(draw, FEW_OUTPUTS + 3)
        norm = self.norm and draw.norm(self.width, self.norm[1], self.norm[0])
        for rows in example_rows(tile_for(self.rows)):
            yield Example(draw.normal([1, rows, self.width], self.dtype, 3.0), *linears, norm=norm)
