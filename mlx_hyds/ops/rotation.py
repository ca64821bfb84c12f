"""The launch that rotates the inputs of trellis experts, for the decode and the prefill kernels."""

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.runtime.kernel import LANES, Kernel
from mlx_hyds.ops.runtime.linears import Layout


class RotateChoices(Kernel):
    """metal/rotate_choices.metal, before the layer of this `layout`, for tiles of `tile` rows.

    Its input has a row for each token if `by_token`, and otherwise one for each choice.
    """

    def __init__(self, layout: Layout, dtype: mx.Dtype, tile: int, by_token: bool) -> None:
        self.width, self.group, self.tile = layout.width, layout.format.group_size, tile
        super().__init__(
            "rotate_choices",
            ["x", "channel_scales", "tiles", "sources"],
            ["rotated"],
            T=dtype,
            WIDTH=self.width,
            GROUP=self.group,
            NORM=self.group**-0.5,
            SORTED=tile > 1,
            BY_TOKEN=by_token,
        )

    def rotate(
        self, x: mx.array, linear: nn.Module, tiles: mx.array, sources: mx.array
    ) -> mx.array:
        """[choices, width], given what `SortChoices` gave, or twice a lone token's experts."""
        inputs = [x, linear["channel_scales"], tiles, sources]
        groups = self.width // self.group, self.tile, len(tiles) if self.tile > 1 else tiles.size
        return self(inputs, [(sources.size, self.width)], [x.dtype], groups, LANES)[0]
