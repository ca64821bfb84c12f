"""One large matrix on a chunk of a prompt: MLX's matmul, or ours on int8."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.round_rows import RoundRows
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.int8 import round_to_int8
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, ceil_div
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Trial
from mlx_hyds.ops.runtime.linears import MAX_ROWS, Layout, layout_of
from mlx_hyds.ops.runtime.tensor_units import int8_variants, tile_macros

OWNED, SIMDGROUPS = 32, 4  # a simdgroup's outputs, and a threadgroup's simdgroups
MIN_OUTPUTS = 1024  # with fewer for each input, rounding it takes longer than int8 saves
LONG_CHUNK = 1024  # tokens. Shorter chunks are tuned apart


@Op
def multiply_chunk(x: mx.array, linear: nn.Module, int8: bool) -> mx.array:
    """`linear(x)` for x [B, L, in], or for x [B, L, G, in] by a `MultiLinear` of [G, out, in].

    `int8` allows the variants that round x.
    """
    if x.ndim < 4:
        return linear(x).astype(x.dtype)
    by_group = linear(x.flatten(0, 1).swapaxes(0, 1))
    return by_group.swapaxes(0, 1).reshape(*x.shape[:3], -1).astype(x.dtype)


@multiply_chunk.on_int8
def _on_rounded_inputs(x: mx.array, linear: nn.Module, int8: bool) -> mx.array:
    layout = layout_of(linear)
    assert layout is not None
    rounded = round_to_int8(x, layout.int8_group)
    return multiply_chunk.definition(rounded, linear, False).astype(x.dtype)


@multiply_chunk.launcher
class MultiplyChunk(Launcher):
    """Two launches: round, and multiply."""

    @staticmethod
    def key(x: mx.array, linear: nn.Module, int8: bool) -> tuple | None:
        if not int8 or (layout := layout_of(linear)) is None or not layout.int8_group:
            return None
        if x.shape[1] <= MAX_ROWS or layout.outputs < MIN_OUTPUTS or layout.outputs % OWNED:
            return None
        return x.dtype, layout, x.shape[0] * x.shape[1] >= LONG_CHUNK

    @staticmethod
    def trial(dtype: mx.Dtype, layout: Layout, long: bool) -> Trial:
        rounding = [each for rows in (64, 32) for each in int8_variants(dtype, rows=rows)]
        return Trial(f"{'long' if long else 'short'} prefill {layout}", [PLAIN, *rounding])

    def __init__(
        self, dtype: mx.Dtype, layout: Layout, long: bool, rows: int, **tiles: bool
    ) -> None:
        self.dtype, self.layout, self.rows = dtype, layout, rows
        self.rounder = RoundRows(layout, dtype)
        readers = {"MATRICES": layout.format.reader("w"), "INPUTS": layout.int8_rows}
        self.kernel = Kernel(
            "multiply_chunk",
            ["x", "x_scales", "sizes", *layout.format.inputs("w")],
            ["out"],
            {**readers, **tile_macros(**tiles)},
            T=dtype,
            WIDTH=layout.width,
            ROWS=rows,
        )

    def __call__(self, x: mx.array, linear: nn.Module, int8: bool) -> mx.array:
        tokens, outputs = x.shape[0] * x.shape[1], self.layout.outputs
        groups = x.shape[2] if x.ndim == 4 else 1
        sizes = mx.array([tokens, groups, outputs])
        inputs = [*self.rounder.round(x), sizes, *self.layout.arrays(linear)]
        grid = ceil_div(outputs, OWNED * SIMDGROUPS), ceil_div(tokens, self.rows), groups
        shapes = [(*x.shape[:-1], outputs)]
        return self.kernel(inputs, shapes, [self.dtype], grid, SIMDGROUPS * LANES)[0]

    def examples(self, draw: Draw) -> Iterator[Example]:
        groups = [2] * (len(self.layout.shape) == 3)
        x = draw.normal([1, self.rows + 3, *groups, self.layout.width], self.dtype)
        yield Example(x, self.layout.example(draw, *groups, MIN_OUTPUTS + OWNED), True)
