"""The routed experts of many rows, as in prefill: matrix products over rows sorted by expert."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.choices import HadamardChoices, SortChoices
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Trial
from mlx_hyds.ops.runtime.linears import MAX_ROWS, MlpLayout, mlp_layout_of
from mlx_hyds.ops.runtime.tensor_units import tile_macros, tile_variants
from mlx_hyds.ops.sum_experts import sum_experts
from mlx_hyds.ops.swiglu import feed_forward

# MLX shares an expert's weights between rows only if the rows are sorted, which pays from here.
MIN_SORTED_CHOICES = 64
LONG_ROWS_PER_EXPERT = 32  # from here a step is a long chunk, which is tuned apart from short ones
MAX_MULTIPLY_ADDS = 2**39  # of one launch, since macOS pre-empts long ones
SIMDGROUPS = 4
UP_COLUMNS, DOWN_COLUMNS = 16 * SIMDGROUPS, 32 * SIMDGROUPS  # of a threadgroup


@Op
def sorted_experts(
    x: mx.array, experts: mx.array, weights: mx.array, routed: nn.Module, shared: mx.array | None
) -> mx.array:
    """[T, D]: the weighted sum of each token's `experts` [T, k], plus `shared` [T, D], in float32.

    x is [T, D]. An expert of -1 is skipped.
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


@sorted_experts.launcher
class SortedExperts(Launcher):
    """Four launches: sort; gate, up and clamp; down; sum. Long ones are cut by output columns.

    An expert is read and decoded once for every `rows` rows that chose it. A Hadamard format
    takes two more launches.
    """

    @staticmethod
    def key(
        x: mx.array,
        experts: mx.array,
        weights: mx.array,
        routed: nn.Module,
        shared: mx.array | None,
    ) -> tuple | None:
        if x.size >= 2**32 or (layout := mlp_layout_of(routed)) is None:
            return None
        if len(x) <= MAX_ROWS and layout.gate.format.portable:  # MLX's matvecs do better
            return None
        long = experts.size >= LONG_ROWS_PER_EXPERT * layout.gate.shape[0]
        return x.dtype, experts.shape[1], layout, long

    @staticmethod
    def trial(dtype: mx.Dtype, top_k: int, layout: MlpLayout, long: bool) -> Trial:
        """On simdgroup matrices MLX decodes a weight for every 16 rows, so ours come first.

        On tensor units its tiles are as tall as ours, so it comes first for long chunks.
        """
        ours = [*tile_variants(dtype, rows=32), tile_variants(dtype, rows=64)[0]]
        variants = [PLAIN, *ours] if long and ours[0].options["tensor_units"] else [*ours, PLAIN]
        name = f"{'long' if long else 'short'} prefill {layout.gate.shape[0]} x {layout}"
        return Trial(name, variants if layout.gate.format.portable else ours)

    def __init__(
        self,
        dtype: mx.Dtype,
        top_k: int,
        layout: MlpLayout,
        long: bool,
        rows: int,
        **tiles: bool,
    ) -> None:
        self.dtype, self.top_k, self.layout, self.rows = dtype, top_k, layout, rows
        self.hidden, self.dims = layout.gate.outputs, layout.gate.width
        self.sorter = SortChoices(top_k, rows)
        if layout.hadamard:
            self.before_up = HadamardChoices(layout.gate, dtype, rows, by_token=True)
            self.before_down = HadamardChoices(layout.down, dtype, rows, by_token=False)
        switches = {**tile_macros(**tiles), "HADAMARD": int(layout.hadamard)}
        macros: dict[str, str | int] = {**layout.readers(), **switches}
        constants: dict[str, Any] = {"T": dtype, "DIMS": self.dims, "HIDDEN": self.hidden}
        constants |= {"ROWS": rows, "LIMIT": float(layout.limit)}
        inputs = ["first_column", "columns", "tiles", "x", "sources", *layout.up_inputs()]
        self.up = Kernel("sorted_experts_up", inputs, ["hidden"], macros, **constants)
        inputs = ["first_column", "columns", "tiles", "hidden", *layout.down_inputs()]
        self.down = Kernel("sorted_experts_down", inputs, ["outputs"], macros, **constants)

    def __call__(
        self,
        x: mx.array,
        experts: mx.array,
        weights: mx.array,
        routed: nn.Module,
        shared: mx.array | None,
    ) -> mx.array:
        tiles, sources, places = self.sorter.sort(experts, self.layout.gate.shape[0])
        work = experts.size * self.hidden * self.dims

        def launch(kernel: Kernel, span: slice, owned: int, *inputs: mx.array) -> mx.array:
            columns = span.stop - span.start
            arguments = [scalar(span.start), scalar(columns), tiles, *inputs]
            groups = ceil_div(columns, owned), len(tiles), 1
            shapes = [(experts.size, columns)]
            return kernel(arguments, shapes, [self.dtype], groups, SIMDGROUPS * LANES)[0]

        if self.layout.hadamard:
            x = self.before_up.transform(x, routed["gate_proj"], tiles, sources)
        parts = [
            launch(self.up, span, UP_COLUMNS, x, sources, *self.layout.up_arrays(routed))
            for span in _spans(self.hidden, UP_COLUMNS, 2 * work)
        ]
        hidden, totals = mx.concatenate(parts, axis=1), []
        if self.layout.hadamard:
            hidden = self.before_down.transform(hidden, routed["down_proj"], tiles, sources)
        for span in _spans(self.dims, DOWN_COLUMNS, work):
            outputs = launch(
                self.down, span, DOWN_COLUMNS, hidden, *self.layout.down_arrays(routed)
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
        yield Example(x, experts, draw.normal(experts.shape), self.layout.example(draw, 3), None)


def _spans(columns: int, multiple: int, multiply_adds: int) -> list[slice]:
    """Cuts a product's `columns` at multiples of `multiple`, so that no launch works too long."""
    parts = ceil_div(multiply_adds, MAX_MULTIPLY_ADDS)
    size = ceil_div(columns, parts * multiple) * multiple
    return [slice(start, min(start + size, columns)) for start in range(0, columns, size)]
