"""Exact top-k."""

import math
from collections.abc import Iterator

import mlx.core as mx

from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import Kernel
from mlx_hyds.ops.runtime.launcher import Launcher
from mlx_hyds.ops.runtime.slices import in_plain_slices

THREADS = 256
# One threadgroup gets through this many scores in about the time that a second launch would add.
MAX_WHOLE_ROW = 16384
# From this many rows on, a threadgroup for each keeps the GPU busy.
ENOUGH_ROWS = 32


@Op
def top_k(scores: mx.array, k: int) -> mx.array:
    """The int32 indices [B, L, k] of the k highest of float32 `scores` [B, L, N], N >= k.

    Ties go to the lowest index. Indices come in rising order, so that attention sums in an order
    that does not depend on how they were found. A score of -inf is never chosen: -1 fills the end.
    """
    count = scores.shape[-1]

    def choose(scores: mx.array, _: slice) -> mx.array:
        best = mx.argsort(-scores, axis=-1)[..., :k].astype(mx.int32)  # MLX's sort is stable
        best = mx.where(mx.take_along_axis(scores, best, axis=-1) > -mx.inf, best, count)
        best = mx.sort(best, axis=-1)
        return mx.where(best < count, best, -1)

    rows = mx.stop_gradient(scores).reshape(1, -1, count)
    # A sort keeps two copies each of the scores and of their places, besides its input and output.
    return in_plain_slices(choose, rows, scratch=6 * count).reshape(*scores.shape[:2], k)


def _segments(scores: mx.array, k: int) -> int:
    """The number of segments in a row: one, or so many that two launches share the work evenly."""
    batch, count, length = scores.shape
    if length <= MAX_WHOLE_ROW or batch * count >= ENOUGH_ROWS:
        return 1
    return math.isqrt(length // k)


@top_k.launcher
class TopK(Launcher):
    @staticmethod
    def key(scores: mx.array, k: int) -> tuple:
        return k, _segments(scores, k) > 1

    def __init__(self, k: int, segmented: bool) -> None:
        def kernel(labelled: bool) -> Kernel:
            names = ["scores", "labels"], ["indices", "best"]
            return Kernel("top_k", *names, K=k, THREADS=THREADS, LABELLED=labelled)

        self.k = k
        self.first = kernel(False)
        self.second = kernel(True) if segmented else None

    def __call__(self, scores: mx.array, k: int) -> mx.array:
        segments = 1 if self.second is None else _segments(scores, k)
        indices, best = self._select(self.first, scores, scores, segments)
        return indices if self.second is None else self._select(self.second, best, indices, 1)[0]

    def _select(
        self, kernel: Kernel, scores: mx.array, labels: mx.array, segments: int
    ) -> list[mx.array]:
        batch, count, _ = scores.shape
        shapes, groups = [(batch, count, segments * self.k)] * 2, (segments, batch * count, 1)
        return kernel([scores, labels], shapes, [mx.int32, mx.float32], groups, THREADS)

    def examples(self, draw: Draw) -> Iterator[Example]:
        k = self.k
        lengths = (k + 1, k + 4099) if self.second is None else (4 * k + MAX_WHOLE_ROW + 1,)
        for length in lengths:
            distinct = draw.normal([length])
            tied = draw.integers([length], -3, 2) * draw.integers([length], -1, 2).astype(
                mx.float32
            )
            too_few = mx.where(mx.arange(length) < k // 2, distinct, -mx.inf)
            yield Example(mx.stack([distinct, tied, -mx.abs(tied), too_few])[None], k)
