"""A norm and then rotary position embedding, rounded once at the end."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import LANES, MAX_THREADS, Kernel, ceil_div
from mlx_hyds.ops.runtime.launcher import Launcher

MAX_WIDTH = 2 * MAX_THREADS  # a thread takes a pair of channels


def rotate(x: mx.array, rotation: mx.array, *, inverse: bool = False) -> mx.array:
    """Rotates adjacent pairs among the last channels of x, which is [B, L, D] or [B, L, H, D].

    `rotation` is float32 [B, L, pairs, 2]: each pair's cosine and sine.
    """
    if x.ndim == 4:
        rotation = rotation[:, :, None]
    cos, sin = rotation[..., 0], -rotation[..., 1] if inverse else rotation[..., 1]
    kept = x.shape[-1] - 2 * cos.shape[-1]
    even, odd = x[..., kept::2], x[..., kept + 1 :: 2]
    rotated = mx.stack([even * cos - odd * sin, odd * cos + even * sin], axis=-1)
    return mx.concatenate([x[..., :kept], rotated.flatten(-2)], axis=-1)


def draw_rotation(draw: Draw, batch: int, length: int, pairs: int) -> mx.array:
    angles = draw.normal([batch, length, pairs], scale=3.0)
    return mx.stack([mx.cos(angles), mx.sin(angles)], axis=-1)


def threads_for_pairs(width: int) -> int:
    return ceil_div(width, 2 * LANES) * LANES


@Op
def norm_rope(x: mx.array, rotation: mx.array, norm: nn.RMSNorm | nn.LayerNorm) -> mx.array:
    """Normalises as many leading channels as `norm` has weights, then rotates the last ones."""
    y, width = x.astype(mx.float32), norm.weight.size
    y = mx.concatenate([norm(y[..., :width]), y[..., width:]], axis=-1)
    return rotate(y, rotation).astype(x.dtype)


@norm_rope.launcher
class NormRope(Launcher):
    @staticmethod
    def key(x: mx.array, rotation: mx.array, norm: nn.RMSNorm | nn.LayerNorm) -> tuple | None:
        width, normed = x.shape[-1], norm["weight"].size
        if x.ndim != 3 or width > MAX_WIDTH or width % 2 or normed % 2:
            return None
        centred = isinstance(norm, nn.LayerNorm)
        return x.dtype, width, rotation.shape[2], normed, norm.eps, centred, "bias" in norm

    def __init__(
        self,
        dtype: mx.Dtype,
        width: int,
        pairs: int,
        normed: int,
        eps: float,
        centred: bool,
        biased: bool,
    ) -> None:
        self.dtype, self.width, self.pairs = dtype, width, pairs
        self.normed, self.eps, self.centred, self.biased = normed, eps, centred, biased
        self.threads = threads_for_pairs(width)
        self.kernel = Kernel(
            "norm_rope",
            ["x", "rotation", "weight", "bias"],
            ["out"],
            Value=dtype,
            WIDTH=width,
            PAIRS=pairs,
            NORMED=normed,
            EPS=float(eps),
            CENTRED=centred,
            BIASED=biased,
        )

    def __call__(
        self, x: mx.array, rotation: mx.array, norm: nn.RMSNorm | nn.LayerNorm
    ) -> mx.array:
        shape, weight = x.shape, norm["weight"]
        inputs = [x, rotation, weight, norm["bias"] if self.biased else weight]
        groups = (shape[0] * shape[1], 1, 1)
        return self.kernel(inputs, [shape], [self.dtype], groups, self.threads)[0]

    def examples(self, draw: Draw) -> Iterator[Example]:
        norm: nn.Module = draw.norm(self.normed, self.dtype, self.eps)
        if self.centred:
            weight, norm = norm.weight, nn.LayerNorm(self.normed, self.eps, bias=self.biased)
            norm.weight = weight
        if self.biased:
            norm.bias = draw.normal([self.normed], self.dtype)
        for batch, length in ((1, 1), (2, 19)):
            x = draw.normal([batch, length, self.width], self.dtype) + 0.5
            yield Example(x, draw_rotation(draw, batch, length, self.pairs), norm)
