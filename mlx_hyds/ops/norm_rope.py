"""A norm and then rotary position embedding, rounded once at the end."""

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.dispatch import Op


def rotate(x: mx.array, rotation: mx.array, *, inverse: bool = False) -> mx.array:
    """Turns adjacent pairs among the last channels of x, which is [B, L, D] or [B, L, H, D].

    `rotation` is float32 [B, L, pairs, 2]: each pair's cosine and sine.
    """
    if x.ndim == 4:
        rotation = rotation[:, :, None]
    cos, sin = rotation[..., 0], -rotation[..., 1] if inverse else rotation[..., 1]
    kept = x.shape[-1] - 2 * cos.shape[-1]
    even, odd = x[..., kept::2], x[..., kept + 1 :: 2]
    turned = mx.stack([even * cos - odd * sin, odd * cos + even * sin], axis=-1)
    return mx.concatenate([x[..., :kept], turned.flatten(-2)], axis=-1)


@Op
def norm_rope(
    x: mx.array, rotation: mx.array, norm: nn.RMSNorm | nn.LayerNorm | None = None
) -> mx.array:
    """Normalises as many leading channels as `norm` has weights, then rotates the last ones."""
    y = x.astype(mx.float32)
    if norm is not None:
        width = norm.weight.size
        y = mx.concatenate([norm(y[..., :width]), y[..., width:]], axis=-1)
    return rotate(y, rotation).astype(x.dtype)
