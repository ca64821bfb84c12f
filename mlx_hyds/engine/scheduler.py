"""Continuous batching: which requests run, in which batches, and which wait for memory.

Nothing here reads a clock to decide, so ranks that make the same calls stay in step.
"""

import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_hyds.cache import Cache
from mlx_hyds.cache.buffers import Packing
from mlx_hyds.engine.batch import Batch
from mlx_hyds.engine.chunks import ChunkSizes
from mlx_hyds.engine.disk_cache import DiskCache
from mlx_hyds.engine.generation import Generation
from mlx_hyds.engine.loan import Loan
from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.engine.prefill import MIN_BRANCH, SHORT_CHUNK, Prefill
from mlx_hyds.engine.prefix_cache import PrefixCache, shared_length
from mlx_hyds.parallel import ranks
from mlx_hyds.runtime.model import LoadedModel

MAX_RUNNING = 64
CHECK_INTERVAL = 32  # decoding passes between two checks of memory
HEADROOM = 512  # tokens that a running reply has room for, which outlast that interval


class Reuse(NamedTuple):
    """A cache that a prompt could start from. Nothing is copied until it is taken."""

    reusable: int  # the tokens that need no run
    shared: int  # as in `Hit`
    source: Callable[[], Cache]

    def take(self) -> Cache:
        """A one-row cache of the `reusable` tokens."""
        cache = self.source()
        cache.trim(cache.offset - self.shared)
        cache.rows[0].pending = 0  # prefill runs those, so that they are chunked and counted
        return cache


class Lead(NamedTuple):
    """A running prompt that a waiting one begins like, and the position that it waits for."""

    prefill: Prefill
    position: int

    @property
    def ready(self) -> bool:
        """Whether the cache can be copied, which it cannot in the middle of a chunk."""
        return not self.prefill.chunk and self.prefill.reached >= self.position


