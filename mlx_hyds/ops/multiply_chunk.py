"""One large matrix on a chunk of a prompt: MLX's matmul, or ours if that is faster."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.round_rows import RoundRows
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.int8 import round_to_int8
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, Shape, ceil_div
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Trial
from mlx_hyds.ops.runtime.linears import MAX_ROWS, Layout, layout_of
from mlx_hyds.ops.runtime.tensor_units import int8_variants, tile_macros, tile_variants

OWNED, SIMDGROUPS = 32, 4  # a simdgroup's outputs, and a threadgroup's simdgroups
ROWS = 64, 32  # that a threadgroup may own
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
    """One launch, and for int8 another before it that rounds.

    In 16 bits it is offered only quantized matrices by group. For those MLX copies the inputs into
    the order of the groups, and the results back. This kernel takes both where they lie.
    """

    @staticmethod
    def key(x: mx.array, linear: nn.Module, int8: bool) -> tuple | None:
        return MultiplyChunk.key_for(x.shape, x.dtype, linear, int8)

    @staticmethod
    def key_for(shape: Shape, dtype: mx.Dtype, linear: nn.Module, int8: bool) -> tuple | None:
        if shape[1] <= MAX_ROWS or (layout := layout_of(linear)) is None or layout.outputs % OWNED:
            return None
        may_round = int8 and layout.int8_group > 0 and layout.outputs >= MIN_OUTPUTS
        if not (may_round or (len(shape) == 4 and layout.format.quantized)):
            return None
        return dtype, layout, shape[0] * shape[1] >= LONG_CHUNK, may_round

    @staticmethod
    def trial(dtype: mx.Dtype, layout: Layout, long: bool, may_round: bool) -> Trial:
        in_place = [tile_variants(dtype, rows=rows)[0] for rows in ROWS if len(layout.shape) == 3]
        rounding = [each for rows in ROWS if may_round for each in int8_variants(dtype, rows=rows)]
        name = f"{'long' if long else 'short'} prefill {layout}"
        return Trial(name, [PLAIN, *in_place, *rounding])

    def __init__(
        self,
        dtype: mx.Dtype,
        layout: Layout,
        long: bool,
        may_round: bool,
        rows: int,
        int8: bool = False,
        **tiles: bool,
    ) -> None:
        self.dtype, self.layout, self.rows = dtype, layout, rows
        self.rounder = RoundRows(layout, dtype) if int8 else None
        readers = {
            "MATRICES": layout.format.reader("w"),
            "INPUTS": layout.int8_rows if int8 else "x",
        }
        self.kernel = Kernel(
            "multiply_chunk",
            ["x", *["x_scales"] * int8, "sizes", *layout.format.inputs("w")],
            ["out"],
            {**readers, **tile_macros(**tiles, int8=int8)},
            ["gemm_int8.h"] if int8 else [],
            T=dtype,
            WIDTH=layout.width,
            ROWS=rows,
        )

    def __call__(self, x: mx.array, linear: nn.Module, int8: bool) -> mx.array:
        return self.multiply(linear, *(self.rounder.round(x) if self.rounder else [x]))

    def multiply(self, linear: nn.Module, x: mx.array, *scales: mx.array) -> mx.array:
        """The product for x, which comes with `scales` if it is already rounded."""
        tokens, outputs = x.shape[0] * x.shape[1], self.layout.outputs
        groups = x.shape[2] if x.ndim == 4 else 1
        inputs = [x, *scales, mx.array([tokens, groups, outputs]), *self.layout.arrays(linear)]
        grid = ceil_div(outputs, OWNED * SIMDGROUPS), ceil_div(tokens, self.rows), groups
        shapes = [(*x.shape[:-1], outputs)]
        return self.kernel(inputs, shapes, [self.dtype], grid, SIMDGROUPS * LANES)[0]

    def examples(self, draw: Draw) -> Iterator[Example]:
        groups, int8 = [2] * (len(self.layout.shape) == 3), self.variant.int8
        x = draw.normal([1, self.rows + 3, *groups, self.layout.width], self.dtype)
        outputs = (MIN_OUTPUTS if int8 else OWNED * SIMDGROUPS) + OWNED
        yield Example(x, self.layout.example(draw, *groups, outputs), int8)
