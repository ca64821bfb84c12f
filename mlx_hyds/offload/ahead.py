"""Decodes with the GPU a block ahead of the host, on the bet that no expert is absent.

The GPU looks each expert up in a table, and leaves an absent one out. The host queues block n + 1
before it looks at what block n chose, so while the bet holds the GPU never waits. If it is lost:

    host    looks at n | starts the reads | looks at n + 1 | starts guesses | queues both again
    GPU     block n + 1, which lacks an expert of n ........                  n's experts, n + 1
    disk               | n's absent experts ................| n + 1's ..................

What runs again is the resident model's kernels on all of the experts, so the bits never depend on
what the pool held. The discarded block is not all waste: it had most of its true input, so its
router's choice is the guess of what to read next.
"""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_hyds.models.network import Passed
from mlx_hyds.offload.streaming import Routed
from mlx_hyds.offload.variants import Tuner, nudge_gpu


class Attempt(NamedTuple):
    """A block's output, which is right if none of its experts turns out to be absent."""

    passed: Passed
    routed: Routed | None  # None for a dense layer
    doubtful: bool  # experts of its layer were still being read, so no block is built on it yet


Build = Callable[[int, Passed], tuple[Passed, Routed | None]]


class Run:
    """One step's way through `count` blocks. `build(n, passed)` makes the graph of block n."""

    def __init__(self, build: Build, count: int, tuner: Tuner) -> None:
        self._build, self._count, self._tuner, self._variant = build, count, tuner, tuner.variant
        self._absent = 0
        self._guessed: set[int] = set()  # the pool's numbers of those read for the next layer

    def outputs(self, passed: Passed, tokens: mx.array) -> Iterator[Passed]:
        """Each block's true output, for the input of the first."""
        current, start = self._start(0, passed), 0.0
        for number in range(1, self._count + 1):
            assert current is not None
            passed, routed, doubtful = current
            if routed and routed.moe.hash_layers:
                self._absent += routed.moe.hash_layers.prefetch(tokens)
                doubtful = routed.moe.pool.collect(routed.moe.layer)
            following = None if doubtful else self._start(number, passed)
            if routed and (needed := self._look(routed)) is not None:
                if following and following.routed:
                    same_pool = following.routed.moe.pool is routed.moe.pool
                    self._guess(following.routed, keep=needed if same_pool else ())
                passed, following = (passed[0].add(self._again(routed, needed)), passed[1]), None
            current = following or self._start(number, passed)
            start = start or time.perf_counter()  # by now the GPU has finished the step before
            yield passed
        self._tuner.timed(tokens.size, self._absent, time.perf_counter() - start)

    def _start(self, number: int, passed: Passed) -> Attempt | None:
        """Builds and queues a block, if there is one of this `number`."""
        if number == self._count:
            return None
        passed, routed = self._build(number, passed)
        output = passed[0].branch
        assert output is not None
        if routed is None:
            mx.async_eval(output)
            return Attempt(passed, None, False)
        doubtful = routed.moe.pool.collect(routed.moe.layer)
        routed.moe.pool.queue_ahead(routed.moe.layer, output)
        return Attempt(passed, routed, doubtful)

    def _look(self, routed: Routed) -> np.ndarray | None:
        """Waits for a layer. If it lacked any experts, starts to read them, and returns all."""
        pool, layer = routed.moe.pool, routed.moe.layer
        pool.wait_for(layer)
        chosen, misses = _rows(routed.experts), pool.residency.misses
        needed = pool.request(layer, chosen)
        self._absent += pool.residency.misses - misses
        if self._guessed:
            self._absent += len(self._guessed.intersection(needed.tolist()))
            self._guessed.clear()
        found = np.count_nonzero(np.asarray(routed.slots) >= 0)
        return needed if found < np.count_nonzero(chosen >= 0) else None

    def _again(self, routed: Routed, needed: np.ndarray) -> mx.array:
        """Queues a layer's experts again, once all are read."""
        pool = routed.moe.pool
        pool.receive(needed, nudge_gpu if self._variant.keeps_clock else None)
        pool.queue(output := routed.again(pool.slots_of(routed.moe.layer, _rows(routed.experts))))
        return output

    def _guess(self, routed: Routed, keep: np.ndarray | tuple) -> None:
        """Reads what a discarded layer liked best, behind the reads that are certain."""
        pool, layer = routed.moe.pool, routed.moe.layer
        pool.wait_for(layer)  # in any case, or its second run would have to copy the cache
        best = _rows(routed.experts)[:, : self._variant.guesses].T.ravel().tolist()
        if distinct := [expert for expert in dict.fromkeys(best) if expert >= 0]:
            numbers = np.array(distinct) + layer * pool.per_layer
            self._guessed = set(pool.prefetch(numbers, keep).tolist())


def _rows(experts: mx.array) -> np.ndarray:
    return np.asarray(experts).reshape(-1, experts.shape[-1])
