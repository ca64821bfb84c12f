"""The launch that rounds a matrix's inputs for int8 products."""

import mlx.core as mx

from mlx_hyds.ops.runtime.kernel import Kernel, ceil_div, scalar
from mlx_hyds.ops.runtime.linears import Layout

THREADS, PER_THREAD = 128, 32


class RoundRows(Kernel):
    """metal/round_rows.metal: rounds the inputs of a layer of this `layout`."""

    def __init__(self, layout: Layout, dtype: mx.Dtype) -> None:
        self.group, self.kept = layout.int8_group, 1 + ("biases" in layout.format.ARRAYS)
        constants: dict = {"T": dtype, "GROUP": self.group, "Reader": layout.format.reader_type}
        super().__init__("round_rows", ["x", "count"], ["codes", "scales"], **constants)

    def round(self, x: mx.array) -> list[mx.array]:
        """The codes of x, and for each group its scale and, if the layer has biases, its sum."""
        count, shapes = x.size // PER_THREAD, [x.shape, (x.size // self.group, self.kept)]
        groups = ceil_div(count, THREADS), 1, 1
        return self([x, scalar(count)], shapes, [mx.int8, mx.float32], groups, THREADS)
