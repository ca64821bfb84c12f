"""Steps a model at real size without computing anything."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import mlx.core as mx

from .launches import Launches, count_launches
from .placeholders import at_true_cost, blank
from .tape import Node, record

# Compressed entries close every fourth token, so means are over four.
TOKENS = 4
TIMED_RUNS = 50  # the first five make our traces, and a shared machine is seldom at its best


class Session:
    """`forward(ids)` returns logits and updates `cache`. Use it inside `as_on_a_gpu()`."""

    def __init__(self, forward: Callable[[mx.array], mx.array], model: Any, cache: Any) -> None:
        self.forward, self.model, self.cache = forward, model, cache
        self._earlier = mx.array(0)
        _forget_history(arrays_in(model))

    def advance(self, batch: int, length: int) -> None:
        """A step that is not counted."""
        self._finish(self._step(batch, length))
        _forget_history(arrays_in(self.model))

    def launches(self, batch: int, length: int = 1) -> Launches:
        results = self._step(batch, length)
        launches = count_launches(results, self._earlier)
        self._finish(results)
        return launches

    def launches_per_token(self, batch: int) -> Launches:
        steps = [self.launches(batch) for _ in range(TOKENS)]
        totals = sum((step.by_name for step in steps), Counter())
        mean = Counter({name: count / TOKENS for name, count in totals.items()})
        return Launches(mean, sum(step.chain for step in steps) / TOKENS)

    def host_seconds(self, batch: int) -> float:
        """CPU time to build one token's graph: the best of `TIMED_RUNS` runs of four tokens."""

        def token() -> float:
            ids = _ids(batch, 1)
            start = time.thread_time()
            logits = self.forward(ids)
            seconds = time.thread_time() - start
            self._finish([logits, *arrays_in(self.cache)])
            return seconds

        runs = (sum(token() for _ in range(TOKENS)) / TOKENS for _ in range(TIMED_RUNS))
        replays = getattr(self.model, "replays", None)
        if replays is None:
            return at_true_cost(lambda: min(runs))
        with patch.object(self.model, "replays", type(replays)()):  # its traces hold placeholders
            return at_true_cost(lambda: min(runs))

    def tape(
        self, batch: int, length: int = 1, logits: bool = False, waits: bool = False
    ) -> list[Node]:
        weights, cache = arrays_in(self.model), arrays_in(self.cache)

        def step(*traced: mx.array) -> list[mx.array]:
            for array, tracer in zip(weights + cache, traced, strict=True):
                _overwrite(array, tracer)
            return self._step(batch, length, logits)

        kinds = ["weight"] * len(weights) + ["cache"] * len(cache)
        try:
            return record(step, [mx.zeros(x.shape, x.dtype) for x in weights + cache], kinds, waits)
        finally:
            _forget_history(arrays_in([self.model, self.cache]))

    def _step(self, batch: int, length: int, logits: bool = False) -> list[mx.array]:
        """What is evaluated: of a prompt's chunk only the cache, unless `logits` are wanted."""
        output = self.forward(_ids(batch, length))
        return [output] * (logits or length == 1) + arrays_in(self.cache)

    def _finish(self, results: list[mx.array]) -> None:
        self._earlier = mx.depends([mx.array(0)], results)[0]
        _forget_history(arrays_in(self.cache))


def arrays_in(root: Any) -> list[mx.array]:
    """The weights or cache that containers and attributes lead to."""
    seen: set[int] = set()

    def walk(item: Any) -> Iterator[mx.array]:
        if id(item) in seen or isinstance(item, type):
            return
        seen.add(id(item))
        if isinstance(item, mx.array) and not _is_bookkeeping(item):
            yield item
        if isinstance(item, dict | list | tuple):
            for child in item.values() if isinstance(item, dict) else item:
                yield from walk(child)
        for child in getattr(item, "__dict__", {}).values():
            yield from walk(child)

    return list(walk(root))


def _is_bookkeeping(array: mx.array) -> bool:
    """A few integers are ids or offsets, which a model may want to read on the host."""
    return array.size <= (64 if mx.issubdtype(array.dtype, mx.integer) else 0)


def _ids(batch: int, length: int) -> mx.array:
    return mx.array([[1] * length] * batch, mx.uint32)


def _forget_history(arrays: list[mx.array]) -> None:
    """As evaluating them would."""
    for array in arrays:
        _overwrite(array, blank(array.shape, array.dtype))


def _overwrite(array: mx.array, replacement: mx.array) -> None:
    """Assigning to all of an array makes it the other array, with none of its own history."""
    mx.array.__setitem__(array, ..., replacement)  # a loaded parameter would count it as an edit
