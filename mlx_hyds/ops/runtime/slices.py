"""Runs an op on a slice of its queries at a time, to bound its scratch or a launch's duration."""

from collections.abc import Callable

import mlx.core as mx

from mlx_hyds.ops.runtime.kernel import ceil_div

MAX_SCRATCH_ELEMENTS = 2**26
# macOS pre-empts a launch that holds the GPU for long. This is about 60 ms on an M3 Ultra.
MAX_LAUNCH_FLOPS = 2**40
EVERYTHING = slice(None)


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
    size = max(1, min(MAX_SCRATCH_ELEMENTS // scratch, MAX_LAUNCH_FLOPS // flops) // batch)
    if count <= size:
        return work(q, EVERYTHING)
    size = ceil_div(count, ceil_div(count, size))  # even slices, so that the last is no stub
    results: list[mx.array] = []
    for start in range(0, count, size):
        queries = slice(start, start + size)
        # Independent slices could be scheduled side by side, with all their scratch alive at once.
        (part,) = mx.depends([q[:, queries]], results[-1:]) if results else [q[:, queries]]
        results.append(work(part, queries))
    return mx.concatenate(results, axis=1)
