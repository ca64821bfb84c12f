"""Expert dispatch: gate, up and clamp; then down, weight and sum."""

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.dispatch import Op

# MLX shares an expert's weights between rows only if the rows are sorted, which pays from here.
SORTED_FROM_ROWS = 64
# Past this, MLX's sorted affine matmul has returned garbage on M5 (ml-explore/mlx#3856).
MOST_SORTED_ROWS = 32768


def swiglu(gate: mx.array, up: mx.array, limit: float) -> mx.array:
    """The gate is clamped from above only. A limit of infinity is no clamp."""
    clamped = mx.minimum(gate.astype(mx.float32), limit)
    product = clamped * mx.sigmoid(clamped) * mx.clip(up.astype(mx.float32), -limit, limit)
    return product.astype(gate.dtype)


def _feed_forward(mlp: nn.Module, x: mx.array, *experts: mx.array, **options: bool) -> mx.array:
    gate, up = mlp.gate_proj(x, *experts, **options), mlp.up_proj(x, *experts, **options)
    return mlp.down_proj(swiglu(gate, up, mlp.limit), *experts, **options)


def _routed(mlp: nn.Module, x: mx.array, experts: mx.array) -> mx.array:
    """[T, k, D] for tokens [T, D] and their experts [T, k]."""
    if experts.size < SORTED_FROM_ROWS:
        return _feed_forward(mlp, x[:, None, None], experts).squeeze(-2)
    order = mx.argsort(experts.flatten())
    rows = x[order // experts.shape[1], None]
    outputs = _feed_forward(mlp, rows, experts.flatten()[order], sorted_indices=True)
    return outputs[mx.argsort(order)].reshape(*experts.shape, -1)


@Op
def mix_experts(
    x: mx.array, experts: mx.array, weights: mx.array, routed: nn.Module, shared: nn.Module | None
) -> mx.array:
    """The weighted sum of each token's `experts` [B, L, k], plus the shared expert, in float32.

    x is [B, L, D]. `routed` and `shared` have `gate_proj`, `up_proj`, `down_proj` and `limit`.
    """
    tokens, experts = x.flatten(0, 1), mx.stop_gradient(experts).flatten(0, 1)
    most = MOST_SORTED_ROWS // experts.shape[1]
    outputs = mx.concatenate(
        [
            _routed(routed, tokens[start : start + most], experts[start : start + most])
            for start in range(0, len(tokens), most)
        ]
    )
    total = (outputs * weights.flatten(0, 1)[..., None]).sum(axis=1).reshape(x.shape)
    if shared is not None:
        total = total + _feed_forward(shared, x)
    return total.astype(x.dtype)
