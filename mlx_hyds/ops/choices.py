"""The launches that prepare rows for the expert kernels. A choice is one expert of one token."""

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.runtime.kernel import LANES, Kernel, scalar
from mlx_hyds.ops.runtime.linears import Layout

THREADS = 9 * LANES  # one pass sorts 256 experts and the skipped choices


class SortChoices(Kernel):
    """metal/sort_choices.metal: groups the choices by expert, in tiles of up to `tile` rows."""

    def __init__(self, top_k: int, tile: int) -> None:
        inputs, outputs = (
            ["experts", "choices", "count", "tile_count"],
            ["tiles", "sources", "places"],
        )
        super().__init__("sort_choices", inputs, outputs, TOP_K=top_k, TILE=tile, THREADS=THREADS)
        self.tile = tile

    def max_tiles(self, choices: int, count: int) -> int:
        """The most tiles needed: each of `count` experts, and -1, may end in a partial one."""
        return min(choices, choices // self.tile + count + 1)

    def sort(self, experts: mx.array, count: int) -> list[mx.array]:
        """`tiles` [max_tiles, 3], `sources` [T x k] and `places` [T, k], for `experts` [..., k]."""
        choices, top_k = experts.size, experts.shape[-1]
        tiles = self.max_tiles(choices, count)
        inputs = [experts, scalar(choices), scalar(count), scalar(tiles)]
        shapes = [(tiles, 3), (choices,), (choices // top_k, top_k)]
        return self(inputs, shapes, [mx.int32] * 3, (1, 1, 1), THREADS)


class HadamardChoices(Kernel):
    """metal/hadamard_choices.metal: scales and transforms the inputs of a layer of this `layout`.

    Its input has a row for each token if `by_token`, and otherwise one for each choice.
    """

    def __init__(
        self, layout: Layout, dtype: mx.Dtype, tile: int, by_token: bool, int8: bool = False
    ) -> None:
        self.width, self.group, self.tile = layout.width, layout.format.group_size, tile
        self.dtypes = [mx.int8, mx.float32] if int8 else [dtype]
        super().__init__(
            "hadamard_choices",
            ["x", "channel_scales", "tiles", "sources"],
            ["transformed", "transformed_scales"][: 1 + int8],
            {"INT8": int(int8)},
            ["weights.h", "int8.h"] if int8 else [],
            T=dtype,
            Reader=layout.format.reader_type if int8 else "void",
            WIDTH=self.width,
            GROUP=self.group,
            NORM=self.group**-0.5,
            SORTED=tile > 1,
            BY_TOKEN=by_token,
        )

    def transform(
        self, x: mx.array, linear: nn.Module, tiles: mx.array, sources: mx.array
    ) -> list[mx.array]:
        """[choices, width], and if that is int8 its scales [choices, groups].

        `tiles` and `sources` are a sort's, or both a lone token's experts.
        """
        inputs = [x, linear["channel_scales"], tiles, sources]
        groups = self.width // self.group, self.tile, len(tiles) if self.tile > 1 else tiles.size
        shapes = [(sources.size, self.width), (sources.size, groups[0])]
        return self(inputs, shapes[: len(self.dtypes)], self.dtypes, groups, LANES)
