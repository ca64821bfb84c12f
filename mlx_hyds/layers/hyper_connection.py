"""The hyper-connection, which takes the place of a residual connection."""

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.hyper_connection import Mixing, Streams, hyper_connect


class HyperConnection(nn.Module):
    """Joins a branch F, such as attention, to a token's M residual streams X_1 to X_M.

        a, b, c = scale * (fn rms_norm([X_1, ..., X_M])) + base     M, M and M x M logits
        pre     = sigmoid(a) + eps
        post    = post_gain * sigmoid(b) + post_eps
        comb    = sinkhorn(c)                   the identity if `rule` has no Sinkhorn rounds

        x    = norm(sum_j pre_j X_j)
        X'_k = sum_j comb_jk X_j + post_k F(x)

    The `head`, after the last block, only makes x.
    """

    def __init__(
        self, streams: int, dims: int, rule: Mixing, *, head: bool = False, prefix: str = ""
    ) -> None:
        super().__init__()
        parts = [streams] if head else [streams, streams]
        if rule.sinkhorn_rounds and not head:
            parts.append(streams * streams)
        self.rule = rule
        self.prefix = prefix  # of the three parameters' names, which differ between models
        self[f"{prefix}fn"] = mx.zeros((sum(parts), streams * dims))
        self[f"{prefix}base"] = mx.zeros(sum(parts))
        self[f"{prefix}scale"] = mx.ones(len(parts))

    def __call__(self, streams: Streams, norm: nn.RMSNorm | None) -> tuple[mx.array, Streams]:
        """x [B, L, D], and the streams, whose `add` takes F(x)."""
        fn, base, scale = (self[self.prefix + name] for name in ("fn", "base", "scale"))
        return hyper_connect(streams, fn, base, scale, self.rule, norm)
