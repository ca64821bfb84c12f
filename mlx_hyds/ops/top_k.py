"""Exact top-k."""

import mlx.core as mx

from mlx_hyds.ops.dispatch import Op


@Op
def top_k(scores: mx.array, k: int) -> mx.array:
    """Int32 [B, L, k]: the indices of the k highest of float32 `scores` [B, L, N], N >= k.

    Ties go to the lowest index. Indices come in rising order, so that attention sums in an order
    that does not depend on how they were found. A score of -inf is never chosen: -1 fills the end.
    """
    scores = mx.stop_gradient(scores)
    count = scores.shape[-1]
    best = mx.argsort(-scores, axis=-1)[..., :k].astype(mx.int32)  # MLX's sort is stable
    best = mx.where(mx.take_along_axis(scores, best, axis=-1) > -mx.inf, best, count)
    best = mx.sort(best, axis=-1)
    return mx.where(best < count, best, -1)
