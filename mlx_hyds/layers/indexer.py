"""The choice of keys that both models' indexers end in."""

import mlx.core as mx

from mlx_hyds.cache.buffers import capacity_for
from mlx_hyds.ops.attend import Entries
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.runtime.tiles import in_tiles, slice_seq
from mlx_hyds.ops.top_k import top_k


def choose_keys(
    q: mx.array, weights: mx.array, rotation: mx.array, keys: Entries, k: int
) -> mx.array | None:
    """Each query's k best keys [B, L, k], or None while there are no more than k to choose from.

    q is [B, L, H x D], not yet rotated, and `weights` is [B, L, H].
    """
    if keys.length <= k:
        return None
    buffer = keys.buffer.data
    # Scores of a new size at every token would each be parked in MLX's pool.
    length = min(capacity_for(keys.length - 1), buffer.shape[1])

    def choose(q: mx.array, span: slice) -> mx.array:
        turns, gains, visible = (slice_seq(span, x) for x in (rotation, weights, keys.visible))
        return top_k(index_scores(q, turns, gains, buffer, visible, length), k)

    return in_tiles(choose, q.reshape(*weights.shape, -1), length)
