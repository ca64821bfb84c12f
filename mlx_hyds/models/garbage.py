"""Notices what no sound model computes: NaN, infinity, or the zeros that a failed GPU leaves.

It has to be looked for before sampling, since argmax, filters and masks all swallow a NaN.
"""

import mlx.core as mx
import numpy as np

from mlx_hyds.cache import Cache
from mlx_hyds.cache.buffers import Tape
from mlx_hyds.cache.step import DRAFTER


def is_garbage(values: mx.array | np.ndarray) -> np.ndarray:
    """Whether each row of float32 `values` [..., N] is garbage: bool [...].

    The host reads them where they lie, so finished values cost no launch, copy or wait.
    """
    rows = np.asarray(values)
    squares = np.einsum("...n,...n->...", rows, rows)
    return ~np.isfinite(squares) | (squares == 0)


def queue_extremes(cache: Cache, start: int = 0) -> mx.array:
    """Queues the least and greatest value of each buffer from position `start` on: float32 [N].

    They are garbage if the cache is, which its logits need not show: a cancelled prompt has none,
    and an indexer never chooses a key that is NaN. A drafter's garbage only spoils drafts.
    """
    extremes: list[mx.array] = []
    for name, buffer in cache.store.buffers.items():
        first = buffer.rows_for(start) if isinstance(buffer, Tape) else 0
        for part in () if name.startswith(DRAFTER) else buffer.parts:
            if mx.issubdtype(part.dtype, mx.floating) and (rows := part[:, first:]).size:
                extremes += rows.min(), rows.max()
    stacked = mx.stack(extremes).astype(mx.float32) if extremes else mx.ones(1)
    mx.async_eval(stacked)
    return stacked
