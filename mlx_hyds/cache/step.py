"""One call of a model: where its tokens lie, and its reads and writes of the cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import mlx.core as mx
import numpy as np

from mlx_hyds.cache.buffers import SLACK, Buffer, Packing, Ring, Tape, capacity_for
from mlx_hyds.cache.positions import Positions, Script, indices
from mlx_hyds.checkpoint.formats import Packed
from mlx_hyds.errors import InputError
from mlx_hyds.ops.attend import Entries
from mlx_hyds.ops.runtime.dispatch import lazily_plain
from mlx_hyds.ops.splice import NewRows, splice

T = TypeVar("T")
Write = tuple[mx.array, mx.array]  # rows [B, L, D], and their slots [B, L, 1] in a ring

SNAPSHOTS = ".snapshots"
DRAFTER = "drafter."  # begins the names of the buffers that only drafts depend on
MAX_TRACED_TOKENS = 16  # per row: decode and verify
# A kernel cannot write in place. Copying a ring of up to this size takes less than a launch.
MAX_SPLICED_BYTES = 2**20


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


class Step(Positions):
    """One call's positions, and its access to the cache.

    Row b brings `length` tokens from `offsets[b]` on, of which the first `lengths[b]` count.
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
        self.live: mx.array | None = None  # bool [B, L]: the rows whose routed experts must run
        # Gradient checkpointing calls a block again later, outside the caller's `plain`.
        self.plain = lazily_plain()
        self.int8 = False  # whether its matrix products may round their inputs
        self._extent = max(offsets) + length
        self._fits_slack = length <= SLACK and (lengths is None or min(lengths) == length)
        self._rows = indices(np.arange(self.batch)[:, None])
        self._written: list[mx.array] = []
        self._rounded = False
        self._prepared: tuple[Script, list[mx.array], tuple] | None = None

    @property
    def replayable(self) -> bool:
        """Whether a trace can make its writes: it is short, unpadded, and takes no snapshot."""
        if self.store is None or self.length > MAX_TRACED_TOKENS or not self._fits_slack:
            return False
        return not self.closing(self.store.snapshot_interval).length

    def allow_int8(self, allowed: bool) -> "Step":
        """Sets `int8`, but never for decoding or verifying, however many sequences there are."""
        self.int8 = allowed and self.length > MAX_TRACED_TOKENS
        return self

    def prepare(self, script: Script) -> tuple[list[mx.array], tuple]:
        """Does the host's part of the step ahead of a replay, and returns its arrays and facts."""
        assert self.store is not None
        self._rounded = True
        for buffer in self.store.buffers.values():
            if isinstance(buffer, Tape):
                buffer.reserve(self._extent + buffer.per)
        if self._prepared is None or self._prepared[0] is not script:
            arrays: list[mx.array] = []
            self._prepared = script, arrays, self.follow(script, arrays)
        return self._prepared[1:]

    def note(self, script: Script) -> bool:
        self._prepared = None
        return super().note(script)

    @classmethod
    def traced(
        cls, script: Script, facts: tuple, arrays: list[mx.array], tokens: mx.array, store: Store
    ) -> "Step":
        """Stands for every step whose `prepare` gives these facts."""
        step = cls([0] * len(tokens), tokens.shape[1], tokens, store)
        del step.on_host, step.starts, step.ends
        step._rounded, step._extent = True, 0
        return step.restore(script, facts, iter(arrays))

    @property
    def token_ids(self) -> mx.array:
        if self.tokens is None:
            raise InputError("hash layers route by token id: pass the ids with the embeddings")
        return self.tokens

    def part(self, span: slice) -> "Step":
        """The step for some of this one's positions, which have no padding."""
        offsets = (self.starts[:, 0] + span.start).tolist()
        part = Step(offsets, span.stop - span.start, self.token_ids[:, span], self.store)
        return part.allow_int8(self.int8)

    def closing(self, ratio: int) -> Positions:
        """The first positions of the groups of `ratio` tokens that this step completes.

        Rows that complete fewer than others get later groups, which nothing sees until they are
        written again.
        """

        def derive(at: Step) -> Positions:
            done = at.starts // ratio
            return Positions((done + np.arange((at.ends // ratio - done).max())) * ratio)

        return self.derived(("closing", ratio), derive)

    def tape(self, name: str, new: mx.array, ratio: int = 1, *, packable: bool) -> Entries:
        """Appends an entry for each of `closing(ratio)`, and returns all entries so far."""

        visible = self.derived(
            ("visible", ratio), lambda at: indices(np.minimum(at.on_host + 1, at.ends) // ratio)
        )
        if self.store is None:
            return Entries(Packed.dense(new), visible, self._entries(ratio))
        tape = self.store.tape(name, new, ratio, 1, packable)
        if new.shape[1]:
            tape.reserve(self._extent + ratio)
            due = self.closing(ratio)
            tape.write(
                due.derived("slots", lambda at: indices(at.on_host[..., None] // ratio)), new
            )
        self._written += tape.parts
        if not self._rounded:
            return Entries(tape.matrix, visible, self._entries(ratio))
        rounded = self.derived(("entries", ratio), lambda at: capacity_for(at._entries(ratio) - 1))
        return Entries(tape.matrix, visible, min(rounded, tape.parts[0].shape[1]))

    def _entries(self, ratio: int) -> int:
        return int(self.ends.max()) // ratio

    def ring(self, name: str, new: mx.array, history: int, *, snapshot: int) -> mx.array:
        """A ring that holds the `new` rows and the `history` positions before them.

        To resume at a snapshot, the `snapshot` positions before it are enough.
        """
        if self.store is None:
            return new
        return self._append(self.store, name, NewRows(new), history, snapshot)

    def read_ring(
        self,
        name: str,
        new: mx.array,
        read: Callable[[mx.array, Write | None], tuple[mx.array, T]],
        history: int,
        *,
        snapshot: int,
    ) -> T:
        """`ring`, for an op that reads it at once. `read` returns the ring and the op's result.

        A small ring comes with its write, for the op to do, which saves waiting for that launch.
        """
        if self.store is not None and self._fits_slack:
            ring = self.store.ring(name, new, history + SLACK)
            if ring.parts[0].nbytes <= MAX_SPLICED_BYTES:
                written, result = read(ring.parts[0], (new, self._slots(ring.size)))
                ring.parts = [written]
                self._note_write(self.store, name, written, snapshot)
                return result
        return read(self.ring(name, new, history, snapshot=snapshot), None)[1]

    def window(self, name: str, new: NewRows, history: int) -> mx.array:
        """`ring`, for KV that is still to be normed and rotated. One launch can do all three."""
        if self.store is None:
            return self.ring(name, new.values(), history, snapshot=history)
        return self._append(self.store, name, new, history, history)

    def _append(
        self, store: Store, name: str, new: NewRows, history: int, snapshot: int
    ) -> mx.array:
        ring = store.ring(name, new.x, history + SLACK)
        if self._fits_slack:
            self._write_in_slack(ring, new)
            readable = ring.parts[0]
        else:
            (old,), size, ends = ring.parts, ring.size, self.starts + self.length
            ring.parts = [splice(old, new, self._sources(size, self.ends, size))]
            readable = splice(old, new, self._sources(size, ends, history + self.length))
        self._note_write(store, name, readable, snapshot)
        return readable

    def _note_write(self, store: Store, name: str, readable: mx.array, snapshot: int) -> None:
        """Notes that a ring was written, and takes the snapshots that are due."""
        self._written += store.buffers[name].parts
        if snapshot:
            self._take_snapshots(store, name, readable, snapshot)

    def _write_in_slack(self, ring: Ring, new: NewRows) -> None:
        """Writes in place, unless the launch that norms the rows can copy a small ring as well."""
        (old,), size = ring.parts, ring.size
        if new.norm is not None and old.nbytes <= MAX_SPLICED_BYTES:
            sources = self.derived(("sources", size), lambda at: at._sources(size, at.ends, size))
            if splice.launches(old, new, sources):
                ring.parts = [splice(old, new, sources)]
                return
        ring.write(self._slots(size), new.values())

    def _slots(self, size: int) -> mx.array:
        return self.derived(("slots", size), lambda at: indices(at.on_host[..., None] % size))

    def previous(self, ring: mx.array) -> mx.array:
        """The row of `ring` one position before each token."""
        size = ring.shape[1]
        slots = self.derived(("previous", size), lambda at: indices((at.on_host - 1) % size))
        return ring[self._rows, slots]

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
            tape.parts[0][batch, indices(slots)] = ring[batch, indices(held)]
        if snapshots := store.buffers.get(name + SNAPSHOTS):
            self._written += snapshots.parts

    @property
    def has_writes(self) -> bool:
        """Whether `after_writes` has anything to wait for."""
        return bool(self._written)

    def after_writes(self, array: mx.array) -> mx.array:
        """`array`, made to wait for the writes since the last call of this.

        While decoding only logits are evaluated, and a write that nothing reads would grow the
        graph until Metal runs out of buffers. Tying each layer's writes to that layer, rather than
        all to the logits, lets go of them before the next step wants to write in place.
        """
        written, self._written = self._written, []
        return mx.depends([array], written)[0] if written else array
