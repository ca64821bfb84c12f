"""The two kinds of buffer. Both are [B, N, D], and `write` changes them in place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx

from mlx_hyds.checkpoint.formats import Affine, Packed
from mlx_hyds.errors import InputError

# Rows that a ring keeps beyond what is read, so that taking back a draft only moves an offset.
SLACK = 32


class Packing(NamedTuple):
    """How a cache is quantized, in `mx.quantize`'s terms."""

    group_size: int
    bits: int


def packing_for(bits: int, group_size: int = 64) -> Packing:
    """The cache format that `--kv-bits` and `--kv-group-size` ask for."""
    if bits not in (2, 3, 4, 5, 6, 8):
        raise InputError(f"--kv-bits must be 2, 3, 4, 5, 6 or 8, not {bits}")
    if group_size not in (32, 64, 128):
        raise InputError(f"--kv-group-size must be 32, 64 or 128, not {group_size}")
    return Packing(group_size, bits)


def capacity_for(rows: int) -> int:
    """The size of a tape for so many rows, at most an eighth too large.

    There are few distinct sizes, so that MLX's pool can reuse them.
    """
    step = min(max(1 << rows.bit_length() >> 4, 256), 8192)
    return (rows // step + 1) * step


def resized(array: mx.array, rows: int) -> mx.array:
    missing = rows - array.shape[1]
    return mx.pad(array, [(0, 0), (0, missing), (0, 0)]) if missing > 0 else array[:, :rows]


def _written(parts: list[mx.array], slots: mx.array, pieces: Sequence[mx.array]) -> list[mx.array]:
    """`parts` with `pieces` [B, L, D] at `slots` [B, L, 1]: one node, where `=` takes four."""
    pairs = zip(parts, pieces, strict=True)
    return [mx.put_along_axis(part, slots, piece, axis=1) for part, piece in pairs]


@dataclass
class Tape:
    """A buffer that keeps everything: `rows` rows for every `per` positions. It grows in steps."""

    parts: list[mx.array]  # the values or, if packed, their codes, scales and biases
    per: int = 1
    rows: int = 1
    packable: bool = False
    packing: Packing | None = None

    @property
    def matrix(self) -> Packed:
        if self.packing is None:
            return Packed.dense(self.parts[0])
        form = Affine(self.parts[1].dtype, self.packing.bits, self.packing.group_size)
        return Packed(form, tuple(self.parts))

    def rows_for(self, positions: int) -> int:
        return positions // self.per * self.rows

    def reserve(self, positions: int) -> None:
        if (needed := self.rows_for(positions)) > self.parts[0].shape[1]:
            self.parts = [resized(part, capacity_for(needed)) for part in self.parts]

    def release(self, positions: int) -> None:
        """Gives back the room past the capacity that `positions` need."""
        if (rows := capacity_for(self.rows_for(positions))) < self.parts[0].shape[1]:
            self.parts = [mx.contiguous(part[:, :rows]) for part in self.parts]

    def write(self, slots: mx.array, values: mx.array) -> None:
        pieces = [values] if self.packing is None else mx.quantize(values, *self.packing)
        self.parts = _written(self.parts, slots, pieces)

    def pack(self, packing: Packing) -> None:
        if not self.packable or self.packing == packing:
            return
        if self.packing is not None:
            raise InputError(f"the cache is already quantized, to {self.packing.bits} bits")
        if (width := self.parts[0].shape[-1]) % packing.group_size:
            raise InputError(
                f"--kv-group-size {packing.group_size} does not divide this model's {width} "
                "cache channels"
            )
        self.parts, self.packing = list(mx.quantize(self.parts[0], *packing)), packing


@dataclass
class Ring:
    """A buffer that keeps the latest positions only: position p is at row p % N."""

    parts: list[mx.array]  # just one

    @property
    def size(self) -> int:
        return self.parts[0].shape[1]

    def write(self, slots: mx.array, values: mx.array) -> None:
        self.parts = _written(self.parts, slots, [values])


Buffer = Tape | Ring


def kind_of(buffer: Buffer) -> list[int] | None:
    """How files describe a buffer: a tape's `per`, `rows` and `packable`, or None for a ring."""
    return [buffer.per, buffer.rows, buffer.packable] if isinstance(buffer, Tape) else None


def buffer_of(kind: list[int] | None, parts: list[mx.array], packing: Packing | None) -> Buffer:
    """Undoes `kind_of`, in a cache with this `packing`."""
    if kind is None:
        return Ring(parts)
    per, rows, packable = kind
    return Tape(parts, per, rows, bool(packable), packing if packable else None)


def mapped(buffer: Buffer, change: Callable[[mx.array], mx.array]) -> Buffer:
    return replace(buffer, parts=[change(part) for part in buffer.parts])


def cropped(buffer: Buffer, positions: int) -> Buffer:
    """A buffer without its rows past `positions`, which are spare or hold trimmed text."""
    if isinstance(buffer, Ring):
        return buffer
    rows = max(buffer.rows_for(positions), 1)
    return mapped(buffer, lambda part: part[:, :rows])


def stacked(buffers: list[Buffer | None], batches: list[int]) -> Buffer:
    """One buffer for the rows of all. A cache that has no such buffer yet gets zeros."""
    present = [buffer for buffer in buffers if buffer is not None]
    rows = max(buffer.parts[0].shape[1] for buffer in present)
    parts = [
        mx.concatenate(
            [
                mx.zeros((batch, rows, like.shape[2]), like.dtype)
                if buffer is None
                else resized(buffer.parts[n], rows)
                for buffer, batch in zip(buffers, batches, strict=True)
            ]
        )
        for n, like in enumerate(present[0].parts)
    ]
    return replace(present[0], parts=parts)
