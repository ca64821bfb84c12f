"""Times an op as a model would run it: on cold weights, and each call after the one before."""

import copy
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_hyds.ops.project import Float32
from mlx_hyds.ops.runtime.agreement import arrays_in
from mlx_hyds.ops.runtime.examples import Example
from mlx_hyds.ops.runtime.linears import MAX_ROWS
from mlx_hyds.ops.runtime.slices import on_bulky
from mlx_hyds.tuning.jobs import Job

Clock = Callable[[], float]

CACHE_BYTES = 2**28  # more than any Mac's caches hold
DECODE_CALLS, PREFILL_CALLS = 16, 2  # in a chain: enough to outlast the wait for the GPU
MAX_COPIED_BYTES = 2**30  # for one chain
ROUNDS = 5  # the best counts, so the first may spend its time compiling
RESOLUTION = 1e-6  # seconds: no launch is quicker, so less than this is noise


class Timer:
    """Times a job's calls in a chain, each on its own copy of its weights and cache."""

    def __init__(self, job: Job, clock: Clock) -> None:
        self._clock, self._calls, copied = clock, [], 0
        count = DECODE_CALLS if job.rows <= MAX_ROWS else PREFILL_CALLS
        for call in islice(cycle(job.calls), count):
            if copied < MAX_COPIED_BYTES:
                twin, arrays = _copy(call)
                self._calls.append(twin)
                copied += sum(array.nbytes for array in arrays)
        self._ballast = mx.contiguous(mx.ones((CACHE_BYTES // 4096, 1024)))
        mx.eval(self._ballast)
        # An op that does nothing still pays for the chain's links and for the wait.
        self._overhead = min(self._chain(lambda first, *_, **__: first) for _ in range(ROUNDS))

    def seconds(self, run: Callable[..., Any]) -> float:
        """The time for one call of `run`. Building the graph is left out, as a trace spares it."""
        return max(self._chain(run) - self._overhead, RESOLUTION)

    def _chain(self, run: Callable[..., Any]) -> float:
        mx.eval(self._ballast.sum(axis=1))  # drives the last chain's weights out of the caches
        results: list[Any] = []
        early: list[float] = []  # a bulky definition computes while it is built
        with on_bulky(lambda: early.append(self._clock())):
            for call in self._calls:
                first, *rest = call.args
                results.append(run(_after(results[-1:], first), *rest, **call.kwargs))
        began = early[0] if early else self._clock()
        mx.eval(results)
        return (self._clock() - began) / len(results)


def map_arrays(value: Any, change: Callable[[mx.array], mx.array]) -> Any:
    """A copy of an op's arguments or results, with `change` applied to every array in them."""
    if isinstance(value, mx.array):
        return change(value)
    if isinstance(value, Float32):
        return Float32(*map_arrays(value.linears, change))
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(map_arrays(x, change) for x in value)
    if isinstance(value, dict):  # as modules are
        value = copy.copy(value)
        dict.update(value, {name: map_arrays(x, change) for name, x in value.items()})
    return value


def _copy(call: Example) -> tuple[Example, list[mx.array]]:
    """The call with its arrays at new addresses, but for those too large to stay in a cache."""
    copies = []

    def move(array: mx.array) -> mx.array:
        if array.nbytes >= CACHE_BYTES:
            return array
        copies.append(mx.where(True, array, array))
        return copies[-1]

    args, kwargs = map_arrays((call.args, call.kwargs), move)
    mx.eval(copies)
    return Example(*args, **kwargs), copies


def _after(results: list[Any], argument: Any) -> Any:
    """`argument`, with its first array made to read from `results`.

    Metal overlaps launches unless one reads what the other writes, which `mx.depends` does not.
    """
    first = next(x for x in dict(tree_flatten(argument)).values() if isinstance(x, mx.array))
    source = next(iter(arrays_in(results)), first)
    value = source.reshape(-1).view(mx.uint8)[: first.itemsize].view(first.dtype)
    linked = mx.where(True, first, value)
    return map_arrays(argument, lambda array: linked if array is first else array)
