"""Operations per weight of the kernel that encodes trellis experts."""

import mlx.core as mx

from mlx_hyds.checkpoint.trellis import MAX_RUN
from mlx_hyds.ops.runtime.samples import Draw
from mlx_hyds.ops.trellis_search import THREADS, trellis_search

from .counting import counting


def of_search(bits: int) -> float:
    targets = Draw().normal([1, THREADS, MAX_RUN], scale=3.0)
    arguments = targets, mx.ones((1, MAX_RUN)), bits
    with counting() as launches:
        trellis_search.launcher_for(*arguments)(*arguments)
    return launches[0][1].operations / targets.size
