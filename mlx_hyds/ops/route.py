"""From router logits to each token's experts and their weights."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlx_hyds.ops.dispatch import Op

SCORES: dict[str, Callable[[mx.array], mx.array]] = {
    "sqrtsoftplus": lambda logits: mx.sqrt(mx.logaddexp(logits, 0)),
    "softmax": lambda logits: mx.softmax(logits, axis=-1),
    "sigmoid": mx.sigmoid,
}


@dataclass(frozen=True)
class Routing:
    top_k: int
    scoring: str
    normalize: bool
    scale: float


@Op
def route(
    logits: mx.array, rule: Routing, *, bias: mx.array | None = None, fixed: mx.array | None = None
) -> tuple[mx.array, mx.array]:
    """Experts (int32) and weights (float32), both [B, L, k], from float32 logits [B, L, E].

    Hash layers give the experts as `fixed`. Otherwise they are the best by score + `bias`, best
    first, with ties to the lowest. The bias only chooses: weights come from the scores alone.
    """
    scores = SCORES[rule.scoring](logits)
    experts = fixed
    if experts is None:
        assert bias is not None
        ranking = mx.argsort(-mx.stop_gradient(scores + bias), axis=-1)
        experts = ranking[..., : rule.top_k].astype(mx.int32)
    weights = mx.take_along_axis(scores, mx.stop_gradient(experts), axis=-1)
    if rule.normalize:
        weights = weights / (weights.sum(axis=-1, keepdims=True) + 1e-20)
    return experts, weights * rule.scale