class Scheduler:
    """Takes generations from `waiting` through `prefills` to `batches`.

    Requests share one batch unless their lengths differ so much that it would not fit.
    """

    def __init__(
        self,
        model: LoadedModel,
        memory: MemoryBudget,
        packing: Packing | None = None,
        prefill_step_size: int | None = None,
        disk: DiskCache | None = None,
    ) -> None:
        self.model, self.memory, self.packing = model, memory, packing
        self.prefix_cache, self._disk = PrefixCache(memory), disk
        self.waiting: deque[Generation] = deque()
        self.prefills: list[Prefill] = []
        self.batches: list[Batch] = []
        self._chunks = ChunkSizes(model, prefill_step_size)
        self._loan = Loan(model, self._chunks)
        self._joining: list[Batch] = []  # those of `batches` that have just been prefilled
        self._following: dict[Generation, Lead] = {}  # of those `waiting`
        self._prefill_calls = self._decode_calls = 0
        self._changed = False  # whether a waiting request may have become able to start

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.prefills or self.batches)

    @property
    def may_admit(self) -> bool:
        return self._changed and bool(self.waiting)

    def add(self, generation: Generation) -> None:
        self.waiting.append(generation)
        self._changed = True

    def cancel(self, generation: Generation) -> None:
        """Ends a generation wherever it is. What was computed stays in the prefix cache."""
        generation.finish("interrupted")
        self._changed = True
        if generation in self.waiting:
            self.waiting.remove(generation)
            self._following.pop(generation, None)
        for each in self._running():
            if generation in _generations(each):
                with self._failure_boundary(each):
                    self._set_aside(each, [generation])
        with self._failure_boundary():
            self._loan.collect(refill=False)

    def admit(self) -> None:
        """Starts waiting requests, in the order they came, for as long as their caches fit."""
        if not self.may_admit:
            return
        self._changed = False
        for generation in list(self.waiting):
            if generation in self._following:
                continue
            running = sum(len(_generations(each)) for each in self._running())
            needed = self._needed() + self.memory.row_bytes(generation.length + 2 * HEADROOM)
            if running and (running >= MAX_RUNNING or needed > self.memory.cache_budget):
                break
            with self._failure_boundary(generation):
                self._start(generation)
        self._make_room()

    def prefill(self) -> None:
        """Runs a little of one prompt: the shortest, but every fourth time the oldest."""
        self._prefill_calls += 1
        prefill = self.prefills[0]
        if self._prefill_calls % 4:
            prefill = min(self.prefills, key=lambda each: each.left)
        with self._failure_boundary(prefill):
            if prefill.advance():
                self._begin_decoding(prefill)
        with self._failure_boundary():  # a read that fails here fails again when it is needed
            self._loan.collect()
        self._release_followers()

    def decode(self) -> None:
        """Gives each running reply a token or more."""
        self._decode_calls += 1
        if self._joining:
            self._join()
        for batch in list(self.batches):
            with self._failure_boundary(batch):
                batch.advance()
                self._retire_ended(batch)
        if self._decode_calls % CHECK_INTERVAL == 0:
            self._make_room()

    def flush(self) -> None:
        """Hands out the tokens of the steps in flight."""
        for batch in list(self.batches):
            with self._failure_boundary(batch):
                batch.flush()
                self._retire_ended(batch)

    def _running(self) -> list[Prefill | Batch]:
        return [*self.prefills, *self.batches]

    def _start(self, generation: Generation) -> None:
        tokens = generation.tokens()[: 0 if generation.needs_scores else -1]
        reuse = self._best_reuse(tokens)
        reusable, shared = (reuse.reusable, reuse.shared) if reuse else (0, 0)
        for other in self.prefills:
            position = min(shared_length(tokens, other.tokens), other.end)
            if position - reusable >= MIN_BRANCH:
                lead = Lead(other, other.branch_at(position))
                gain = lead.position - reusable
                wait = max(lead.position, other.reached) - other.cache.offset
                if gain >= MIN_BRANCH and wait <= 2 * gain and not lead.ready:
                    self._following[generation] = lead
                    return

        cache = reuse.take() if reuse and reusable else self._new_cache()
        self.waiting.remove(generation)
        self.prefills.append(
            Prefill(self.model, generation, cache, shared, self._chunk_size, self._disk)
        )
        generation.admitted = generation.admitted or time.perf_counter()

    def _release_followers(self) -> None:
        for generation, lead in list(self._following.items()):
            if lead.ready or lead.prefill not in self.prefills:
                del self._following[generation]
                self._changed = True

    def _best_reuse(self, tokens: np.ndarray) -> Reuse | None:
        """The best of the prefix cache and the running requests, if any begins like `tokens`."""
        offers = []
        if hit := self.prefix_cache.find(tokens):
            take = partial(self.prefix_cache.take, hit, len(tokens))
            offers.append(Reuse(hit.reusable, hit.shared, take))
        between_chunks = (each for each in self.prefills if not each.chunk)
        copyable: list[Prefill | Batch] = [*between_chunks, *self.batches]
        for running in copyable if len(tokens) >= MIN_BRANCH else ():
            cache = running.cache
            for row, generation in enumerate(_generations(running)):
                shared = shared_length(tokens[: cache.rows[row].length], generation.tokens())
                if shared >= MIN_BRANCH:
                    copy = partial(cache.select, [row])
                    offers.append(Reuse(cache.reusable(shared, row), shared, copy))
        return max(offers, key=lambda offer: (offer.reusable, offer.shared), default=None)

    def _new_cache(self) -> Cache:
        cache = self.model.new_cache()
        if self.packing is not None:
            cache.pack(self.packing)
        return cache

    def _chunk_size(self, prefill: Prefill) -> int:
        spare = self.memory.cache_budget - self._needed() - self.prefix_cache.nbytes
        return self._loan.chunk_size(prefill, prefill.cache.offset, prefill.left, spare)

    def _begin_decoding(self, prefill: Prefill) -> None:
        generation = prefill.generation
        if prefill.end - prefill.start > SHORT_CHUNK:
            mx.clear_cache()  # of buffers that are too large for decoding to reuse
        if generation.ended or not generation.remaining:
            generation.finish("length")
            self._set_aside(prefill, [generation])
            return
        batch = Batch(self.model, [generation], prefill.cache)
        self._replace(prefill, batch)
        if not generation.alone:
            self._joining.append(batch)

    def _join(self) -> None:
        """Puts newly prefilled requests into the first batch, as far as memory allows."""
        self.flush()
        joining, self._joining = self._joining, []
        members = [each for each in self.batches if not each.generations[0].alone][:1]
        if not members:
            return
        others = self._needed() - self._bytes(members[0])
        for batch in (each for each in joining if each in self.batches and each not in members):
            rows = sum(len(each.generations) for each in members) + 1
            longest = max(each.longest for each in (*members, batch)) + 2 * HEADROOM
            joined = self.memory.batch_bytes(rows, longest)
            if others - self._bytes(batch) + joined <= self.memory.cache_budget:
                members.append(batch)
                others -= self._bytes(batch)
        if len(members) > 1:
            with self._failure_boundary(*members):
                apart = [each for each in self.batches if each not in members]
                self.batches = [Batch.joined(members), *apart]
            self._make_room()

    def _bytes(self, running: Prefill | Batch) -> int:
        if isinstance(running, Batch):
            return self.memory.batch_bytes(len(running.generations), running.longest + HEADROOM)
        cache = self.memory.row_bytes(running.generation.length + HEADROOM)
        borrows = running is self._loan.borrower
        return cache + (0 if borrows else self._chunks.extra_bytes(running.chunk))

    def _needed(self) -> int:
        return sum(map(self._bytes, self._running()))

    def _make_room(self) -> None:
        """Keeps all caches within the budget as replies grow.

        The prefix cache gives way first. Then batches are split, which frees their padding. Last,
        the newest reply is paused, to continue when the others leave it room.
        """
        if self._needed() > self.memory.cache_budget:
            self.flush()  # which may end a reply, and so be enough
        while (over := self._needed() - self.memory.cache_budget) > 0 and self.batches:
            self.prefix_cache.shrink(0)
            if wide := next((each for each in self.batches if len(each.generations) > 1), None):
                with self._failure_boundary(wide):
                    self._replace(wide, *(wide.part([n]) for n in range(len(wide.generations))))
            elif len(self._running()) > 1:
                newest = max(self._running(), key=lambda x: _generations(x)[0].admitted or 0)
                with self._failure_boundary(newest):
                    self._set_aside(newest, _generations(newest))
                    self.waiting.extendleft(_generations(newest))
            else:
                break
        self.prefix_cache.shrink(-over, spare=int(not self._running()))

    def _retire_ended(self, batch: Batch) -> None:
        if any(each.ended for each in batch.generations):
            self._set_aside(batch, [])

    def _set_aside(self, running: Prefill | Batch, leaving: list[Generation]) -> None:
        """Moves the caches of those `leaving`, and of all that have ended, to the prefix cache."""
        if isinstance(running, Prefill):
            running.stop()
            self._replace(running)
            caches = [(running.generation, running.cache)]
        else:
            running.flush()
            rows = list(enumerate(running.generations))
            gone = {row: each for row, each in rows if each.ended or each in leaving}
            caches = [(each, running.part([row]).cache) for row, each in gone.items()]
            staying = [row for row, _ in rows if row not in gone]
            self._replace(running, *([running.part(staying)] if staying else []))
        for generation, cache in caches:
            if not generation.faulty:
                tokens = generation.tokens()[: cache.offset]
                self.prefix_cache.keep(tokens, cache, generation.statistics.prompt_tokens)
        free = self.memory.cache_budget - self._needed()
        self.prefix_cache.shrink(free, spare=int(not self._running()))

    def _replace(self, old: Prefill | Batch, *new: Batch) -> None:
        self._changed = True
        if isinstance(old, Prefill):
            self.prefills.remove(old)
            self._loan.release(old)
            self._release_followers()
            self.batches += new
        else:
            place = self.batches.index(old)
            self.batches[place : place + 1] = new

    @contextmanager
    def _failure_boundary(self, *at_risk: Generation | Prefill | Batch) -> Iterator[None]:
        """Confines an exception to the request that caused it.

        The cache is dropped. If several requests shared it, each starts again in a batch of its
        own, where only the culprit fails.
        """
        try:
            yield
        except Exception as error:
            if ranks.is_distributed():
                raise  # the other ranks may not have seen it
            # As text, since the frames would keep the dropped caches alive.
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
            error.__traceback__ = None
            for each in at_risk:
                if isinstance(each, Generation):
                    if each in self.waiting:
                        self.waiting.remove(each)
                elif each in self._running():
                    self._replace(each)
            suspects = [generation for each in at_risk for generation in _generations(each)]
            generations = [each for each in suspects if not each.ended]
            if len(suspects) > 1:
                for generation in generations:
                    generation.alone = True
                self.waiting.extendleft(reversed(generations))
            elif generations:
                generations[0].fail(error)


def _generations(of: Generation | Prefill | Batch) -> list[Generation]:
    if isinstance(of, Batch):
        return of.generations
    return [of.generation if isinstance(of, Prefill) else of]
