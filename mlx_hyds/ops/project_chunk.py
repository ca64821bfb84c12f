"""Several linear layers on a short chunk of a prompt: more rows than a decode step has."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.checkpoint.formats import Dense
from mlx_hyds.ops.multiply_chunk import multiply_chunk
from mlx_hyds.ops.runtime import slices
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Trial
from mlx_hyds.ops.runtime.layer_table import Float32, LayerTable, Result, layouts_in, results_of
from mlx_hyds.ops.runtime.linears import MAX_ROWS, layout_of
from mlx_hyds.ops.runtime.products import multiply_in_float32
from mlx_hyds.ops.runtime.tensor_units import tile_macros, tile_variants

MAX_CHUNK = 1024  # in a longer step, copies and launches are small beside the products
MAX_OUTPUTS = 2048  # a wider layer fills the GPU by itself, so MLX's matmul takes it
ROWS, OWNED, SIMDGROUPS = 32, 32, 4  # of a threadgroup


@Op
def project_chunk(x: mx.array, *linears: nn.Module | Float32, int8: bool = False) -> list[mx.array]:
    """`linear(x)` for each of `linears`. x is [B, L, D]."""
    wide = x.astype(mx.float32)  # one copy for all that need it
    return [
        mx.concatenate([_in_float32(part, wide) for part in linear.linears], axis=-1)
        if isinstance(linear, Float32)
        else multiply_chunk(x, linear, int8)
        for linear in linears
    ]


def _in_float32(linear: nn.Module, x: mx.array) -> mx.array:
    """`linear(x)` for float32 x, without the gigabytes of MLX's float32 copy of a dense head."""
    layout = layout_of(linear)
    if layout and not layout.format.quantized and linear.weight.size > slices.BULKY_ELEMENTS:
        return multiply_in_float32(x, linear.weight)
    return linear(x)


def _factor_type(dtype: mx.Dtype, results: tuple[Result, ...]) -> mx.Dtype:
    """The inputs' type if it holds every weight of a float32 result exactly, or else float32."""
    forms = [layout.format for result in results if isinstance(result, tuple) for layout in result]
    exact = all(form == Dense(dtype) for form in forms)
    return dtype if exact else mx.float32


@project_chunk.launcher
class ProjectChunk(Launcher):
    """One launch for a router, or for the narrow first projections of an attention layer.

    It saves MLX's float32 copies of the inputs and weights of a `Float32`, and the concatenation.
    """

    @staticmethod
    def key(x: mx.array, *linears: nn.Module | Float32, int8: bool = False) -> tuple | None:
        if not MAX_ROWS < x.shape[0] * x.shape[1] <= MAX_CHUNK or Float32 not in map(type, linears):
            return None
        results = results_of(linears)
        if not results or any(
            not isinstance(r, tuple) and r.outputs > MAX_OUTPUTS for r in results
        ):
            return None
        return x.dtype, *results

    @staticmethod
    def trial(dtype: mx.Dtype, *results: Result) -> Trial:
        name = f"short prefill {', '.join(map(str, layouts_in(*results)))}"
        return Trial(name, [*tile_variants(_factor_type(dtype, results)), PLAIN])

    def __init__(self, dtype: mx.Dtype, *results: Result, **tiles: bool) -> None:
        self.dtype, self.table = dtype, LayerTable(dtype, results)
        self.width = self.table.layouts[0].width
        self.kernel = Kernel(
            "project_chunk",
            ["x", "tokens", *self.table.inputs],
            self.table.outputs,
            {"LAYERS": self.table.macro, **tile_macros(**tiles)},
            T=dtype,
            Factor=_factor_type(dtype, results),
            WIDTH=self.width,
            ROWS=ROWS,
            SIMDGROUPS=SIMDGROUPS,
        )

    def __call__(
        self, x: mx.array, *linears: nn.Module | Float32, int8: bool = False
    ) -> list[mx.array]:
        (batch, length, _), table = x.shape, self.table
        inputs = [x, scalar(batch * length), *table.arrays(linears)]
        groups = ceil_div(batch * length, ROWS), table.threadgroups(OWNED), 1
        shapes = table.shapes(batch, length)
        return self.kernel(inputs, shapes, table.dtypes, groups, SIMDGROUPS * LANES)

    def examples(self, draw: Draw) -> Iterator[Example]:
        x = draw.normal([1, ROWS + 5, self.width], self.dtype, 3.0)
        yield Example(x, *self.table.example(draw, OWNED + 11))
