"""The indexer's score of every key for every query."""

import mlx.core as mx

from mlx_hyds.ops.dispatch import Op
from mlx_hyds.ops.tiles import in_tiles


@Op
def index_scores(
    q: mx.array, weights: mx.array, keys: mx.array, visible: mx.array, length: int
) -> mx.array:
    """Float32 [B, L, length]: the sum over heads of weight x relu(q . key).

    q is [B, L, H, D], `weights` float32 [B, L, H], and `keys` the whole buffer [B, N, D]. Keys
    from `visible` [B, L] on score -inf. The models' constant positive scale changes no ranking,
    so it is left out.
    """
    keys = keys[:, :length].astype(mx.float32).swapaxes(1, 2)

    def score(q: mx.array, span: slice) -> mx.array:
        per_head = (q.astype(mx.float32).flatten(1, 2) @ keys).reshape(*q.shape[:3], length)
        scores = (weights[:, span, None] @ mx.maximum(per_head, 0)).squeeze(2)
        return mx.where(mx.arange(length) < visible[:, span, None], scores, -mx.inf)

    return in_tiles(score, q, q.shape[2] * length)
