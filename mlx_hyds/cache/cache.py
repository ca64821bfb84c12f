"""A model's whole attention state, for one row or a batch."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import mlx.core as mx

from mlx_hyds.cache.buffers import SLACK, Packing, Ring, Tape, cropped, mapped, stacked
from mlx_hyds.cache.step import DRAFTER, SNAPSHOTS, Step, Store
from mlx_hyds.errors import InputError

SNAPSHOT_INTERVAL = 2048
MAX_RESUME_POINTS = 6  # a row's; each takes as much memory as its rings
LASTING_POINTS = 3  # of those, the first ones: they lie in the opening that chats share
TOKENS = "tokens"


class ResumePoint(NamedTuple):
    """A row's rings [1, N, D] by name, from which it can continue at any of `positions`."""

    positions: range
    rings: dict[str, mx.array]


class Signature(NamedTuple):
    """Digests of the weights that filled a cache. The last two are made only to save it."""

    stamp: str  # of the sizes and times of the checkpoint's files
    files: str | None = None  # of their bytes
    changes: str | None = None  # of every parameter that is not theirs


@dataclass
class Row:
    """How far one row of a cache has come."""

    computed: int = 0  # positions that the buffers hold
    pending: int = 0  # later positions whose ids are kept, for the next call to recompute
    min_rewind: int = 0  # the earliest position from which the rings can continue
    recomputable: bool = True  # false once fed embeddings, which ids cannot reproduce
    resume_points: tuple[ResumePoint, ...] = ()  # oldest first; they are never saved

    @property
    def length(self) -> int:
        return self.computed + self.pending

    def points_up_to(self, target: int) -> tuple[ResumePoint, ...]:
        """The resume points as a trim to `target` positions leaves them."""
        return tuple(
            ResumePoint(range(at.start, min(at.stop, target + 1)), rings)
            for at, rings in self.resume_points
            if at.start <= target
        )


