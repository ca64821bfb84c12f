"""From router logits to each token's experts and their weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import LANES, Kernel
from mlx_hyds.ops.runtime.launcher import Launcher

# In the order of metal/route.metal's constants.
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
    logits: mx.array,
    rule: Routing,
    *,
    bias: mx.array | None = None,
    fixed: mx.array | None = None,
    live: mx.array | None = None,
) -> tuple[mx.array, mx.array]:
    """Experts (int32) and weights (float32), both [B, L, k], from float32 logits [B, L, E].

    Hash layers give the experts as `fixed`. Otherwise they are the best by score + `bias`, best
    first, with ties to the lowest. The bias only chooses: weights come from the scores alone.
    Rows that are not `live` (bool [B, L]) get experts of -1, which cost nothing.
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
    if live is not None:
        experts = mx.where(live[..., None], experts, -1)
    return experts, weights * rule.scale


@route.launcher
class Route(Launcher):
    @staticmethod
    def key(
        logits: mx.array,
        rule: Routing,
        *,
        bias: mx.array | None = None,
        fixed: mx.array | None = None,
        live: mx.array | None = None,
    ) -> tuple | None:
        if rule.top_k > LANES:
            return None
        return logits.shape[2], rule, fixed is not None, live is not None

    def __init__(self, count: int, rule: Routing, hashed: bool, masked: bool = False) -> None:
        self.count, self.rule, self.hashed, self.masked = count, rule, hashed, masked
        self.kernel = Kernel(
            "route",
            ["logits", "choice", *(["live"] if masked else [])],
            ["experts", "weights"],
            {"MASKED": int(masked)},
            EXPERTS=count,
            TOP_K=rule.top_k,
            SCORING=list(SCORES).index(rule.scoring),
            NORMALIZE=rule.normalize,
            SCALE=float(rule.scale),
            HASHED=hashed,
        )

    def __call__(
        self,
        logits: mx.array,
        rule: Routing,
        *,
        bias: mx.array | None = None,
        fixed: mx.array | None = None,
        live: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        batch, length, _ = logits.shape
        choice: Any = bias if fixed is None else fixed
        shapes = [(batch, length, rule.top_k)] * 2
        inputs = [logits, choice] if live is None else [logits, choice, live]
        experts, weights = self.kernel(
            inputs, shapes, [mx.int32, mx.float32], (batch * length, 1, 1), LANES
        )
        return experts, weights

    def examples(self, draw: Draw) -> Iterator[Example]:
        # Near -12 a softplus is the log of almost 1, which only the precise log gets right.
        for rows, centre in ((1, 0), (4, 0), (37, 0), (37, -12)):
            # Few distinct values, so that ranks either tie or differ by more than any rounding.
            logits = centre + draw.integers([1, rows, self.count], -4, 5) * 0.7
            live = draw.integers([1, rows], 0, 3) > 0 if self.masked else None
            if self.hashed:
                fixed = draw.integers([1, rows, self.rule.top_k], 0, self.count)
                fixed[0, 0, 0] = self.count - 1
                yield Example(logits, self.rule, fixed=fixed, live=live)
            else:
                bias = draw.integers([self.count], 0, 3) * 0.31
                bias[-1] = 4.0
                yield Example(logits, self.rule, bias=bias, live=live)
