"""The shapes of the buffers in a model's cache, and how much a query reads of them."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlx_hyds.cache.buffers import SLACK, Packing, capacity_for
from mlx_hyds.checkpoint.formats import Affine


@dataclass(frozen=True)
class TapeShape:
    """A buffer that grows with the context, by `rows` rows of `width` every `per` positions.

    Without a `dtype`, it has the model's. `--kv-bits` quantizes a `packable` one.
    """

    width: int
    per: int = 1
    rows: int = 1
    packable: bool = False
    dtype: mx.Dtype | None = None

    def capacity(self, tokens: int) -> int:
        """The rows allocated at `tokens` positions. A step reserves the next group's too."""
        return capacity_for((tokens // self.per + 1) * self.rows)

    def row_bytes(self, dtype: mx.Dtype, packing: Packing | None) -> int:
        dtype = self.dtype or dtype
        if self.packable and packing is not None:
            return Affine(dtype, packing.bits, packing.group_size).nbytes((self.width,))
        return self.width * dtype.size


@dataclass(frozen=True)
class RingShape:
    """A buffer of fixed size, with a row of `width` for each of the last `history` positions.

    Each snapshot copies its last `snapshot` rows. Without a `dtype`, it has the model's.
    """

    width: int
    history: int
    snapshot: int
    dtype: mx.Dtype | None = None

    def nbytes(self, dtype: mx.Dtype) -> int:
        return (self.history + SLACK) * self.width * (self.dtype or dtype).size

    def snapshots(self, interval: int) -> TapeShape:
        return TapeShape(self.width, interval, self.snapshot, dtype=self.dtype)


BufferShape = TapeShape | RingShape
TOKEN_IDS = TapeShape(1, dtype=mx.uint32)


class KeysSeen(NamedTuple):
    """What one query reads of the cache in all layers, in channels."""

    attended: int  # by the attention
    values: int  # those of `attended` that are also values
    scored: int  # by the indexers
    selections: int  # the number of layers that choose among keys

    @property
    def total(self) -> int:
        return self.attended + self.scored
