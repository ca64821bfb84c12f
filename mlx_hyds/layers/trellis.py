"""A stack of linear layers in the trellis format."""

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.checkpoint import trellis
from mlx_hyds.checkpoint.formats import Packed
from mlx_hyds.errors import InputError


class TrellisLinear(nn.Module):
    """Takes the place of an `ExpertLinear`. Gradients pass through it, but it cannot be trained.

    It is no `SwitchLinear`, so mlx-lm neither quantizes it again nor wraps it in an adapter.
    """

    ARRAYS = "weight", "scales", "channel_scales"
    is_product = True

    def __init__(self, weight: mx.array, scales: mx.array, channel_scales: mx.array) -> None:
        super().__init__()
        self.weight, self.scales, self.channel_scales = weight, scales, channel_scales
        width = channel_scales.shape[-1]
        self.mode, self.bits = "trellis", 32 * weight.shape[-1] // width
        self.group_size = width // scales.shape[-1]
        self.freeze()

    @classmethod
    def of(cls, experts: Packed) -> "TrellisLinear":
        """From the rows of whole matrices."""
        count = len(experts.arrays[-1])
        return cls(*(array.reshape(count, -1, array.shape[-1]) for array in experts.arrays))

    def rotates_like(self, other: "TrellisLinear") -> bool:
        """Whether one rotation of the input serves both. This reads the channel scales."""
        same = mx.array_equal(self.channel_scales, other.channel_scales, stream=mx.cpu)
        return self.group_size == other.group_size and bool(same)

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        def product(x: mx.array, *arrays: mx.array) -> mx.array:
            weight, scales, channel_scales = map(mx.stop_gradient, arrays)
            return trellis.multiply(x, indices, weight, scales, channel_scales, sorted_indices)

        if self.training and self.trainable_parameters():
            raise InputError("trellis experts cannot be trained: use LoRA on the other layers")
        # Decoding again for the gradient spares keeping every layer's decoded experts.
        run = mx.checkpoint(product) if self.training else product
        return run(x, self.weight, self.scales, self.channel_scales)
