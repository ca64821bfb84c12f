"""The routed experts of many rows, as in prefill: matrix products over rows sorted by expert."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.choices import HadamardChoices, SortChoices
from mlx_hyds.ops.round_rows import RoundRows
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.int8 import round_to_int8
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Trial
from mlx_hyds.ops.runtime.linears import MAX_ROWS, Layout, MlpLayout, layout_of, mlp_layout_of
from mlx_hyds.ops.runtime.products import multiply_trellis
from mlx_hyds.ops.runtime.tensor_units import int8_variants, tile_macros, tile_variants
from mlx_hyds.ops.sum_experts import sum_experts
from mlx_hyds.ops.swiglu import feed_forward, swiglu

# MLX shares an expert's weights between rows only if the rows are sorted, which pays from here.
MIN_SORTED_CHOICES = 64
LONG_ROWS_PER_EXPERT = 32  # from here a step is a long chunk, which is tuned apart from short ones
MAX_MULTIPLY_ADDS = 2**39  # of one launch, since macOS pre-empts long ones
SIMDGROUPS = 4
UP_COLUMNS, DOWN_COLUMNS = 16 * SIMDGROUPS, 32 * SIMDGROUPS  # of a threadgroup


@Op
def sorted_experts(
    x: mx.array,
    experts: mx.array,
    weights: mx.array,
    routed: nn.Module,
    shared: mx.array | None,
    int8: bool = False,
) -> mx.array:
    """[T, D]: the weighted sum of each token's `experts` [T, k], plus `shared` [T, D], in float32.

    x is [T, D]. An expert of -1 is skipped. `int8` allows the variants that round inputs.
    """
    real = mx.maximum(experts, 0)
    if experts.size < MIN_SORTED_CHOICES:
        outputs, places = feed_forward(routed, x[:, None, None], real), mx.arange(experts.size)
    else:
        order = mx.argsort(real.flatten())
        rows = x[order // experts.shape[1], None]
        outputs = feed_forward(routed, rows, real.flatten()[order], sorted_indices=True)
        places = mx.put_along_axis(order, order, mx.arange(order.size), axis=0).astype(mx.int32)
    places = mx.where(experts >= 0, places.reshape(experts.shape), -1)
    return sum_experts(outputs.reshape(experts.size, -1).astype(x.dtype), places, weights, shared)


@sorted_experts.on_int8
def _on_rounded_inputs(
    x: mx.array,
    experts: mx.array,
    weights: mx.array,
    routed: nn.Module,
    shared: mx.array | None,
    int8: bool = True,
) -> mx.array:
    """The same, with the input of each matrix rounded to int8. The weights stay as they are."""
    real = mx.maximum(experts, 0)

    def multiply(linear: nn.Module, rows: mx.array) -> mx.array:
        layout = layout_of(linear)
        assert layout is not None
        if layout.format.hadamard:
            arrays = linear.weight, linear.scales, linear.channel_scales
            return multiply_trellis(rows, real, *arrays, int8=True)
        return linear(round_to_int8(rows, layout.int8_group), real).astype(x.dtype)

    gate, up = (multiply(each, x[:, None, None]) for each in (routed.gate_proj, routed.up_proj))
    outputs = multiply(routed.down_proj, swiglu(gate, up, routed.limit))
    places = mx.where(experts >= 0, mx.arange(experts.size).reshape(experts.shape), -1)
    return sum_experts(outputs.reshape(experts.size, -1), places, weights, shared)


@sorted_experts.launcher
class SortedExperts(Launcher):
    """Four launches: sort; gate, up and clamp; down; sum. Long ones are cut by output columns.

    An expert is read and decoded once for every `rows` rows that chose it. A Hadamard format
    takes two more launches, which also round for int8. Other formats take two for that.
    """

    @staticmethod
    def key(
        x: mx.array,
        experts: mx.array,
        weights: mx.array,
        routed: nn.Module,
        shared: mx.array | None,
        int8: bool = False,
    ) -> tuple | None:
        if x.size >= 2**32 or (layout := mlp_layout_of(routed)) is None:
            return None
        if len(x) <= MAX_ROWS and layout.gate.format.portable:  # MLX's matvecs do better
            return None
        long = experts.size >= LONG_ROWS_PER_EXPERT * layout.gate.shape[0]
        return x.dtype, experts.shape[1], layout, long, int8 and len(x) > MAX_ROWS and layout.int8

    @staticmethod
    def trial(dtype: mx.Dtype, top_k: int, layout: MlpLayout, long: bool, may_round: bool) -> Trial:
        """On simdgroup matrices MLX decodes a weight for every 16 rows, so ours come first.

        On tensor units its tiles are as tall as ours, so it comes first for long chunks.
        Beside int8 products decoding costs most, so there taller tiles come first.
        """
        ours = [*tile_variants(dtype, rows=32), tile_variants(dtype, rows=64)[0]]
        variants = [PLAIN, *ours] if long and ours[0].options["tensor_units"] else [*ours, PLAIN]
        name = f"{'long' if long else 'short'} prefill {layout}"  # also for a pool's slots
        rounding = [x for rows in (64, 32) if may_round for x in int8_variants(dtype, rows=rows)]
        return Trial(name, [*(variants if layout.gate.format.portable else ours), *rounding])

    def __init__(
        self,
        dtype: mx.Dtype,
        top_k: int,
        layout: MlpLayout,
        long: bool,
        may_round: bool,
        rows: int,
        int8: bool = False,
        **tiles: bool,
    ) -> None:
        self.dtype, self.top_k, self.layout, self.rows = dtype, top_k, layout, rows
        self.hidden, self.dims = layout.gate.outputs, layout.gate.width
        self.sorter = SortChoices(top_k, rows)
        self.before_up = _preparer(layout.gate, dtype, rows, True, int8)
        self.before_down = _preparer(layout.down, dtype, rows, False, int8)
        macros = {**layout.readers(), **tile_macros(**tiles, int8=int8)}
        macros["HADAMARD"] = int(layout.hadamard)
        constants: dict[str, Any] = {"T": dtype, "DIMS": self.dims, "HIDDEN": self.hidden}
        constants |= {"ROWS": rows, "LIMIT": float(layout.limit)}

        def half(name: str, first: Layout, others: list[str], output: str) -> Kernel:
            inputs = ["first_column", "columns", "tiles", "x", *["x_scales"] * int8, *others]
            reader, headers = (first.int8_rows, ["gemm_int8.h"]) if int8 else ("x", [])
            return Kernel(name, inputs, [output], macros | {"INPUTS": reader}, headers, **constants)

        self.up = half("sorted_experts_up", layout.gate, ["sources", *layout.up_inputs()], "hidden")
        self.down = half("sorted_experts_down", layout.down, layout.down_inputs(), "outputs")

    def __call__(
        self,
        x: mx.array,
        experts: mx.array,
        weights: mx.array,
        routed: nn.Module,
        shared: mx.array | None,
        int8: bool = False,
    ) -> mx.array:
        tiles, sources, places = self.sorter.sort(experts, self.layout.gate.shape[0])
        work = experts.size * self.hidden * self.dims

        def launch(kernel: Kernel, span: slice, owned: int, *inputs: mx.array) -> mx.array:
            columns = span.stop - span.start
            arguments = [scalar(span.start), scalar(columns), tiles, *inputs]
            groups = ceil_div(columns, owned), len(tiles), 1
            shapes = [(experts.size, columns)]
            return kernel(arguments, shapes, [self.dtype], groups, SIMDGROUPS * LANES)[0]

        def prepare(before: Kernel | None, rows: mx.array, linear: nn.Module) -> list[mx.array]:
            if isinstance(before, HadamardChoices):
                return before.transform(rows, linear, tiles, sources)
            return before.round(rows) if isinstance(before, RoundRows) else [rows]

        inputs = prepare(self.before_up, x, routed["gate_proj"])
        parts = [
            launch(self.up, span, UP_COLUMNS, *inputs, sources, *self.layout.up_arrays(routed))
            for span in _spans(self.hidden, UP_COLUMNS, 2 * work)
        ]
        inputs = prepare(self.before_down, mx.concatenate(parts, axis=1), routed["down_proj"])
        totals = []
        for span in _spans(self.dims, DOWN_COLUMNS, work):
            outputs = launch(
                self.down, span, DOWN_COLUMNS, *inputs, *self.layout.down_arrays(routed)
            )
            always = None if shared is None else shared[:, span]
            totals.append(sum_experts(outputs, places, weights, always))
        return mx.concatenate(totals, axis=1)

    def examples(self, draw: Draw) -> Iterator[Example]:
        # Real experts are large, so there are three. The last overflows a tile by 3 rows.
        ids = [2] * (self.rows + 3) + [0] * 9 + [1]
        ids += [-1] * (self.top_k * max(len(ids) // self.top_k + 1, MAX_ROWS + 1) - len(ids))
        experts = mx.array(draw.host.permutation(ids).tolist()).reshape(-1, self.top_k)
        x = draw.normal([len(experts), self.dims], self.dtype, min(self.layout.limit, 10))
        routed = self.layout.example(draw, 3)
        yield Example(x, experts, draw.normal(experts.shape), routed, None, self.variant.int8)


def _preparer(
    layout: Layout, dtype: mx.Dtype, rows: int, by_token: bool, int8: bool
) -> Kernel | None:
    """The kernel that a matrix's inputs pass through first, if any."""
    if layout.format.hadamard:
        return HadamardChoices(layout, dtype, rows, by_token, int8)
    return RoundRows(layout, dtype) if int8 else None


def _spans(columns: int, multiple: int, multiply_adds: int) -> list[slice]:
    """Cuts a product's `columns` at multiples of `multiple`, so that no launch works too long."""
    parts = ceil_div(multiply_adds, MAX_MULTIPLY_ADDS)
    size = ceil_div(columns, parts * multiple) * multiple
    return [slice(start, min(start + size, columns)) for start in range(0, columns, size)]