class Cache:
    """Buffers indexed by position, and an offset for each row."""

    def __init__(self, snapshot_interval: int = SNAPSHOT_INTERVAL) -> None:
        self.store = Store(snapshot_interval)
        self.rows = [Row()]
        self.owner: str | None = None  # the identity of the model that filled it
        self.signatures: tuple[Signature, ...] = ()  # several, if its rows were separate caches
        self.unpadded: list[int] | None = None  # tokens still to come in a right-padded batch
        # Where the look-ahead keeps the logits of its drafts. Any change to the cache clears it.
        self.lookahead: object = None

    @property
    def offset(self) -> int:
        """The length of its longest row."""
        return max(row.length for row in self.rows)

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

    @contextmanager
    def advancing(
        self, shape: Sequence[int], tokens: mx.array | None, recomputable: bool = True
    ) -> Iterator[Step]:
        """The step for the next positions, [B, L] in `shape`. They count once the block has ended.

        No row may have pending positions. An exception leaves the cache as it was.
        """
        self.lookahead = None
        batch, length = shape[:2]
        if batch != len(self.rows):
            if self.store.buffers:
                raise InputError(f"the cache has {len(self.rows)} rows, but the input has {batch}")
            self.rows = [Row() for _ in range(batch)]
        lengths = self.lengths(length)
        step = Step([row.computed for row in self.rows], length, tokens, self.store, lengths)
        ids = mx.zeros((batch, length), mx.uint32) if tokens is None else tokens.astype(mx.uint32)
        step.tape(TOKENS, ids[..., None], packable=False)
        # A long step replaces each ring instead of writing to it, so the old ones are free to keep.
        rings = [(ring, ring.parts) for ring in self._rings().values()] if length > SLACK else []
        try:
            yield step
        except BaseException:
            for ring, parts in rings:
                ring.parts = parts
            if length <= SLACK:
                self._overwrite(lengths)
            raise
        self._overwrite(lengths)
        for row, count in zip(self.rows, lengths, strict=True):
            row.computed += count
            row.recomputable &= recomputable
        if self.unpadded is not None:
            self.unpadded = [left - n for left, n in zip(self.unpadded, lengths, strict=True)]

    def _overwrite(self, lengths: Sequence[int]) -> None:
        """Notes that the rings' oldest rows gave way to so many new positions."""
        for row, count in zip(self.rows, lengths, strict=True):
            row.min_rewind = max(row.min_rewind, row.computed + count - SLACK)

    def add_resume_point(self, index: int = 0) -> None:
        """Keeps a row's rings, so that a trim back to here recomputes nothing.

        A pipeline stage without rings notes the point too: all ranks must count the same points.
        """
        row = self.rows[index]
        if not row.computed or any(row.computed in each.positions for each in row.resume_points):
            return
        rings = {name: copy.copy(ring.parts[0]) for name, ring in self._rings().items()}
        if len(self.rows) > 1:
            rings = {name: ring[mx.array([index])] for name, ring in rings.items()}
            mx.async_eval(rings)  # or they would keep the other rows' alive
        points = [*row.resume_points, ResumePoint(range(row.min_rewind, row.computed + 1), rings)]
        if len(points) > MAX_RESUME_POINTS:
            del points[LASTING_POINTS]
        row.resume_points = tuple(points)

    def is_trimmable(self) -> bool:
        return all(row.recomputable for row in self.rows) or not self.rewinds()

    def trim(self, n: int) -> int:
        """Forgets the last `n` positions of every row, exactly, for any `n`."""
        if n < 0:
            raise InputError(f"cannot trim {n} tokens")
        longest = self.offset
        self.trim_rows([n] * len(self.rows))
        return min(n, longest)

    def trim_rows(self, counts: Sequence[int]) -> None:
        """Forgets the last `counts[b]` positions of row b."""
        self.lookahead = None
        for index, (row, n) in enumerate(zip(self.rows, counts, strict=True)):
            target = max(row.length - n, 0)
            row.resume_points = row.points_up_to(target)
            if target < row.min_rewind:
                self._rewind(index, target)
            row.computed = min(row.computed, target)
            row.pending = target - row.computed
            row.min_rewind = min(row.min_rewind, row.computed)
        if max(counts) > SLACK:
            self._release()

    def _release(self) -> None:
        """Frees the tapes' unused room: a new chat may start as a trimmed copy of a long one."""
        for buffer in self.store.buffers.values():
            if isinstance(buffer, Tape):
                buffer.release(self.offset)
        mx.eval(self.arrays())  # lets go of the long ones, on this thread

    def _rings(self) -> dict[str, Ring]:
        return {name: ring for name, ring in self.store.buffers.items() if isinstance(ring, Ring)}

    def rewinds(self) -> bool:
        """Whether it has rings that a long trim must restore.

        A drafter's do not count: its stale rows can spoil a draft, but never a token.
        """
        return any(not name.startswith(DRAFTER) for name in self._rings())

    def reusable(self, target: int, index: int = 0) -> int:
        """How many of a row's first `target` positions a trim to there would not recompute."""
        row = self.rows[index]
        if target >= row.min_rewind or not self.rewinds():
            return min(target, row.computed)
        return self.restorable(target, index)

    def restorable(self, target: int, index: int = 0) -> int:
        """The position of a row's latest resume point or snapshot up to `target`."""
        row, interval = self.rows[index], self.store.snapshot_interval
        points = (point.positions[-1] for point in row.points_up_to(target))
        return max([target // interval * interval, *points])

    def _rewind(self, index: int, target: int) -> None:
        """Puts a row's rings back to the latest resume point or snapshot up to `target`."""
        row, position = self.rows[index], self.reusable(target, index)
        if point := next((x for x in row.resume_points if x.positions[-1] == position), None):
            positions, rings = point
            for name, ring in self._rings().items():
                if name in rings:
                    ring.parts[0][index] = rings[name][0]
            mx.eval(self.arrays())
            row.computed, row.min_rewind = positions[-1], positions.start
            return
        if not self.rewinds():
            return
        if not row.recomputable and position < target:
            raise InputError("a cache that was fed embeddings cannot be trimmed this far")
        for name, ring in self._rings().items():
            snapshots = self.store.buffers.get(name + SNAPSHOTS)
            if position and isinstance(snapshots, Tape):
                snapshots.reserve(position)  # a drafter's stop while drafting is off
                end, count = snapshots.rows_for(position), snapshots.rows
                slots = mx.arange(position - count, position) % ring.size
                ring.parts[0][index, slots] = snapshots.parts[0][index, end - count : end]
        mx.eval(self.arrays())  # the next call may come from another thread
        row.computed = row.min_rewind = position

    def recompute_pending(self, forward: Callable[[Step], object]) -> None:
        """Runs the positions that a long trim left pending, each row alone: no other pays."""
        if not any(row.pending for row in self.rows):
            return
        singles = [self.select([index]) for index in range(len(self.rows))]
        for single in singles:
            if (row := single.rows[0]).pending:
                ids = single.tokens()[None, row.computed :]
                row.pending = 0
                with single.advancing(ids.shape, ids) as step:
                    forward(step)
        self.become(self.joined(singles))
        mx.async_eval(self.arrays())  # on several ranks, its collectives must not mix with the next

    def pack(self, packing: Packing) -> None:
        """Quantizes the entries that attention reads, now and from now on."""
        if self.store.packing != packing:
            for buffer in self.store.buffers.values():
                if isinstance(buffer, Tape):
                    buffer.pack(packing)
            self.store.packing, self.lookahead = packing, None

    def empty_copy(self) -> Self:
        """A cache with the same owner and format, and one row that holds nothing."""
        empty = copy.copy(self)
        empty.store, empty.rows = replace(self.store, buffers={}), [Row()]
        empty.unpadded = empty.lookahead = None
        return empty

    def select(self, rows: Sequence[int]) -> Self:
        """A separate cache of these rows, no longer than they need."""
        chosen = self.empty_copy()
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
        first.signatures = tuple(dict.fromkeys(x for cache in copies for x in cache.signatures))
        return first

    def become(self, other: "Cache") -> None:
        """Takes over the contents of `other`, for callers that hold this object."""
        self.store, self.rows, self.owner = other.store, other.rows, other.owner
        self.signatures, self.lookahead = other.signatures, None
