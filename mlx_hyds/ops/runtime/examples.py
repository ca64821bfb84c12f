"""Random arguments for checking a kernel against its definition."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_hyds.checkpoint.formats import Format, Packed, normal


class Example:
    """The arguments of one call of an op."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


class Draw:
    """Draws seeded random arrays on the host, so that a check never moves MLX's own generator."""

    def __init__(self, seed: int = 0) -> None:
        self.host = np.random.default_rng(seed)

    def normal(
        self, shape: Sequence[int], dtype: mx.Dtype = mx.float32, scale: float = 1.0
    ) -> mx.array:
        return normal(self.host, shape, scale).astype(dtype)

    def integers(self, shape: Sequence[int], low: int, high: int) -> mx.array:
        """Int32, from `low` up to but not including `high`."""
        return mx.array(self.host.integers(low, high, shape, np.int32))

    def norm(self, width: int, dtype: mx.Dtype, eps: float) -> nn.RMSNorm:
        norm = nn.RMSNorm(width, eps)
        norm.weight = (1 + self.normal([width], scale=0.2)).astype(dtype)
        return norm

    def matrix(self, shape: Sequence[int], form: Format, scale: float = 1.0) -> Packed:
        """Rows in `form` whose values are about `scale`."""
        return Packed(form, tuple(form.random(self.host, tuple(shape), scale)))
