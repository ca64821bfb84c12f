"""Bounds an op's scratch memory by running it on a few queries at a time."""

from collections.abc import Callable

import mlx.core as mx

TILE_ELEMENTS = 2**26
EVERYTHING = slice(None)


def slice_seq(span: slice, x: mx.array) -> mx.array:
    """`x[:, span]`. A decode step is one tile, and is spared the host time of indexing."""
    return x if span is EVERYTHING else x[:, span]


def in_tiles(
    work: Callable[[mx.array, slice], mx.array], queries: mx.array, scratch_per_query: int
) -> mx.array:
    """Joins `work(queries[:, span], span)` over spans of axis 1 that keep scratch small."""
    batch, count = queries.shape[:2]
    tile = max(1, TILE_ELEMENTS // (batch * scratch_per_query))
    if count <= tile:
        return work(queries, EVERYTHING)
    results: list[mx.array] = []
    for start in range(0, count, tile):
        span = slice(start, start + tile)
        # Independent tiles could be scheduled side by side, with all their scratch alive at once.
        (part,) = mx.depends([queries[:, span]], results[-1:]) if results else [queries[:, span]]
        results.append(work(part, span))
    return mx.concatenate(results, axis=1)
