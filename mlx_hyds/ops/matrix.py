"""Rows of numbers as they lie in memory: plain, or in one of MLX's quantized formats."""

from typing import NamedTuple

import mlx.core as mx


class Matrix(NamedTuple):
    data: mx.array
    scales: mx.array | None = None
    biases: mx.array | None = None
    mode: str = "dense"  # or affine, mxfp4, mxfp8, nvfp4
    bits: int = 0
    group_size: int = 0

    def rows(self, index: tuple[mx.array | slice, ...]) -> mx.array:
        """The values of the rows at `index`. Only those are unpacked."""
        if self.scales is None:
            return self.data[index]
        biases = None if self.biases is None else self.biases[index]
        return mx.dequantize(
            self.data[index], self.scales[index], biases, self.group_size, self.bits, self.mode
        )
