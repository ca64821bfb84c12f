"""The checkpoint that a model was loaded from, for reading parts of its parameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.formats import Packed, Shape, raw_bytes
from mlx_hyds.checkpoint.read_ahead import Slice, read_ahead
from mlx_hyds.checkpoint.reader import Checkpoint
from mlx_hyds.checkpoint.weights import Weight

SLICE_BYTES = 2**24
SLICES_AHEAD = 8


class Cut(NamedTuple):
    """Part number `rank` of `ranks` along an axis."""

    axis: int
    rank: int
    ranks: int

    def bounds(self, size: int) -> tuple[int, int]:
        return size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks

    def shape(self, whole: Shape) -> Shape:
        start, stop = self.bounds(whole[self.axis])
        return (*whole[: self.axis], stop - start, *whole[self.axis + 1 :])


@dataclass
class StoredParameters:
    files: LocalFiles  # the same that the load began with
    weights: dict[str, Weight]

    @property
    def folder(self) -> Path:
        return self.files.folder

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.files)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: weight.lossless.nbytes(weight.shape) for name, weight in self.weights.items()}

    def read(self, name: str, cut: Cut) -> dict[str, mx.array]:
        """The arrays of one part of a parameter. No more than a few slices are held besides."""
        weight = self.weights[name]
        layout = weight.lossless.arrays(name, cut.shape(weight.shape))
        arrays = {key: mx.zeros(shape, dtype) for key, (dtype, shape) in layout.items()}
        unfilled = [raw_bytes(x).reshape(-1, x.shape[-1] * x.itemsize) for x in arrays.values()]
        for packed in self._slices(weight, cut):
            for index, array in enumerate(packed.cast(weight.lossless).arrays):
                data = raw_bytes(mx.contiguous(array)).reshape(len(array), -1)
                if cut.axis == len(weight.shape) - 1:
                    data = data[:, slice(*cut.bounds(data.shape[1]))]
                unfilled[index][: len(data)] = data
                unfilled[index] = unfilled[index][len(data) :]
        return arrays

    def _slices(self, weight: Weight, cut: Cut) -> Iterator[Packed]:
        most = max(SLICE_BYTES // weight.lossless.nbytes((1, weight.shape[-1])), 1)
        rows = (1, *weight.shape)[-2]
        if weight.lossless.hadamard:
            most = rows  # so that each matrix's channel scales come once
        slices = (
            Slice(weight, first // rows, first, min(first + most, stop))
            for start, stop in _row_ranges(weight.shape, cut)
            for first in range(start, stop, most)
        )
        for _, pending in read_ahead(self.checkpoint, slices, SLICES_AHEAD * SLICE_BYTES):
            yield pending.result()


def _row_ranges(shape: Shape, cut: Cut) -> list[tuple[int, int]]:
    """The rows to read for a cut. One across columns takes all: a disk reads no less."""
    if cut.axis == len(shape) - 1:
        return [(0, math.prod(shape[:-1]))]
    size, inner = shape[cut.axis], math.prod(shape[cut.axis + 1 : -1])
    start, stop = cut.bounds(size)
    return [
        ((outer * size + start) * inner, (outer * size + stop) * inner)
        for outer in range(math.prod(shape[: cut.axis]))
    ]
