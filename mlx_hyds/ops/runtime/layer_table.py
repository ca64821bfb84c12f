"""How one launch is told about several linear layers, each in its own format."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.runtime.kernel import ceil_div
from mlx_hyds.ops.runtime.linears import Layout

MAX_BUFFERS = 31  # Metal's


def fits_one_launch(layers: int, results: int) -> bool:
    """A layer takes up to three buffers, and the rows, their number, `sizes` and a norm four."""
    return 3 * layers + results + 4 <= MAX_BUFFERS


class LayerTable:
    """The inputs, `sizes` and macro LAYERS of the `project` kernels.

    Each of `results` is one output of the kernel: the layers whose outputs it joins end to end.
    """

    def __init__(self, results: Sequence[Sequence[Layout]]) -> None:
        self.layouts = [layout for layouts in results for layout in layouts]
        self.widths = [sum(layout.outputs for layout in layouts) for layouts in results]
        self.inputs, self.outputs = ["sizes"], [f"out{n}" for n in range(len(results))]
        sizes: list[int] = []
        layers: list[str] = []
        for layouts, out, width in zip(results, self.outputs, self.widths, strict=True):
            columns = accumulate((layout.outputs for layout in layouts), initial=0)
            for layout, column in zip(layouts, columns, strict=False):
                name = f"w{len(layers)}"
                self.inputs += layout.format.inputs(name)
                sizes += [layout.outputs, column, width]
                layers.append(f"LAYER({len(layers)}, {layout.format.reader(name)}, {out})")
        self.sizes, self.macro = mx.array(sizes), " ".join(layers)

    def threadgroups(self, owned: int) -> int:
        """How many it takes if each owns `owned` outputs of one layer."""
        return sum(ceil_div(layout.outputs, owned) for layout in self.layouts)

    def arrays(self, linears: Iterable[nn.Module]) -> list[mx.array]:
        """The values of `inputs`."""
        arrays = [self.sizes]
        for layout, linear in zip(self.layouts, linears, strict=True):
            arrays += layout.arrays(linear)
        return arrays
