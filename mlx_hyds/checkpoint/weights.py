"""A model's parameter, described by where its rows lie among a checkpoint's tensors.

Every parameter is treated as rows of its last axis. Stacking experts, splitting a fused matrix and
regrouping heads then all become one thing, a list of row ranges, and any slice can be read alone.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import mlx.core as mx

from mlx_hyds.checkpoint.formats import (
    FLOATS,
    MODES,
    MXFP4,
    MXFP8,
    NVFP4,
    Dense,
    FloatCodes,
    Format,
    Packed,
    Shape,
    dtype_name,
)
from mlx_hyds.errors import InputError

BLOCK = 128  # block-scaled FP8 has one scale per BLOCK x BLOCK weights
# The modes that the name of their third array gives away.
BY_THIRD_ARRAY = {each.ARRAYS[2]: each for each in MODES.values() if len(each.ARRAYS) > 2}


class Described(Protocol):
    """A header's `Tensor` or a lazily loaded array."""

    @property
    def dtype(self) -> mx.Dtype: ...

    @property
    def shape(self) -> Shape: ...


# Gives rows [start, stop) of the named tensor as a matrix. The result may be lazy.
Fetch = Callable[[str, int, int], mx.array]


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor and its scales, by name, and the MLX format that holds their numbers exactly.

    For block-scaled FP8 that is MXFP8 if the scales are powers of two, and otherwise float32.
    """

    names: tuple[str, ...]
    format: Format
    block_scaled: bool = False
    matrix_rows: int = 0  # how many rows share their channel scales, if it has any

    def spans(self, start: int, stop: int) -> list[tuple[str, int, int]]:
        """Each tensor's name, and its rows that hold rows [start, stop), unless block-scaled."""
        spans = [(name, start, stop) for name in self.names]
        if each := self.matrix_rows:
            spans[-1] = self.names[-1], start // each, math.ceil(stop / each)
        return spans

    @property
    def multiplied_out(self) -> bool:
        """Whether it is FP8 that no MLX format holds, and is read as code times scale."""
        return self.block_scaled and not self.format.quantized

    def with_any_scales(self) -> "Stored":
        """Block-scaled FP8, read so that its scales need not be powers of two."""
        return replace(self, format=Dense(mx.float32))

    def read(self, fetch: Fetch, start: int, stop: int) -> tuple[mx.array, ...]:
        if self.block_scaled:
            return self._read_blocks(fetch, start, stop)
        codes, *scales = (fetch(*span) for span in self.spans(start, stop))
        # Released FP4 and FP8 codes are already in MLX's order: the low bits come first.
        return (codes.view(mx.uint32) if isinstance(self.format, FloatCodes) else codes), *scales

    def _read_blocks(self, fetch: Fetch, start: int, stop: int) -> tuple[mx.array, ...]:
        codes = fetch(self.names[0], start, stop).view(mx.uint8)
        blocks = fetch(self.names[1], start // BLOCK, math.ceil(stop / BLOCK))
        rows = mx.arange(start % BLOCK, start % BLOCK + stop - start) // BLOCK
        groups = mx.arange(0, codes.shape[-1], 32) // BLOCK  # MXFP8 has a scale per 32 weights
        if not self.multiplied_out:
            return codes.view(mx.uint32), scale_bytes(blocks)[:, groups][rows]
        values = mx.unflatten(mx.from_fp8(codes, mx.float32), -1, (-1, 32))
        return ((values * blocks[:, groups, None][rows]).flatten(1),)

    def __str__(self) -> str:
        return f"fp8/{BLOCK}x{BLOCK}" if self.multiplied_out else str(self.format)


def scale_bytes(scales: mx.array) -> mx.array:
    """Scales as E8M0 exponents. One that is no power of two becomes 255, which means NaN."""
    if scales.dtype == mx.uint8:
        return scales
    bits = scales.astype(mx.float32).view(mx.uint32)
    return mx.where((bits & 0x807FFFFF) == 0, bits >> 23, 255).astype(mx.uint8)


def are_powers_of_two(scales: mx.array) -> bool:
    with mx.stream(mx.cpu):  # they may still be on a slow disk, for which the GPU cannot wait
        return bool(scale_bytes(scales).max() < 255)


def recognize(names: tuple[str, ...], tensors: Mapping[str, Described], *shapes: Shape) -> Stored:
    """How a tensor and any scales and biases encode numbers of one of these shapes."""
    described = [tensors[name] for name in names]
    for shape in shapes:
        if mode := BY_THIRD_ARRAY.get(names[-1].rpartition(".")[2]):
            if form := mode.recognize(tuple((t.dtype, t.shape) for t in described), shape):
                return Stored(names, form, matrix_rows=shape[-2] if form.hadamard else 0)
        elif described[0].shape[:-1] == shape[:-1] and (found := _encoding(described, shape)):
            return Stored(names, *found)
    held = " with ".join(f"{dtype_name(t.dtype)} {list(t.shape)}" for t in described)
    raise InputError(
        f"tensor {names[0]!r} is {held}, which is no known way to store "
        f"the {list(shapes[0])} that config.json implies"
    )


def _encoding(described: list[Described], shape: Shape) -> tuple[Format, bool] | None:
    """The format of a tensor and any scales, as MLX or a release has it, and if block-scaled."""
    (codes, *scales), (*rows, width) = described, shape
    if not scales:
        unpacked = codes.dtype in (*FLOATS.values(), mx.int32, mx.int64)
        return (Dense(codes.dtype), False) if unpacked and codes.shape == shape else None
    if codes.dtype not in (mx.int8, mx.uint8, mx.uint32) or not codes.shape or not rows:
        return None

    bits = codes.shape[-1] * codes.dtype.size * 8 / width
    grid, dtype = scales[0].shape, scales[0].dtype
    if codes.dtype == mx.int8 and bits != 4:  # signed bytes are only a container for FP4
        return None
    for form in (MXFP4, MXFP8, NVFP4):
        if (bits, dtype, grid) == (form.bits, form.dtype, (*rows, width / form.group_size)):
            return form, False
    blocks = (*rows[:-1], math.ceil(rows[-1] / BLOCK), math.ceil(width / BLOCK))
    aligned = width % 32 == 0 and (len(rows) == 1 or rows[-1] % BLOCK == 0)
    if bits == 8 and grid == blocks and aligned and dtype in (mx.uint8, *FLOATS.values()):
        return MXFP8, True
    return None


@dataclass(frozen=True)
class Weight:
    """A parameter made of equal `pieces`, each a stored tensor and the row at which it starts."""

    name: str
    shape: Shape
    pieces: tuple[tuple[Stored, int], ...]
    transposed: bool  # each piece is a whole matrix, stored the other way round
    quantizable: bool
    lossless: Format  # the format in which the model holds it unless asked otherwise

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def stored(self) -> Stored:
        """The first piece's tensor. All have one format."""
        return self.pieces[0][0]

    @property
    def stored_format(self) -> Format:
        return self.stored.format

    def stored_name(self, row: int) -> str:
        """The checkpoint's name for the tensor that holds this row."""
        return self.pieces[row * len(self.pieces) // self.rows][0].names[0]

    def read(self, fetch: Fetch, start: int = 0, stop: int | None = None) -> Packed:
        """Rows [start, stop), as they are stored; transposed ones are dense."""
        stop = self.rows if stop is None else stop
        each = self.rows // len(self.pieces)
        parts = []
        for index in range(start // each, math.ceil(stop / each)):
            stored, first = self.pieces[index]
            low, high = max(start - index * each, 0), min(stop - index * each, each)
            if self.transposed:
                matrix = Packed(stored.format, stored.read(fetch, first, first + self.shape[-1]))
                part = Packed.dense(mx.contiguous(matrix.values().T[low:high]))
            else:
                part = Packed(stored.format, stored.read(fetch, first + low, first + high))
            parts.append(part)
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(part.arrays for part in parts), strict=True)
        return Packed(parts[0].format, tuple(mx.concatenate(list(column)) for column in columns))

    def parameters(self, whole: Packed) -> dict[str, mx.array]:
        """All rows, under the names and in the shapes that the model loads."""
        named = whole.format.arrays(self.name, self.shape).items()
        pairs = zip(named, whole.arrays, strict=True)
        return {name: array.reshape(shape) for (name, (_, shape)), array in pairs}
