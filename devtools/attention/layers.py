"""Random arguments for `attend` and `index_scores`."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_hyds.checkpoint.formats import Dense, Format
from mlx_hyds.ops.attend import Heads
from mlx_hyds.ops.attend_keys import Entries, Window
from mlx_hyds.ops.norm_rope import draw_rotation
from mlx_hyds.ops.runtime.examples import Draw


@dataclass(frozen=True)
class Layer:
    """With a window it is DeepSeek's kind, and without one Hy4's."""

    heads: int
    width: int
    values: int
    pairs: int
    window: int
    entries: int  # in the cache
    top_k: int = 0
    ratio: int = 1  # tokens to an entry


REAL = {
    "flash": Layer(64, 512, 512, 32, window=128, entries=2048, top_k=512, ratio=4),
    "pro": Layer(128, 512, 512, 32, window=128, entries=2048, top_k=1024, ratio=4),
    "hy4": Layer(64, 576, 512, 32, window=0, entries=8192, top_k=2048),
}


def attend_arguments(
    layer: Layer, dtype: mx.Dtype, positions: np.ndarray | list, form: Format | None = None
) -> tuple:
    """For queries at `positions` [B, L], which see the entries before them or all that exist."""
    draw, positions = Draw(), np.array(positions, np.int32)
    batch, length = positions.shape
    window = entries = None
    if layer.window:
        ring = draw.normal([batch, layer.window + 31, layer.width], dtype)
        window = Window(ring, mx.array(positions), layer.window)
    if layer.entries:
        shape = [batch, layer.entries + 9, layer.width]
        visible = np.minimum((positions + 1) // layer.ratio, layer.entries)
        buffer = draw.matrix(shape, form or Dense(dtype))
        entries = Entries(buffer, mx.array(visible), int(visible.max()))
        if layer.top_k and entries.length > layer.top_k:
            chosen = np.full((batch, length, layer.top_k), -1, np.int32)
            for row, seen in np.ndenumerate(visible):
                picks = draw.host.permutation(seen)[: layer.top_k]
                chosen[row][: len(picks)] = np.sort(picks)
            entries = entries._replace(chosen=mx.array(chosen))
    deepseek = bool(layer.window)
    return (
        draw.normal([batch, length, layer.heads, layer.width], dtype, scale=2.0),
        draw_rotation(draw, batch, length, layer.pairs),
        draw.normal([layer.heads], scale=3.0),
        Heads(2 * layer.width**-0.5, layer.values, 1e-6 if deepseek else None, deepseek),
        window,
        entries,
    )


def index_arguments(
    heads: int, width: int, pairs: int, dtype: mx.Dtype, visible: np.ndarray | list, length: int
) -> tuple:
    """For queries that see `visible` [B, L] of `length` keys."""
    draw, seen = Draw(), mx.array(np.array(visible, np.int32))
    batch, count = seen.shape
    return (
        draw.normal([batch, count, heads, width], dtype),
        # Short cosines make exact products, so kernel and definition round the same rotated query.
        draw_rotation(draw, batch, count, pairs).astype(mx.bfloat16).astype(mx.float32),
        draw.normal([batch, count, heads]),
        draw.normal([batch, length + 40, width], dtype),
        seen,
        length,
    )
