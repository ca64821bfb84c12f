"""What the matvec kernels need to know about a linear layer, and how they divide the work."""

import math
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.checkpoint.formats import MODES, Format, format_of
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.kernel import MIN_ON_DEVICE, Shape
from mlx_hyds.ops.runtime.launcher import PLAIN, Variant
from mlx_hyds.ops.runtime.products import multiply_trellis

MAX_ROWS = 16  # of a decode step, a verify or a batch
SIMDGROUPS = 2  # in a threadgroup that shares no inputs, as in MLX's qmv_fast
MAX_OUTS = 4  # the outputs that a simdgroup sums at once
HALVED = ("outs", "rows")  # the sides of a tile: see `tiling`
# Ours all give the same bits.
MATVEC_VARIANTS = [
    Variant(outs=MAX_OUTS, staged=True),
    Variant(outs=MAX_OUTS, staged=False),
    Variant(outs=2, staged=False),
    *(Variant(outs=MAX_OUTS, staged=True, halved=side) for side in HALVED),
    Variant(outs=MAX_OUTS, staged=True, packed=False),
    PLAIN,
]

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
        self.int8_group = form.int8_group and math.gcd(form.int8_group, self.width)
        names = form.reader_arrays
        self.arrays: Any = itemgetter(*names) if len(names) > 1 else lambda of: (of["weight"],)

    def __str__(self) -> str:
        return f"{self.format} {self.outputs}x{self.width}"

    @property
    def int8_rows(self) -> str:
        """The Metal expression that wraps `x` and `x_scales`, once rounded for this layer."""
        return f"(Int8Rows<{self.format.reader_type}, {self.int8_group}>{{x, x_scales}})"

    def example(self, draw: Draw, *shape: int) -> "ExampleLinear":
        """A random layer of this format and width. `shape` replaces the other axes."""
        return ExampleLinear(draw, (*(shape or self.shape[:-1]), self.width), self.format)


def layout_of(linear: nn.Module) -> Layout | None:
    """The layout of a linear layer, or None if kernels must leave it to MLX."""
    if "bias" in linear or (weight := linear.get("weight")) is None:
        return None
    kind: type = type(linear)
    if "scales" not in linear:
        return _layout(kind, weight.shape, "dense", weight.dtype, 0, 0)
    dtype = linear["scales"].dtype
    return _layout(kind, weight.shape, linear.mode, dtype, linear.bits, linear.group_size)


@cache
def _layout(
    kind: type, stored: Shape, mode: str, dtype: mx.Dtype, bits: int, group_size: int
) -> Layout | None:
    if mode not in MODES or not (kind.__name__ in _PRODUCTS or vars(kind).get("is_product")):
        return None
    form = MODES[mode](dtype, bits, group_size)
    width = stored[-1] * 32 // bits if bits else stored[-1]
    few_scales = bits and math.prod(stored[:-1]) * width < MIN_ON_DEVICE * group_size
    if not form.readable or width % 32 or few_scales:
        return None
    return Layout(form, (*stored[:-1], width))


