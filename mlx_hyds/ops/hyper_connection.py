"""Hyper-connections: several residual streams, read and written with learned weights."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.dispatch import Op


class Streams(NamedTuple):
    """The residual streams, and the last branch's output if it is still to be added to them.

    Adding it is left to the next hyper-connection, which reads the streams anyway.
    """

    values: mx.array  # [B, L, M, D]
    post: mx.array | None = None  # float32 [B, L, M]: how much of the branch each stream takes
    comb: mx.array | None = None  # float32 [B, L, M, M]: from old stream j to new stream k
    branch: mx.array | None = None  # [B, L, D]

    def add(self, branch: mx.array) -> "Streams":
        return Streams(self.values, self.post, self.comb, branch)

    def settled(self) -> mx.array:
        """[B, L, M, D], with the branch added."""
        if self.branch is None:
            return self.values
        assert self.post is not None
        old = self.values.astype(mx.float32)
        if self.comb is not None:
            old = self.comb.swapaxes(-1, -2) @ old
        return (self.post[..., None] * self.branch[:, :, None] + old).astype(self.values.dtype)


@dataclass(frozen=True)
class Mixing:
    norm_eps: float
    eps: float
    post_gain: float = 2.0
    post_eps: float = 0.0
    sinkhorn_rounds: int = 0  # none: the streams do not mix


def sinkhorn(logits: mx.array, rounds: int, eps: float) -> mx.array:
    """Trained weights have not converged after the last round, so count and order matter."""
    comb = mx.softmax(logits, axis=-1) + eps
    comb = comb / (comb.sum(axis=-2, keepdims=True) + eps)
    for _ in range(rounds - 1):
        comb = comb / (comb.sum(axis=-1, keepdims=True) + eps)
        comb = comb / (comb.sum(axis=-2, keepdims=True) + eps)
    return comb


@Op
def hyper_connect(
    streams: Streams,
    fn: mx.array,
    base: mx.array,
    scale: mx.array,
    rule: Mixing,
    norm: nn.RMSNorm | None,
) -> tuple[mx.array, Streams]:
    """The next branch's normed input [B, L, D], and the streams that wait for its output.

    The rows of `fn` and `base` are M for reading (pre), then M for writing (post), then M x M for
    mixing (comb), with one `scale` for each part present. The head has only the first.
    """
    values = streams.settled()
    count = values.shape[2]
    wide = values.astype(mx.float32)
    mixes = mx.fast.rms_norm(wide.flatten(2), None, rule.norm_eps) @ fn.T

    def logits(part: int, size: int) -> mx.array:
        rows = slice(part * count, part * count + size)
        return mixes[..., rows] * scale[part] + base[rows]

    pre = mx.sigmoid(logits(0, count)) + rule.eps
    post = comb = None
    if scale.size > 1:
        post = rule.post_gain * mx.sigmoid(logits(1, count)) + rule.post_eps
    if scale.size > 2:
        square = mx.unflatten(logits(2, count * count), -1, (count, count))
        comb = sinkhorn(square, rule.sinkhorn_rounds, rule.eps)
    x = (pre[..., None] * wide).sum(axis=2)
    return (x if norm is None else norm(x)).astype(values.dtype), Streams(values, post, comb)
