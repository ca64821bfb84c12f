"""The choice of keys that both models' indexers end in."""

import mlx.core as mx

from mlx_hyds.ops.attend import Entries
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.norm_rope import norm_rope
from mlx_hyds.ops.tiles import in_tiles
from mlx_hyds.ops.top_k import top_k


def choose_keys(
    q: mx.array, weights: mx.array, rotation: mx.array, keys: Entries, k: int
) -> mx.array | None:
    """Each query's k best keys [B, L, k], or None while there are no more than k to choose from.

    q is [B, L, H x D], not yet rotated, and `weights` is [B, L, H].
    """
    if keys.length <= k:
        return None

    def choose(q: mx.array, span: slice) -> mx.array:
        visible = keys.visible[:, span]
        return top_k(index_scores(q, weights[:, span], keys.buffer.data, visible, keys.length), k)

    return in_tiles(choose, norm_rope(q.reshape(*weights.shape, -1), rotation), keys.length)
