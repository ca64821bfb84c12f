"""One call of a model: where its tokens lie, and its reads and writes of the cache."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from mlx_hyds.cache.buffers import SLACK, Buffer, Packing, Ring, Tape, capacity_for
from mlx_hyds.errors import InputError
from mlx_hyds.ops.attend import Entries
from mlx_hyds.ops.matrix import Matrix

T = TypeVar("T")
Rope = Callable[[np.ndarray], mx.array]
SNAPSHOTS = ".snapshots"
DRAFTER = "drafter."  # begins the names of the buffers that only drafts depend on


def indices(values: np.ndarray) -> mx.array:
    return mx.array(values.astype(np.int32))


@dataclass
class Store:
    """A cache's buffers, each made when a layer first writes to it."""

    snapshot_interval: int
    buffers: dict[str, Buffer] = field(default_factory=dict)
    packing: Packing | None = None

    def ring(self, name: str, like: mx.array, size: int) -> Ring:
        if name not in self.buffers:
            self.buffers[name] = Ring([mx.zeros((len(like), size, like.shape[2]), like.dtype)])
        ring = self.buffers[name]
        assert isinstance(ring, Ring)
        return ring

    def tape(self, name: str, like: mx.array, per: int, rows: int, packable: bool) -> Tape:
        if name not in self.buffers:
            empty = mx.zeros((len(like), capacity_for(0), like.shape[2]), like.dtype)
            self.buffers[name] = new = Tape([empty], per, rows, packable)
            if self.packing is not None:
                new.pack(self.packing)
        tape = self.buffers[name]
        assert isinstance(tape, Tape)
        return tape


class Positions:
    """Positions [B, L], known on the host. What layers derive from them is worked out once."""

    def __init__(self, on_host: np.ndarray) -> None:
        self.on_host = on_host
        self.batch, self.length = on_host.shape
        self._derived: dict[Hashable, Any] = {}

    def _once(self, key: Hashable, derive: Callable[[], T]) -> T:
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]

    @cached_property
    def positions(self) -> mx.array:
        return indices(self.on_host)

    def rotation(self, rope: Rope) -> mx.array:
        return self._once(rope, lambda: rope(self.on_host))


class Step(Positions):
    """Row b brings `length` tokens from `offsets[b]` on, of which the first `lengths[b]` count.

    Without a `store` nothing is kept, and the offsets must be 0.
    """

    def __init__(
        self,
        offsets: Sequence[int],
        length: int,
        tokens: mx.array | None = None,
        store: Store | None = None,
        lengths: Sequence[int] | None = None,
    ) -> None:
        self.starts = np.array(offsets)[:, None]
        super().__init__(self.starts + np.arange(length))
        self.ends = self.starts + (length if lengths is None else np.array(lengths)[:, None])
        self.tokens, self.store = tokens, store
        self._extent = max(offsets) + length
        self._fits_slack = length <= SLACK and (lengths is None or min(lengths) == length)
        self._rows = indices(np.arange(self.batch)[:, None])
        self._written: list[mx.array] = []

    @property
    def token_ids(self) -> mx.array:
        if self.tokens is None:
            raise InputError("hash layers route by token id: pass the ids with the embeddings")
        return self.tokens

    def closing(self, ratio: int) -> Positions:
        """The first positions of the groups of `ratio` tokens that this step completes.

        Rows that complete fewer than others get later groups, which nothing sees until they are
        written again.
        """

        def derive() -> Positions:
            done = self.starts // ratio
            return Positions((done + np.arange((self.ends // ratio - done).max())) * ratio)

        return self._once(("closing", ratio), derive)

    def tape(self, name: str, new: mx.array, ratio: int = 1, *, packable: bool) -> Entries:
        """Appends an entry for each of `closing(ratio)`, and returns all entries so far."""

        def derive() -> tuple[mx.array, mx.array, int]:
            visible = np.minimum(self.on_host + 1, self.ends) // ratio
            slots = self.closing(ratio).on_host // ratio
            return indices(slots), indices(visible), int(visible.max())

        slots, visible, length = self._once(("tape", ratio), derive)
        if self.store is None:
            return Entries(Matrix(new), visible, length)
        tape = self.store.tape(name, new, ratio, 1, packable)
        if new.shape[1]:
            tape.reserve(self._extent + ratio)
            tape.write((self._rows, slots), new)
        self._written += tape.parts
        return Entries(tape.matrix, visible, length)

    def ring(self, name: str, new: mx.array, history: int, *, snapshot: int) -> mx.array:
        """A ring that holds the `new` rows and the `history` positions before them.

        To resume at a snapshot, the `snapshot` positions before it are enough.
        """
        if self.store is None:
            return new
        ring = self.store.ring(name, new, history + SLACK)
        size = ring.size
        if self._fits_slack:
            slots = self._once(("slots", size), lambda: indices(self.on_host % size))
            ring.parts[0][self._rows, slots] = new
            readable = ring.parts[0]
        else:
            both = mx.concatenate([ring.parts[0], new], axis=1)
            ring.parts = [both[self._rows, self._sources(size, self.ends, size)]]
            ends = self.starts + self.length
            readable = both[self._rows, self._sources(size, ends, history + self.length)]
        self._written += ring.parts
        if snapshot:
            self._take_snapshots(self.store, name, readable, snapshot)
        return readable

    def _sources(self, size: int, ends: np.ndarray, count: int) -> mx.array:
        """Where, in an old ring followed by the new rows, the latest `count` positions are."""
        positions = ends - 1 - (ends - 1 - np.arange(count)) % count
        is_new = positions >= self.starts
        return indices(np.where(is_new, size + positions - self.starts, positions % size))

    def _take_snapshots(self, store: Store, name: str, ring: mx.array, rows: int) -> None:
        interval = store.snapshot_interval
        due = self.closing(interval)
        if due.length:
            row, nth = np.nonzero(due.on_host + interval <= self.ends)
            starts, batch = due.on_host[row, nth, None], indices(row[:, None])
            held = (starts + interval + np.arange(-rows, 0)) % ring.shape[1]
            slots = starts // interval * rows + np.arange(rows)
            tape = store.tape(name + SNAPSHOTS, ring, interval, rows, False)
            tape.reserve(self._extent)
            tape.write((batch, indices(slots)), ring[batch, indices(held)])
        if snapshots := store.buffers.get(name + SNAPSHOTS):
            self._written += snapshots.parts

    def after_writes(self, array: mx.array) -> mx.array:
        """`array`, made to wait for the writes since the last call of this.

        While decoding only logits are evaluated, and a write that nothing reads would grow the
        graph until Metal runs out of buffers. Tying each layer's writes to that layer, rather than
        all to the logits, lets go of them before the next step wants to write in place.
        """
        written, self._written = self._written, []
        return mx.depends([array], written)[0] if written else array
