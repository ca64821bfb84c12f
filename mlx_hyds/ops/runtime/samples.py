"""Random arguments for checking a kernel against its definition."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_hyds.checkpoint.trellis import SCALE_PER_RMS
from mlx_hyds.ops.runtime.matrix import Matrix, MatrixFormat

TYPICAL_CODE = {"mxfp4": 4, "mxfp8": 128}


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

    def matrix(self, shape: Sequence[int], form: MatrixFormat, scale: float = 1.0) -> Matrix:
        """Values of about `scale`. Packed ones are random bits, so every code occurs."""
        if form.mode == "dense":
            return Matrix(self.normal(shape, form.dtype or mx.float32, scale))
        *rows, width = shape
        words = self.host.integers(0, 2**32, (*rows, width * form.bits // 32), np.uint32)
        groups, biases = (*rows, width // form.group_size), None
        if form.dtype is not None and form.mode == "trellis":
            spread = 1 + self.normal(groups, scale=0.2)
            scales = (scale * SCALE_PER_RMS[form.bits] * spread).astype(form.dtype)
        elif form.dtype is not None:
            step = 3.5 * scale / 2**form.bits * (1 + self.normal(groups, scale=0.2))
            middle = (1 - 2**form.bits) / 2 + self.normal(groups, scale=0.3)
            scales, biases = step.astype(form.dtype), (step * middle).astype(form.dtype)
        else:
            if form.mode == "mxfp8":
                codes = words.view(np.uint8)
                codes -= codes & 0x7F == 0x7F  # that one is not a number
            exponent = 127 + round(math.log2(scale / TYPICAL_CODE[form.mode]))
            scales = self.integers(groups, exponent - 1, exponent + 2).astype(mx.uint8)
        return Matrix(mx.array(words), scales, biases, form.mode, form.bits, form.group_size)
