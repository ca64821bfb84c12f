"""What the matvec kernels need to know about a linear layer, and how they divide the work."""

import math
from functools import cache
from operator import itemgetter
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.runtime.kernel import LANES, MIN_ON_DEVICE, TYPE_NAMES, Shape
from mlx_hyds.ops.runtime.matrix import Format
from mlx_hyds.ops.runtime.samples import Draw

MAX_ROWS = 8
SIMDGROUPS = 2  # per threadgroup, as in MLX's qmv_fast
THREADS = SIMDGROUPS * LANES

# Layers that are nothing but a product with their weights. Adapters and sharded layers also hold
# weights, and subclasses may do anything, so a class of ours opts in with `is_product = True`.
_PRODUCTS = {
    prefix + name
    for prefix in ("", "Quantized")
    for name in ("Linear", "MultiLinear", "SwitchLinear")
}


class Layout:
    """A linear layer's format and shape. Equal ones are one object, which is quick to look up."""

    def __init__(self, form: Format, shape: Shape) -> None:
        self.format, self.shape = form, shape
        self.outputs, self.width = shape[-2:]
        names = ("weight", "scales", "biases")[: len(form.inputs(""))]
        self.arrays: Any = itemgetter(*names) if len(names) > 1 else lambda of: (of["weight"],)

    def sample(self, draw: Draw, *shape: int) -> "SampleLinear":
        """A random layer of this format and width. `shape` replaces the other axes."""
        return SampleLinear(draw, (*(shape or self.shape[:-1]), self.width), self.format)


def layout_of(linear: nn.Module) -> Layout | None:
    """None if kernels must leave this layer to MLX."""
    if "bias" in linear or (weight := linear.get("weight")) is None:
        return None
    kind: type = type(linear)
    if "scales" not in linear:
        return _layout(kind, weight.shape, "dense", weight.dtype, 0, 0)
    dtype = linear["scales"].dtype if "biases" in linear else None
    return _layout(kind, weight.shape, linear.mode, dtype, linear.bits, linear.group_size)


@cache
def _layout(
    kind: type, stored: Shape, mode: str, dtype: mx.Dtype | None, bits: int, group_size: int
) -> Layout | None:
    if kind.__name__ not in _PRODUCTS and not vars(kind).get("is_product"):
        return None
    form = Format(mode, dtype, bits, group_size)
    width = stored[-1] * 32 // bits if bits else stored[-1]
    few_scales = bits and math.prod(stored[:-1]) * width < MIN_ON_DEVICE * group_size
    if not form.readable or (dtype and dtype not in TYPE_NAMES) or width % 32 or few_scales:
        return None
    return Layout(form, (*stored[:-1], width))


def tiling(rows: int) -> tuple[int, int]:
    """How many input rows and how many outputs a simdgroup sums at once.

    Three sizes keep the instances few. Several rows take the registers of half the outputs.
    """
    tile = 1 if rows == 1 else 4 if rows <= 4 else MAX_ROWS
    return tile, 4 if tile == 1 else 2


def sample_rows(tile: int) -> list[int]:
    """A full tile and a ragged one."""
    return sorted({tile, tile // 2 + 1})


class SampleLinear(nn.Module):
    """Stands in for a linear layer of any kind in the self-check, on MLX's own matmuls."""

    is_product = True

    def __init__(self, draw: Draw, shape: Shape, form: Format) -> None:
        super().__init__()
        matrix = draw.matrix(shape, form, shape[-1] ** -0.5)
        for name, array in zip(("weight", "scales", "biases"), matrix.arrays, strict=False):
            self[name] = array
        self.mode, self.bits, self.group_size = form.mode, form.bits, form.group_size

    def __call__(self, x: mx.array, experts: mx.array | None = None, **options: bool) -> mx.array:
        wide = x.astype(mx.float32)  # on the CPU, MLX would sum in the narrow type
        if "scales" not in self:
            weight = self.weight.astype(mx.float32).swapaxes(-1, -2)
            y = wide @ weight if experts is None else mx.gather_mm(wide, weight, None, experts)
            return y.astype(x.dtype)
        packed = wide, self.weight, self.scales, self.get("biases")
        form: Any = {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}
        if experts is None:
            return mx.quantized_matmul(*packed, **form).astype(x.dtype)
        return mx.gather_qmm(*packed, rhs_indices=experts, **form).astype(x.dtype)
