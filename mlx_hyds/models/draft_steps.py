"""The steps that drafters run on. None of them writes to the cache."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_hyds.cache.buffers import Tape, capacity_for
from mlx_hyds.cache.positions import Positions, Rope, indices
from mlx_hyds.cache.step import Step, Store
from mlx_hyds.checkpoint.formats import Packed
from mlx_hyds.ops.attend import Entries


class Proposal(Step):
    """The positions that a drafter runs, starting with those of `tokens` [B, 1].

    Drafts may be queued before the last round's result is known. `offsets` then holds each position
    that a row may start at, and `outcome` [B], which is on the GPU, indexes the true ones.
    """

    def __init__(
        self,
        offsets: Sequence[int],
        length: int,
        tokens: mx.array,
        store: Store,
        outcome: mx.array | None = None,
    ) -> None:
        super().__init__(offsets, length, tokens, store)
        self.outcome, self.batch, self._rows = outcome, len(tokens), self._rows[: len(tokens)]

    def derived(self, key: Hashable, derive: Callable[[Any], Any]) -> Any:
        known = key in self._values
        value = super().derived(key, derive)
        if not known and self.outcome is not None and isinstance(value, mx.array):
            value = self._values[key] = value[self.outcome]
        return value

    def buffer(self, name: str) -> mx.array:
        assert self.store is not None
        return self.store.buffers[name].parts[0]


class DraftStep(Step):
    """Draft number `depth` of an MTP layer. It reads the cache from position 1 up to the round's.

    The round's own rows are kept apart, in `drafted`. The draft before is still reading the
    cache, so to write there MLX would copy the whole buffer.
    """

    def __init__(self, proposal: Proposal, depth: int, drafted: dict[str, mx.array]) -> None:
        super().__init__([0] * proposal.batch, 1)
        self.proposal, self.own, self.drafted = proposal, slice(depth, depth + 1), drafted
        # The number of rows in `drafted` once this draft's is added, and the index of that one.
        self.count, self.last = self._for_each_row(depth + 1), self._for_each_row(depth)

    def _for_each_row(self, number: int) -> mx.array:
        return indices(np.full((self.batch, 1), number))

    def rotation(self, rope: Rope) -> mx.array:
        return self.proposal.rotation(rope)[:, self.own]

    def _keep(self, name: str, new: mx.array) -> mx.array:
        earlier = self.drafted.get(name)
        self.drafted[name] = new if earlier is None else mx.concatenate([earlier, new], axis=1)
        return self.drafted[name]

    def ring(self, name: str, new: mx.array, history: int, *, snapshot: int) -> mx.array:
        """Keeps `new`, and returns this round's rows [B, depth + 1, D]. `latest` has the rest."""
        return self._keep(name, new)

    def latest(self, name: str, size: int) -> Entries:
        """The rows of the cache's ring that are among the last `size` positions."""
        ring = self.proposal.buffer(name)
        rows = ring.shape[1]

        def slots(at: Step) -> mx.array:
            positions = at.on_host[..., None] + np.arange(1 - size, 1)
            cached = (positions > 0) & (positions < at.starts[..., None])
            return indices(np.where(cached, positions % rows, -1))

        chosen = self.proposal.derived(("latest", size, rows), slots)[:, self.own]
        return Entries(Packed.dense(ring), self._for_each_row(rows), rows, chosen)

    def tape(self, name: str, new: mx.array, ratio: int = 1, *, packable: bool) -> Entries:
        """Keeps `new` in `drafted`, and returns the cache's entries, which do not include it.

        They do include position 0, which the caller must not choose: to slice that off a batch's
        buffer would copy it.
        """
        self._keep(name, new)
        assert self.proposal.store is not None
        tape = self.proposal.store.buffers[name]
        assert isinstance(tape, Tape)
        visible = self.proposal.derived("cached", lambda at: indices(at.starts))
        bound = self.proposal.derived("bound", lambda at: capacity_for(int(at.starts.max())))
        return Entries(tape.matrix, visible, min(bound, tape.parts[0].shape[1]))

    def all_cached(self, count: int) -> mx.array:
        """A choice [B, 1, count] of the cached positions from 1 on, which -1 fills."""

        def choice(at: Step) -> mx.array:
            positions = np.arange(1, count + 1)
            return indices(np.where(positions < at.starts[..., None], positions, -1))

        return self.proposal.derived(("all cached", count), choice)


class BlockStep(Step):
    """DSpark's step: blocks of `size` positions, laid end to end in `blocks` [B, n x size].

    `contexts` holds each stage's ring of keys from the trunk.
    """

    def __init__(self, blocks: Positions, size: int, contexts: dict[str, mx.array]) -> None:
        batch, length = blocks.batch, blocks.length
        super().__init__([0] * batch, length)
        self.blocks, self.contexts = blocks, contexts
        self.before = blocks.derived(
            ("before", size), lambda at: indices(at.on_host[:, ::size].repeat(size, axis=1) - 1)
        )
        self.everything = indices(np.full((batch, length), length))
        own = np.arange(length).reshape(1, -1, size).repeat(size, axis=1)
        self.own = indices(own.repeat(batch, axis=0)) if length > size else None

    def rotation(self, rope: Rope) -> mx.array:
        return self.blocks.rotation(rope)


class TeacherForcedStep(Step):
    """Whole sequences for an MTP layer in training or calibration, without a cache.

    Position 0 has no features before it, so its row is never seen.
    """

    @cached_property
    def positions(self) -> mx.array:
        return indices(self.on_host - 1)

    def ring(self, name: str, new: mx.array, history: int, *, snapshot: int) -> mx.array:
        return mx.roll(new, -1, axis=1)

    def tape(self, name: str, new: mx.array, ratio: int = 1, *, packable: bool) -> Entries:
        return Entries(Packed.dense(new[:, 1:]), indices(self.on_host), self.length - 1)
