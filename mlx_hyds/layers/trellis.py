"""A stack of linear layers in the trellis format."""

from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from mlx_hyds.checkpoint.formats import Packed, Trellis
from mlx_hyds.errors import InputError
from mlx_hyds.ops.runtime.dispatch import lazily_plain
from mlx_hyds.ops.runtime.products import multiply_trellis


class TrellisLinear(nn.Module):
    """Takes the place of an `ExpertLinear`. Gradients pass through it, but it cannot be trained.

    It is no `SwitchLinear`, so mlx-lm neither quantizes it again nor wraps it in an adapter.
    """

    is_product = True

    def __init__(self, weight: mx.array, scales: mx.array, channel_scales: mx.array) -> None:
        super().__init__()
        self.weight, self.scales, self.channel_scales = weight, scales, channel_scales
        width = channel_scales.shape[-1]
        self.mode, self.bits = Trellis.mode, 32 * weight.shape[-1] // width
        self.group_size = width // scales.shape[-1]
        self.freeze()

    @classmethod
    def of(cls, experts: Packed) -> "TrellisLinear":
        """From the rows of whole matrices."""
        count = len(experts.arrays[-1])
        return cls(*(array.reshape(count, -1, array.shape[-1]) for array in experts.arrays))

    def transforms_like(self, other: "TrellisLinear") -> bool:
        """Whether one transform of the input serves both. This reads the channel scales."""
        same = mx.array_equal(self.channel_scales, other.channel_scales, stream=mx.cpu)
        return self.group_size == other.group_size and bool(same)

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        if lazily_plain():  # a gradient that is meant for the scales must reach the refusal
            guarded: Any = _untrainable(self.scales)
            (x,) = mx.depends([x], [guarded])
        arrays = self.weight, self.scales, self.channel_scales
        return multiply_trellis(x, indices, *arrays, sorted_indices)


def install_trellis_layers(model: nn.Module, parameters: dict[str, mx.array]) -> None:
    """Replace the modules whose weights are trellis-coded, which mlx-lm would take for affine."""
    paths = [name.rpartition(".")[0] for name in parameters if name.endswith(".channel_scales")]
    layers = {
        path: TrellisLinear(*(parameters[f"{path}.{name}"] for name in Trellis.ARRAYS))
        for path in paths
    }
    for path, up in layers.items():
        gate = layers.get(path.replace(".up_proj", ".gate_proj"), up)
        if gate is not up and not gate.transforms_like(up):
            raise InputError(f"{path} must have the channel scales and the groups of its gate_proj")
    if layers:
        model.update_modules(tree_unflatten(layers))


@mx.custom_function
def _untrainable(scales: mx.array) -> mx.array:
    return scales


@_untrainable.vjp
def _refuse(*_: mx.array) -> NoReturn:
    raise InputError("trellis experts cannot be trained: use LoRA on the other layers")
