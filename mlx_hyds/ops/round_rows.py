"""The launch that rounds a matrix's inputs for int8 products."""

import math
from typing import Any

import mlx.core as mx

from mlx_hyds.ops.runtime.kernel import Kernel, Shape, ceil_div, scalar
from mlx_hyds.ops.runtime.linears import Layout

THREADS, PER_THREAD = 128, 32


def rounded_outputs(layout: Layout, shape: Shape) -> tuple[list[Shape], list[mx.Dtype]]:
    """What inputs of this `shape` become for a layer of this `layout`.

    First their codes, and then each group's scale and, if the layer has biases, its sum.
    """
    kept = 1 + ("biases" in layout.format.ARRAYS)
    return [shape, (math.prod(shape) // layout.int8_group, kept)], [mx.int8, mx.float32]


def rounding_constants(layout: Layout) -> dict[str, Any]:
    """Those of a kernel that calls `store_int8` for a layer of this `layout`."""
    return {"GROUP": layout.int8_group, "Reader": layout.format.reader_type}


class RoundRows(Kernel):
    """metal/round_rows.metal: rounds the inputs of a layer of this `layout`."""

    def __init__(self, layout: Layout, dtype: mx.Dtype) -> None:
        self.layout = layout
        names = ["x", "count"], ["codes", "scales"]
        super().__init__("round_rows", *names, T=dtype, **rounding_constants(layout))

    def round(self, x: mx.array) -> list[mx.array]:
        """The `rounded_outputs` of x."""
        count = x.size // PER_THREAD
        groups = ceil_div(count, THREADS), 1, 1
        return self([x, scalar(count)], *rounded_outputs(self.layout, x.shape), groups, THREADS)
