"""The clamped activation of every feed-forward layer."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import Kernel, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import Launcher

THREADS, PER_THREAD = 256, 4


@Op
def swiglu(gate: mx.array, up: mx.array, limit: float) -> mx.array:
    """`silu(gate) * up`, with up clamped to ±`limit` and the gate from above only."""
    clamped = mx.minimum(gate.astype(mx.float32), limit)
    product = clamped * mx.sigmoid(clamped) * mx.clip(up.astype(mx.float32), -limit, limit)
    return product.astype(gate.dtype)


def feed_forward(mlp: nn.Module, x: mx.array, *experts: mx.array, **options: bool) -> mx.array:
    """A SwiGLU MLP on MLX's matmuls. A stack of them also takes each row's expert."""
    gate, up = mlp.gate_proj(x, *experts, **options), mlp.up_proj(x, *experts, **options)
    return mlp.down_proj(swiglu(gate, up, mlp.limit), *experts, **options)


@swiglu.launcher
class Swiglu(Launcher):
    @staticmethod
    def key(gate: mx.array, up: mx.array, limit: float) -> tuple | None:
        return (gate.dtype, limit) if gate.size % PER_THREAD == 0 and gate.size < 2**31 else None

    def __init__(self, dtype: mx.Dtype, limit: float) -> None:
        self.dtype, self.limit = dtype, limit
        self.kernel = Kernel(
            "swiglu", ["gate", "up", "count"], ["out"], T=dtype, LIMIT=float(limit)
        )

    def __call__(self, gate: mx.array, up: mx.array, limit: float) -> mx.array:
        groups = ceil_div(gate.size, THREADS * PER_THREAD), 1, 1
        inputs = [gate, up, scalar(gate.size)]
        return self.kernel(inputs, [gate.shape], [self.dtype], groups, THREADS)[0]

    def examples(self, draw: Draw) -> Iterator[Example]:
        gate, up = (draw.normal([37, 96], self.dtype, min(self.limit, 10)) for _ in range(2))
        yield Example(gate, up, self.limit)
