"""Rows of numbers as they lie in memory: plain, or in a quantized format."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_hyds.ops.runtime.kernel import MIN_ON_DEVICE, TYPE_NAMES


class MatrixFormat(NamedTuple):
    """How a matrix is stored. metal/weights.h has a reader for each `readable` format."""

    mode: str  # dense, affine, trellis, mxfp4, mxfp8 or nvfp4
    dtype: mx.Dtype | None = None  # of dense values, or of affine and trellis scales
    bits: int = 0
    group_size: int = 0

    @property
    def readable(self) -> bool:
        return self.mode in ("dense", "mxfp4", "mxfp8", "affine", "trellis") and self.bits != 1

    def inputs(self, name: str) -> list[str]:
        """Names for the kernel inputs that `Matrix.arrays` fills."""
        count = {"dense": 1, "affine": 3}.get(self.mode, 2)
        return [name, f"{name}_scales", f"{name}_biases"][:count]

    def reader(self, name: str) -> str:
        """The Metal expression that wraps those inputs in their reader."""
        kind = self.mode.capitalize()
        if self.dtype is not None:
            sizes = f", {self.bits}, {self.group_size}" if self.bits else ""
            kind += f"<{TYPE_NAMES[self.dtype]}{sizes}>"
        return f"({kind}{{{', '.join(self.inputs(name))}}})"


class Matrix(NamedTuple):
    data: mx.array
    scales: mx.array | None = None
    biases: mx.array | None = None
    mode: str = "dense"  # or affine, mxfp4, mxfp8, nvfp4
    bits: int = 0
    group_size: int = 0

    @property
    def format(self) -> MatrixFormat:
        if self.scales is None:
            return MatrixFormat("dense", self.data.dtype)
        dtype = None if self.biases is None else self.biases.dtype
        return MatrixFormat(self.mode, dtype, self.bits, self.group_size)

    @property
    def few_scales(self) -> bool:
        """Whether the readers cannot take its scales, which MLX would pass as `constant`."""
        return self.scales is not None and self.scales.size < MIN_ON_DEVICE

    @property
    def arrays(self) -> list[mx.array]:
        return [array for array in (self.data, self.scales, self.biases) if array is not None]

    def mapped(self, change: Callable[[mx.array], mx.array]) -> "Matrix":
        """With `change` applied to each of its arrays."""
        scales, biases = (None if x is None else change(x) for x in (self.scales, self.biases))
        return self._replace(data=change(self.data), scales=scales, biases=biases)
