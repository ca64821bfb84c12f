"""Rotary position embedding: the frequencies, and the angles of given positions."""

import math
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import numpy as np


@dataclass(frozen=True)
class Yarn:
    """YaRN: slows the low frequencies by `factor`, for contexts past `original_length`."""

    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    amplitude: float


@dataclass(frozen=True)
class Rope:
    """RoPE on the last `dims` channels of a head."""

    dims: int
    theta: float
    yarn: Yarn | None = None

    @cached_property
    def frequencies(self) -> np.ndarray:
        pairs = np.arange(self.dims // 2)
        frequencies = self.theta ** (-2.0 * pairs / self.dims)
        if (yarn := self.yarn) is None:
            return frequencies

        def pair_with(rotations: float) -> float:
            """The pair of channels that makes so many full rotations in the original length."""
            wavelength = yarn.original_length / rotations
            return self.dims / 2 * math.log(wavelength / math.tau, self.theta)

        first = max(math.floor(pair_with(yarn.beta_fast)), 0)
        last = min(math.ceil(pair_with(yarn.beta_slow)), self.dims - 1)
        slowed = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
        return frequencies * (1 - slowed + slowed / yarn.factor)

    def __call__(self, positions: np.ndarray) -> mx.array:
        """The cosines and sines of `positions` [B, L], as float32 [B, L, pairs, 2].

        Taken on the host in float64: near position one million, a float32 angle is off by up to
        0.03 radians, and Metal has nothing wider.
        """
        phasors = np.exp(1j * positions[..., None] * self.frequencies)
        if self.yarn is not None:
            phasors *= self.yarn.amplitude
        return mx.array(phasors.astype(np.complex64)[..., None].view(np.float32))
