"""The lightning indexer's choice of keys, which the models share."""

import mlx.core as mx

from mlx_hyds.cache.buffers import capacity_for
from mlx_hyds.ops.attend_keys import Entries
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.runtime.slices import in_slices, slice_seq
from mlx_hyds.ops.top_k import top_k


def choose_keys(
    q: mx.array, weights: mx.array, rotation: mx.array, keys: Entries, k: int, int8: bool
) -> mx.array | None:
    """Each query's k best keys [B, L, k], or None while there are no more than k to choose from.

    q is [B, L, H x D], not yet rotated, and `weights` is [B, L, H]. `int8` allows rounding.
    """
    if keys.length <= k:
        return None
    buffer = keys.buffer.data
    # Rounded up, because MLX's pool would keep a buffer of scores for every size it has seen.
    length = min(capacity_for(keys.length - 1), buffer.shape[1])

    def choose(q: mx.array, queries: slice) -> mx.array:
        angles, gains, visible = (slice_seq(queries, x) for x in (rotation, weights, keys.visible))
        return top_k(index_scores(q, angles, gains, buffer, visible, length, int8), k)

    flops = 2 * q.shape[2] * length
    return in_slices(choose, q.reshape(*weights.shape, -1), scratch=length, flops=flops)
