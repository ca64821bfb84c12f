"""A linear layer with a separate matrix for each head, or each group of heads."""

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.dispatch import Op


@Op
def project_groups(
    x: mx.array, linear: nn.Module, *, bypass: int = 0, gate: mx.array | None = None
) -> mx.array:
    """[B, L, G, in + bypass] to [B, L, G, out + bypass], by a `MultiLinear` of [G, out, in].

    The last `bypass` channels are carried over unchanged. The result is multiplied by
    `sigmoid(gate)`, which has its shape.
    """
    batch, length, groups, width = x.shape
    inputs = x[..., : width - bypass].reshape(batch * length, groups, -1).swapaxes(0, 1)
    y = linear(inputs).swapaxes(0, 1).reshape(batch, length, groups, -1).astype(x.dtype)
    if bypass:
        y = mx.concatenate([y, x[..., -bypass:]], axis=-1)
    if gate is not None:
        y = (y * mx.sigmoid(gate.astype(mx.float32))).astype(x.dtype)
    return y
