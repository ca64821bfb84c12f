"""The parameters of a hyper-connection."""

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.hyper_connection import Mixing, Streams, hyper_connect


class HyperConnection(nn.Module):
    """Reads one input from the residual streams and, unless it is the head, writes one back."""

    def __init__(
        self, streams: int, dims: int, rule: Mixing, *, head: bool = False, prefix: str = ""
    ) -> None:
        super().__init__()
        parts = [streams] if head else [streams, streams]
        if rule.sinkhorn_rounds and not head:
            parts.append(streams * streams)
        self.rule = rule
        self.prefix = prefix  # the two checkpoints name the same three tensors differently
        self[f"{prefix}fn"] = mx.zeros((sum(parts), streams * dims))
        self[f"{prefix}base"] = mx.zeros(sum(parts))
        self[f"{prefix}scale"] = mx.ones(len(parts))

    def __call__(self, streams: Streams, norm: nn.RMSNorm | None) -> tuple[mx.array, Streams]:
        fn, base, scale = (self[self.prefix + name] for name in ("fn", "base", "scale"))
        return hyper_connect(streams, fn, base, scale, self.rule, norm)
