"""Random arguments for checking a kernel against its definition."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_hyds.ops.matrix import Format, Matrix


class Sample:
    """The arguments of one call of an op."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


class Draw:
    """Seeded, and apart from MLX's global generator: a check must not change what is sampled."""

    def __init__(self, seed: int = 0) -> None:
        self.host = np.random.default_rng(seed)

    def normal(
        self, shape: Sequence[int], dtype: mx.Dtype = mx.float32, scale: float = 1.0
    ) -> mx.array:
        return mx.array(self.host.standard_normal(shape, np.float32) * scale).astype(dtype)

    def integers(self, shape: Sequence[int], low: int, high: int) -> mx.array:
        """Int32, from `low` up to but not including `high`."""
        return mx.array(self.host.integers(low, high, shape, np.int32))

    def norm(self, width: int, dtype: mx.Dtype, eps: float) -> nn.RMSNorm:
        norm = nn.RMSNorm(width, eps)
        norm.weight = (1 + self.normal([width], scale=0.2)).astype(dtype)
        return norm

    def matrix(self, shape: Sequence[int], form: Format, scale: float = 1.0) -> Matrix:
        values = self.normal(shape, form.dtype or mx.float32, scale)
        if form.mode == "dense":
            return Matrix(values)
        data, scales, *biases = mx.quantize(values, form.group_size, form.bits, form.mode)
        return Matrix(data, scales, *biases or [None], form.mode, form.bits, form.group_size)
