"""Several linear layers on one input."""

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.dispatch import Op


class Float32:
    """Linear layers whose outputs are joined end to end and never rounded below float32."""

    def __init__(self, *linears: nn.Module) -> None:
        self.linears = linears


@Op
def project(
    x: mx.array, *linears: nn.Module | Float32, norm: nn.RMSNorm | None = None
) -> list[mx.array]:
    """`linear(norm(x))` for each of `linears`. x is [B, L, D]."""
    if norm is not None:
        x = norm(x).astype(x.dtype)
    return [
        mx.concatenate([part(x.astype(mx.float32)) for part in linear.linears], axis=-1)
        if isinstance(linear, Float32)
        else linear(x).astype(x.dtype)
        for linear in linears
    ]
