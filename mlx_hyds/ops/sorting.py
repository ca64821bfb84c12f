"""The launch that groups a step's rows by expert, for prefill and for trellis experts."""

import mlx.core as mx

from mlx_hyds.ops.runtime.kernel import LANES, Kernel, scalar

THREADS = 9 * LANES  # one pass sorts 256 experts and the skipped choices


class SortChoices(Kernel):
    """metal/sort_choices.metal, for tiles of up to `tile` rows."""

    def __init__(self, top_k: int, tile: int) -> None:
        inputs, outputs = (
            ["experts", "choices", "count", "tile_count"],
            ["tiles", "sources", "places"],
        )
        super().__init__("sort_choices", inputs, outputs, TOP_K=top_k, TILE=tile, THREADS=THREADS)
        self.tile = tile

    def max_tiles(self, choices: int, count: int) -> int:
        """Each of `count` experts, and -1, may end in a tile that is not full."""
        return min(choices, choices // self.tile + count + 1)

    def sort(self, experts: mx.array, count: int) -> list[mx.array]:
        """`tiles` [max_tiles, 3], `sources` [T x k] and `places` [T, k], for `experts` [..., k]."""
        choices, top_k = experts.size, experts.shape[-1]
        tiles = self.max_tiles(choices, count)
        inputs = [experts, scalar(choices), scalar(count), scalar(tiles)]
        shapes = [(tiles, 3), (choices,), (choices // top_k, top_k)]
        return self(inputs, shapes, [mx.int32] * 3, (1, 1, 1), THREADS)
