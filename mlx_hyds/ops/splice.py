"""Makes a ring of the cache anew, from its own rows and a step's."""

from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.norm_rope import MAX_WIDTH, draw_rotation, norm_rope, threads_for_pairs
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import MAX_THREADS, MIN_ON_DEVICE, Kernel
from mlx_hyds.ops.runtime.launcher import Launcher


class NewRows(NamedTuple):
    """A step's rows [B, L, D] and, if they are still to go through `norm_rope`, its arguments."""

    x: mx.array
    rotation: mx.array | None = None
    norm: nn.RMSNorm | None = None

    def values(self) -> mx.array:
        if self.rotation is None or self.norm is None:
            return self.x
        return norm_rope(self.x, self.rotation, self.norm)


@Op
def splice(ring: mx.array, new: NewRows, sources: mx.array) -> mx.array:
    """The rows [B, K, D] at `sources` [B, K], counting through `ring` [B, N, D] and then `new`."""
    both = mx.concatenate([ring, new.values()], axis=1)
    return both[mx.arange(len(both))[:, None], sources]


@splice.launcher
class Splice(Launcher):
    @staticmethod
    def key(ring: mx.array, new: NewRows, sources: mx.array) -> tuple | None:
        x, rotation, norm = new
        width = ring.shape[2]
        if x.dtype != ring.dtype or min(x.size, ring.size) < MIN_ON_DEVICE:
            return None
        if rotation is None or norm is None:
            return x.dtype, width, 0, None
        if width > MAX_WIDTH or width % 2 or norm["weight"].size != width:
            return None
        return x.dtype, width, rotation.shape[2], norm.eps

    def __init__(self, dtype: mx.Dtype, width: int, pairs: int, eps: float | None) -> None:
        self.dtype, self.width, self.pairs, self.eps = dtype, width, pairs, eps
        self.threads = min(threads_for_pairs(width), MAX_THREADS)
        self.kernel = Kernel(
            "splice",
            ["ring", "added", "sources", *([] if eps is None else ["rotation", "weight"])],
            ["out"],
            {"NORMED": int(eps is not None)},
            Value=dtype,
            WIDTH=width,
            PAIRS=pairs,
            EPS=float(eps or 0),
            THREADS=self.threads,
        )

    def __call__(self, ring: mx.array, new: NewRows, sources: mx.array) -> mx.array:
        inputs = [ring, new.x, sources]
        if new.rotation is not None and new.norm is not None:
            inputs += new.rotation, new.norm["weight"]
        batch, rows = sources.shape
        shape = batch, rows, self.width
        return self.kernel(inputs, [shape], [self.dtype], (rows, batch, 1), self.threads)[0]

    def examples(self, draw: Draw) -> Iterator[Example]:
        held = 9
        for batch, length in ((1, 1), (2, 5)):
            new = NewRows(draw.normal([batch, length, self.width], self.dtype, 3.0))
            if self.eps is not None:
                rotation = draw_rotation(draw, batch, length, self.pairs)
                new = NewRows(new.x, rotation, draw.norm(self.width, self.dtype, self.eps))
            sources = mx.array([draw.host.permutation(held + length).tolist() for _ in new.x])
            yield Example(draw.normal([batch, held, self.width], self.dtype), new, sources)