class MlpLayout(NamedTuple):
    """The layers of a feed-forward module, or of a stack of them, and its SwiGLU's limit."""

    gate: Layout
    up: Layout
    down: Layout
    limit: float

    def __str__(self) -> str:
        return f"{self.gate}, {self.up}, {self.down}"

    @property
    def hadamard(self) -> bool:
        """Whether their inputs need a launch of `HadamardChoices` first."""
        return self.gate.format.hadamard

    @property
    def int8(self) -> bool:
        """Whether all three can be read as int8, and gate and up in one order."""
        alike = self.hadamard or self.gate.format == self.up.format
        return alike and all(layout.int8_group for layout in self[:3])

    def up_inputs(self, prefix: str = "") -> list[str]:
        """Names for the kernel inputs that `up_arrays` fills."""
        return self.gate.format.inputs(f"{prefix}gate") + self.up.format.inputs(f"{prefix}up")

    def down_inputs(self, prefix: str = "") -> list[str]:
        return self.down.format.inputs(f"{prefix}down")

    def readers(self, prefix: str = "") -> dict[str, str]:
        """The macros GATE, UP and DOWN: the readers of `up_inputs` and `down_inputs`."""
        names = (prefix + name for name in self._fields[:3])
        return {
            n.upper(): layout.format.reader(n) for n, layout in zip(names, self[:3], strict=True)
        }

    def up_arrays(self, mlp: nn.Module) -> tuple[mx.array, ...]:
        return self.gate.arrays(mlp["gate_proj"]) + self.up.arrays(mlp["up_proj"])

    def down_arrays(self, mlp: nn.Module) -> tuple[mx.array, ...]:
        return self.down.arrays(mlp["down_proj"])

    def example(self, draw: Draw, *stack: int) -> nn.Module:
        """A random module of these formats and widths."""
        mlp = nn.Module()
        mlp.gate_proj, mlp.up_proj, mlp.down_proj = (
            layout.example(draw, *stack, layout.outputs) for layout in self[:3]
        )
        if self.hadamard:
            mlp.up_proj.channel_scales = mlp.gate_proj.channel_scales
        mlp.limit = self.limit
        return mlp


def mlp_layout_of(mlp: nn.Module) -> MlpLayout | None:
    """The layout of a feed-forward module, or None if kernels must leave it to MLX."""
    gate, up = layout_of(mlp["gate_proj"]), layout_of(mlp["up_proj"])
    down = layout_of(mlp["down_proj"])
    return MlpLayout(gate, up, down, mlp.limit) if gate and up and down else None


def tile_for(rows: int) -> int:
    """How many input rows a simdgroup multiplies at once. Three sizes keep the instances few."""
    return 1 if rows == 1 else 4 if rows <= 4 else 8


def tiling(rows: int, outs: int, halved: str) -> tuple[int, int]:
    """The input rows and the outputs that a simdgroup takes, with the `halved` side, if any.

    A verify's tile takes more registers than a lone row's, so fewer threads wait for memory at
    once. Half the outputs take the fewest, but load the inputs twice as often. Half the rows load
    the weights twice. A lone row's tile is never halved.
    """
    tile = tile_for(rows)
    if tile == 1 or not halved:
        return tile, outs
    return (tile // 2, outs) if halved == "rows" else (tile, max(outs // 2, 1))


def sharers_for(rows: int, normed: bool = False) -> int:
    """How many simdgroups prepare each input once between them, through threadgroup memory.

    A lone row without a norm needs too little preparing to be worth the barriers.
    """
    return 8 if normed else 4 if rows > 1 else 0


def example_rows(tile: int) -> list[int]:
    """Numbers of rows that take this tile: a full one, a ragged one, and two of the largest."""
    return {1: [1], 4: [3, 4], 8: [5, 8, 11]}[tile]


class ExampleLinear(nn.Module):
    """Stands in for a linear layer of any kind in the self-check, on MLX's own matmuls."""

    is_product = True

    def __init__(self, draw: Draw, shape: Shape, form: Format) -> None:
        super().__init__()
        arrays = draw.matrix(shape, form, shape[-1] ** -0.5).arrays
        for name, array in zip(form.ARRAYS, arrays, strict=True):
            self[name] = array
        self.mode, self.bits, self.group_size = form.mode, form.bits, form.group_size

    def __call__(self, x: mx.array, experts: mx.array | None = None, **options: bool) -> mx.array:
        if "channel_scales" in self and experts is not None:
            return multiply_trellis(x, experts, self.weight, self.scales, self.channel_scales)
        wide = x.astype(mx.float32)  # on the CPU, MLX would sum in the narrow type
        if "scales" not in self:
            weight = self.weight.astype(mx.float32).swapaxes(-1, -2)
            y = wide @ weight if experts is None else mx.gather_mm(wide, weight, None, experts)
            return y.astype(x.dtype)
        packed = wide, self.weight, self.scales, self.get("biases")
        form = format_of(self).options
        if experts is None:
            return mx.quantized_matmul(*packed, **form).astype(x.dtype)
        return mx.gather_qmm(*packed, rhs_indices=experts, **form).astype(x.dtype)
