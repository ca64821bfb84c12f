"""Runs an op a slice at a time, to bound its scratch or a launch's duration.

MLX may schedule independent work side by side, and work that does not depend on the activations
at the very start of a step, for all layers at once. So each slice is made to wait for the last.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from mlx_hyds.ops.runtime.dispatch import lazily_plain, plain
from mlx_hyds.ops.runtime.kernel import ceil_div

MAX_SCRATCH_ELEMENTS = 2**26
# macOS pre-empts a launch that holds the GPU for long. This is about 60 ms on an M3 Ultra.
MAX_LAUNCH_FLOPS = 2**40
# A call with more scratch than this is bulky: one for each layer is too much to hold at once.
BULKY_ELEMENTS = 2**23
EVERYTHING = slice(None)

_listeners: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("listeners", default=())
_sketching: ContextVar[bool] = ContextVar("sketching", default=False)


@contextmanager
def on_bulky(listener: Callable[[], None]) -> Iterator[None]:
    """Calls `listener` whenever a bulky call is built inside the block."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def report_bulky() -> None:
    for listener in _listeners.get():
        listener()


@contextmanager
def sketching() -> Iterator[None]:
    """A `plain` block for a graph that is never evaluated. It skips slicing, to be built sooner."""
    token = _sketching.set(True)
    try:
        with plain():
            yield
    finally:
        _sketching.reset(token)


def wait_for(arrays: Any) -> None:
    """Lets the GPU catch up, which frees the temporaries of up to 11 command buffers.

    It does nothing inside a trace, or inside `plain`, whose caller may want no values.
    """
    if not lazily_plain():
        with suppress(ValueError):
            mx.eval(arrays)


def slice_seq(queries: slice, x: mx.array) -> mx.array:
    """`x[:, queries]`. A decode step is one slice, and is spared the host time of indexing."""
    return x if queries is EVERYTHING else x[:, queries]


def in_slices(
    work: Callable[[mx.array, slice], mx.array], q: mx.array, *, scratch: int = 1, flops: int = 1
) -> mx.array:
    """Concatenates `work(q[:, queries], queries)` over slices of axis 1 that stay in both bounds.

    `scratch` and `flops` are what one query costs: elements of temporaries, and arithmetic.
    """
    batch, count = q.shape[:2]
    if batch * count * scratch > BULKY_ELEMENTS:
        report_bulky()
    size = max(1, min(MAX_SCRATCH_ELEMENTS // scratch, MAX_LAUNCH_FLOPS // flops) // batch)
    if count <= size:
        return work(q, EVERYTHING)
    size = ceil_div(count, ceil_div(count, size))  # even slices, so that the last is no stub
    results: list[mx.array] = []
    for start in range(0, count, size):
        queries = slice(start, start + size)
        (part,) = mx.depends([q[:, queries]], results[-1:]) if results else [q[:, queries]]
        results.append(work(part, queries))
    return mx.concatenate(results, axis=1)


def in_plain_slices(
    work: Callable[..., mx.array],
    x: mx.array,
    *shared: Any,
    scratch: int,
    axis: int = 1,
    lazy: bool = False,
) -> mx.array:
    """`in_slices` for a definition: joins `work(x[:, span], span, *shared)` along `axis`.

    `scratch` is the elements of temporaries for one index of x's axis 1. `shared` may nest arrays
    in tuples, and must hold every other array that is large or may need a gradient.

    The host waits between slices, unless the result is `lazy` because nobody may want it. Inside
    `plain`, a gradient computes each slice again instead of keeping its temporaries.
    """
    if _sketching.get():
        return work(x, EVERYTHING, *shared)
    count = x.shape[1]
    if count * scratch > BULKY_ELEMENTS:
        report_bulky()
    # A power of two suits the tiles of MLX's matmuls, and its pool of buffers.
    size = 1 << max((MAX_SCRATCH_ELEMENTS // scratch).bit_length() - 1, 0)
    spans = [slice(start, start + size) for start in range(0, count, size)]

    def run(span: slice, *arrays: mx.array) -> mx.array:
        # MLX refuses to differentiate an index, even one that only waits for a float.
        fresh = (each if _is_float(each) else mx.stop_gradient(each) for each in arrays)
        part, *filled = tree_map(lambda old: next(fresh) if _is_array(old) else old, (x, *shared))
        return work(part, span, *filled)

    def forward(x: mx.array, *arrays: mx.array) -> mx.array:
        results: list[mx.array] = []
        for span in spans:
            earlier = results[-1:] or arrays
            if len(spans) > 1 and not lazy:
                wait_for(earlier)
            results.append(run(span, *mx.depends([x[:, span], *arrays], earlier)))
        return mx.concatenate(results, axis=axis)

    def backward(primals: Any, cotangent: mx.array, _: mx.array) -> list[mx.array]:
        x, *arrays = _arrays_in(primals)
        parts, totals, done = [], [mx.zeros_like(array) for array in arrays], [cotangent]
        pieces = mx.split(cotangent, [span.start for span in spans[1:]], axis=axis)
        for span, piece in zip(spans, pieces, strict=True):
            inputs = mx.depends([x[:, span], *arrays], done)
            part, *more = mx.vjp(partial(run, span), inputs, [piece])[1]
            parts.append(part)
            totals = [total + each for total, each in zip(totals, more, strict=True)]
            done = [each for each in (part, *totals) if _is_float(each)]
        return [mx.concatenate(parts, axis=1), *totals]

    if not lazily_plain():
        return forward(x, *_arrays_in(shared))
    differentiable: Any = mx.custom_function(forward)
    differentiable.vjp(backward)
    return differentiable(x, *_arrays_in(shared))


def _is_float(x: mx.array) -> bool:
    return mx.issubdtype(x.dtype, mx.floating)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, mx.array)


def _arrays_in(tree: Any) -> list[mx.array]:
    return [*filter(_is_array, dict(tree_flatten(tree)).values())]
