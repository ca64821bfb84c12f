"""A model's whole attention state, for one row or a batch."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import mlx.core as mx

from mlx_hyds.cache.buffers import SLACK, Packing, Ring, Tape, cropped, mapped, stacked
from mlx_hyds.cache.step import DRAFTER, SNAPSHOTS, Step, Store
from mlx_hyds.errors import InputError

T = TypeVar("T")
SNAPSHOT_INTERVAL = 2048
TOKENS = "tokens"


@dataclass
class Row:
    computed: int = 0  # positions that the buffers hold
    owed: int = 0  # positions after those whose ids are kept, to be replayed by the next call
    floor: int = 0  # the earliest position from which the rings can continue
    replayable: bool = True  # false once fed embeddings, which ids cannot reproduce

    @property
    def length(self) -> int:
        return self.computed + self.owed


class Cache:
    def __init__(self, snapshot_interval: int = SNAPSHOT_INTERVAL) -> None:
        self.store = Store(snapshot_interval)
        self.rows = [Row()]
        self.owner: str | None = None  # tells the model that filled it from any other
        self.unpadded: list[int] | None = None  # tokens still to come in a right-padded batch
        # Where the draft engine keeps what it has run ahead. Any change to the cache clears it.
        self.memo: object = None

    def arrays(self) -> list[mx.array]:
        return [part for buffer in self.store.buffers.values() for part in buffer.parts]

    def tokens(self, row: int = 0) -> mx.array:
        """The ids of what a row holds."""
        if TOKENS not in self.store.buffers:
            return mx.array([], mx.uint32)
        return self.store.buffers[TOKENS].parts[0][row, : self.rows[row].length, 0]

    def lengths(self, length: int) -> list[int]:
        """How many of the next `length` tokens count, in each row."""
        if self.unpadded is None:
            return [length] * len(self.rows)
        return [min(left, length) for left in self.unpadded]

    def advance(
        self,
        forward: Callable[[Step], T],
        shape: Sequence[int],
        tokens: mx.array | None,
        replayable: bool = True,
    ) -> T:
        """Runs `forward` on the next positions, which are [B, L] in `shape`. Nothing is owed."""
        self.memo = None
        batch, length = shape[:2]
        if batch != len(self.rows):
            if self.store.buffers:
                raise InputError(f"the cache has {len(self.rows)} rows, but the input has {batch}")
            self.rows = [Row() for _ in range(batch)]
        lengths = self.lengths(length)
        step = Step([row.computed for row in self.rows], length, tokens, self.store, lengths)
        ids = mx.zeros((batch, length), mx.uint32) if tokens is None else tokens.astype(mx.uint32)
        step.tape(TOKENS, ids[..., None], packable=False)
        # Counted first: if `forward` is interrupted, the rings may be overwritten all the same.
        for row, count in zip(self.rows, lengths, strict=True):
            row.floor = max(row.floor, row.computed + count - SLACK)
        try:
            result = forward(step)
        except BaseException:
            self.trim(0)
            raise
        for row, count in zip(self.rows, lengths, strict=True):
            row.computed += count
            row.replayable &= replayable
        if self.unpadded is not None:
            self.unpadded = [left - n for left, n in zip(self.unpadded, lengths, strict=True)]
        return result

    def is_trimmable(self) -> bool:
        return all(row.replayable for row in self.rows) or not self._rewinds()

    def trim(self, n: int) -> int:
        """Forgets the last `n` positions of every row, exactly, for any `n`."""
        if n < 0:
            raise InputError(f"cannot trim {n} tokens")
        self.memo = None
        longest = max(row.length for row in self.rows)
        for index, row in enumerate(self.rows):
            target = max(row.length - n, 0)
            if target < row.floor and self._rewinds():
                self._rewind(index, target)
            row.computed = min(row.computed, target)
            row.owed = target - row.computed
            row.floor = min(row.floor, row.computed)
        if n > SLACK:
            self._release()
        return min(n, longest)

    def _release(self) -> None:
        """The server starts each new chat from a trimmed copy of another, however long that is."""
        longest = max(row.length for row in self.rows)
        for buffer in self.store.buffers.values():
            if isinstance(buffer, Tape):
                buffer.release(longest)
        mx.eval(self.arrays())  # lets go of the long ones, on this thread

    def _rings(self) -> dict[str, Ring]:
        return {name: ring for name, ring in self.store.buffers.items() if isinstance(ring, Ring)}

    def _rewinds(self) -> bool:
        """A drafter's rings alone are not worth a replay: a stale row only makes a poorer draft."""
        return any(not name.startswith(DRAFTER) for name in self._rings())

    def _rewind(self, index: int, target: int) -> None:
        """Puts a row's rings back as they were at the last snapshot up to `target`."""
        row, interval = self.rows[index], self.store.snapshot_interval
        position = target // interval * interval
        if not row.replayable and position < target:
            raise InputError("a cache that was fed embeddings cannot be trimmed this far")
        for name, ring in self._rings().items():
            snapshots = self.store.buffers.get(name + SNAPSHOTS)
            if position and isinstance(snapshots, Tape):
                snapshots.reserve(position)  # a drafter's stop while drafting is off
                end, count = snapshots.rows_for(position), snapshots.rows
                slots = mx.arange(position - count, position) % ring.size
                ring.parts[0][index, slots] = snapshots.parts[0][index, end - count : end]
        mx.eval(self.arrays())  # the next call may come from another thread
        row.computed = row.floor = position

    def settle(self, forward: Callable[[Step], object]) -> None:
        """Replays what a long trim left owing, each row alone so that no other row pays."""
        if not any(row.owed for row in self.rows):
            return
        singles = [self.select([index]) for index in range(len(self.rows))]
        for single in singles:
            if (row := single.rows[0]).owed:
                ids = single.tokens()[None, row.computed :]
                row.owed = 0
                single.advance(forward, ids.shape, ids)
        self.become(self.joined(singles))
        mx.async_eval(self.arrays())  # on several ranks, its collectives must not mix with the next

    def pack(self, packing: Packing) -> None:
        """Quantizes the entries that attention reads, now and from now on."""
        if self.store.packing != packing:
            for buffer in self.store.buffers.values():
                if isinstance(buffer, Tape):
                    buffer.pack(packing)
            self.store.packing, self.memo = packing, None

    def select(self, rows: Sequence[int]) -> Self:
        """A separate cache of these rows, no longer than they need."""
        chosen = type(self)(self.store.snapshot_interval)
        chosen.owner, chosen.store.packing = self.owner, self.store.packing
        chosen.rows = [replace(self.rows[index]) for index in rows]
        longest = max((row.length for row in chosen.rows), default=0)
        whole, index = list(rows) == list(range(len(self.rows))), mx.array(list(rows), mx.int32)
        for name, buffer in self.store.buffers.items():
            if whole:
                chosen.store.buffers[name] = mapped(buffer, copy.copy)
            else:
                chosen.store.buffers[name] = mapped(cropped(buffer, longest), lambda x: x[index])
        return chosen

    @classmethod
    def joined(cls, caches: Sequence[Self]) -> Self:
        """A separate cache of all the rows of `caches`."""
        copies = [cache.select(range(len(cache.rows))) for cache in caches]
        first = copies[0]
        if len(copies) == 1:
            return first
        owners = {cache.owner for cache in copies} - {None}
        if len(owners) > 1:
            raise InputError("these caches were made by different models")
        for packing in filter(None, {cache.store.packing for cache in copies}):
            for cache in copies:
                cache.pack(packing)
        batches = [len(cache.rows) for cache in copies]
        first.store.buffers = {
            name: stacked([cache.store.buffers.get(name) for cache in copies], batches)
            for name in dict.fromkeys(name for cache in copies for name in cache.store.buffers)
        }
        first.rows = [row for cache in copies for row in cache.rows]
        first.owner = next(iter(owners), None)
        return first

    def become(self, other: Self) -> None:
        self.store, self.rows, self.owner = other.store, other.rows, other.owner
        self.memo = None
