"""Describes several linear layers on one input to one launch. Each has its own format."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.kernel import Shape, ceil_div
from mlx_hyds.ops.runtime.linears import Layout, layout_of

MAX_BUFFERS = 31  # Metal's

Result = Layout | tuple[Layout, ...]  # of a linear layer, or of the layers of a `Float32`


class Float32:
    """Marks linear layers whose outputs `project` concatenates and keeps in float32."""

    def __init__(self, *linears: nn.Module) -> None:
        self.linears = linears


def results_of(linears: Sequence[nn.Module | Float32]) -> list[Result] | None:
    """A `Result` for each of these layers, or None if one launch cannot take them."""
    results: list = []
    buffers = 4  # the rows, their number, `sizes` and a norm
    for linear in linears:
        if type(linear) is Float32:
            layouts = (*map(layout_of, linear.linears),)
            results.append(None if None in layouts else layouts)
            buffers += 3 * len(layouts) + 1
        else:
            results.append(layout_of(linear))
            buffers += 3 + 1
    return None if None in results or buffers > MAX_BUFFERS else results


def layouts_in(*results: Result) -> list[Layout]:
    return [part for r in results for part in (r if isinstance(r, tuple) else (r,))]


class LayerTable:
    """The inputs, outputs and macro LAYERS of the `project` kernels, for rows of `dtype`."""

    def __init__(self, dtype: mx.Dtype, results: Sequence[Result]) -> None:
        self.results, self.layouts = results, layouts_in(*results)
        self.dtypes = [mx.float32 if isinstance(result, tuple) else dtype for result in results]
        self.inputs, self.outputs = ["sizes"], [f"out{n}" for n in range(len(results))]
        self.widths: list[int] = []
        sizes: list[int] = []
        layers: list[str] = []
        for layouts, out in zip(map(layouts_in, results), self.outputs, strict=True):
            *columns, width = accumulate((layout.outputs for layout in layouts), initial=0)
            self.widths.append(width)
            for layout, column in zip(layouts, columns, strict=True):
                name = f"w{len(layers)}"
                self.inputs += layout.format.inputs(name)
                sizes += [layout.outputs, column, width]
                layers.append(f"LAYER({len(layers)}, {layout.format.reader(name)}, {out})")
        self.sizes, self.macro = mx.array(sizes), " ".join(layers)

    def shapes(self, batch: int, length: int) -> list[Shape]:
        return [(batch, length, width) for width in self.widths]

    def threadgroups(self, owned: int) -> int:
        """How many threadgroups it takes if each owns `owned` outputs of one layer."""
        return sum(ceil_div(layout.outputs, owned) for layout in self.layouts)

    def arrays(self, linears: Sequence[nn.Module | Float32]) -> list[mx.array]:
        """The values of `inputs`."""
        arrays, layouts = [self.sizes], iter(self.layouts)
        for linear in linears:
            for part in linear.linears if type(linear) is Float32 else (linear,):
                arrays += next(layouts).arrays(part)
        return arrays

    def example(self, draw: Draw, max_outputs: int) -> list[nn.Module | Float32]:
        """Random layers like these, cut to `max_outputs` each."""

        def like(layout: Layout) -> nn.Module:
            return layout.example(draw, min(layout.outputs, max_outputs))

        return [Float32(*map(like, r)) if isinstance(r, tuple) else like(r) for r in self.results]
