"""Decodes with the GPU a layer ahead of the host, on the bet that no expert is absent.

The GPU looks each chosen expert up in a table, and leaves an absent one out. The host queues all
up to router n + 1 before it looks at what router n chose, so while the bet holds the GPU never
waits. If it is lost:

    host    looks at n, starts reads | looks at n + 1, starts guesses | queues it again
    GPU     n's held experts, on to router n + 1                        all n's, on to router n + 1
    disk                    n's absent experts ...................... | guesses for n + 1 .......

What runs again is the resident model's kernels on all of the experts, so the bits never depend on
what the pool held. The discarded work is not all waste: router n + 1 had most of its true input,
so its choice is the guess of what to read next.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_hyds.models.network import Passed
from mlx_hyds.offload.streaming import Routed, StreamedMoE
from mlx_hyds.offload.variants import Tuner, nudge_gpu

Build = Callable[[int, Passed], tuple[Passed, Routed | None]]  # makes the graph of a block


class Attempt(NamedTuple):
    """A block that is queued as far as its router. Its output is right if no expert is absent."""

    passed: Passed
    routed: Routed | None  # None for a dense layer
    doubtful: bool = False  # whether experts of its layer were still being read


class Run:
    """One step's way through the blocks, of which `layers` has the experts. A dense one is None."""

    def __init__(self, build: Build, layers: Sequence[StreamedMoE | None], tuner: Tuner) -> None:
        self._build, self._layers, self._tuner, self._variant = build, layers, tuner, tuner.variant
        self._absent = 0  # the experts that it has needed from the disk
        self._guessed: set[int] = set()  # the pool's numbers of those read for the next layer

    def outputs(self, passed: Passed, tokens: mx.array) -> Iterator[Passed]:
        """Each block's true output, for the input of the first."""
        np.asarray(tokens)  # waits for the step before, which is no part of this one's time
        start = time.perf_counter()
        if (first := self._layers[0]) and first.hash_layers:
            self._absent += first.hash_layers.prefetch(tokens)
        before, current = None, self._start(0, Attempt(passed, None))
        for number in range(1, len(self._layers) + 1):
            assert current is not None
            # A bet that guessed reads will lose still pays, with the guesses for the next layer.
            bet = not current.doubtful or self._guessed
            following = self._start(number, current) if bet else None
            if current.routed and (needed := self._look(current.routed, before)) is not None:
                current, following = self._mend(current, needed, following), None
            following = following or self._start(number, current)
            if following is None and current.routed:
                current.routed.pool.queue(_output(current))
            yield current.passed
            before, current = current.routed, following
        self._tuner.timed(tokens.size, self._absent, time.perf_counter() - start)

    def _start(self, number: int, before: Attempt) -> Attempt | None:
        """Queues the experts of the block `before`, and block `number` as far as its router."""
        if number == len(self._layers):
            return None
        moe = self._layers[number]
        doubtful = moe is not None and moe.pool.collect(moe.layer)
        passed, routed = self._build(number, before.passed)
        attempt = Attempt(passed, routed, doubtful)
        end = routed.slots if routed else _output(attempt)
        if before.routed:
            before.routed.pool.queue_ahead(before.routed.layer, end)
        else:
            mx.async_eval(end)
        return attempt

    def _look(self, routed: Routed, before: Routed | None) -> np.ndarray | None:
        """Waits for a router. If it chose absent experts, starts to read them, and returns all."""
        pool, slots = routed.pool, routed.found()
        if before:
            before.pool.wait_for(before.layer)
        guessed, self._guessed = self._guessed, set()
        if not guessed and -1 not in slots:
            pool.note_hits(slots)
            return None
        chosen, misses = routed.chosen(), pool.residency.misses
        needed = pool.request(routed.layer, chosen)
        self._absent += pool.residency.misses - misses + len(guessed.intersection(needed.tolist()))
        return needed if slots.count(-1) > np.count_nonzero(chosen < 0) else None

    def _mend(self, lacking: Attempt, needed: np.ndarray, discarded: Attempt | None) -> Attempt:
        """Queues a block's experts again, once all that are `needed` have been read."""
        (streams, chosen), routed, _ = lacking
        assert routed is not None
        pool = routed.pool
        if self._variant.guesses and discarded and (early := discarded.routed):
            pool.wait_for(routed.layer)
            self._guess(early, keep=needed if early.pool is pool else needed[:0])
        pool.receive(needed, nudge_gpu if self._variant.keeps_clock else None)
        pool.queue(output := routed.again())
        pool.wait_for(routed.layer)  # or the next block, run again, would have to copy its cache
        return Attempt((streams.add(output), chosen), routed)

    def _guess(self, early: Routed, keep: np.ndarray) -> None:
        """Reads what a discarded router liked best, behind the reads that are certain."""
        best = early.chosen()[:, : self._variant.guesses].T.ravel().tolist()
        distinct = np.array([expert for expert in dict.fromkeys(best) if expert >= 0], int)
        numbers = distinct + early.layer * early.pool.per_layer
        self._guessed = set(early.pool.prefetch(numbers, keep).tolist())


def _output(attempt: Attempt) -> mx.array:
    (streams, _), *_ = attempt
    assert streams.branch is not None
    return streams.branch
