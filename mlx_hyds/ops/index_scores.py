"""The lightning indexer's score of every key for every query."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlx_hyds.ops.attend import MAX_DECODE_QUERIES
from mlx_hyds.ops.norm_rope import draw_rotation, rotate
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Trial
from mlx_hyds.ops.runtime.slices import in_plain_slices
from mlx_hyds.ops.runtime.tensor_units import TILE, tile_macros, tile_variants

SIMDGROUPS = 4
OWNED_KEYS = SIMDGROUPS * 2 * TILE  # by a threadgroup
# In decoding each query has threadgroups of its own. In prefill this many share the keys.
RUN = 16
ROPE_THREADS = 256


@Op
def index_scores(
    q: mx.array,
    rotation: mx.array,
    weights: mx.array,
    keys: mx.array,
    visible: mx.array,
    length: int,
) -> mx.array:
    """Float32 [B, L, length]: the sum over heads of weight x relu(q . key).

    q is [B, L, H, D], not yet rotated, `weights` float32 [B, L, H], and `keys` the whole buffer
    [B, N, D], N >= length. Keys from `visible` [B, L] on score -inf. The models' constant positive
    scale changes no ranking, so it is left out. The rotated q is rounded to its own dtype.
    """
    batch, count, heads, width = q.shape
    q = rotate(q.astype(mx.float32), rotation).astype(q.dtype).astype(mx.float32).flatten(1, 2)

    def score(keys: mx.array, _: slice, q: mx.array, weights: mx.array) -> mx.array:
        per_head = (q @ keys.astype(mx.float32).swapaxes(1, 2)).reshape(batch, count, heads, -1)
        return (weights[:, :, None] @ mx.maximum(per_head, 0)).squeeze(2)

    scratch = batch * (count * heads + width)
    scores = in_plain_slices(score, keys[:, :length], q, weights, scratch=scratch, axis=2)
    return mx.where(mx.arange(length) < visible[..., None], scores, -mx.inf)


@index_scores.launcher
class IndexScores(Launcher):
    @staticmethod
    def key(
        q: mx.array,
        rotation: mx.array,
        weights: mx.array,
        keys: mx.array,
        visible: mx.array,
        length: int,
    ) -> tuple | None:
        _, count, heads, width = q.shape
        if width % TILE or keys.dtype != q.dtype:
            return None
        return q.dtype, heads, width, rotation.shape[2], count <= MAX_DECODE_QUERIES

    @staticmethod
    def trial(dtype: mx.Dtype, heads: int, width: int, pairs: int, decoding: bool) -> Trial:
        name = f"{'decode' if decoding else 'prefill'} {heads}x{width}"
        return Trial(name, [*tile_variants(dtype), PLAIN])

    def __init__(
        self,
        dtype: mx.Dtype,
        heads: int,
        width: int,
        pairs: int,
        decoding: bool,
        **tiles: bool,
    ) -> None:
        self.dtype, self.heads, self.width, self.pairs = dtype, heads, width, pairs
        self.decoding = decoding
        shape: dict[str, Any] = {"Value": dtype, "HEADS": heads, "WIDTH": width}
        if not decoding:
            names = ["q", "rotation"], ["out"]
            self.rope = Kernel("rope", *names, **shape, PAIRS=pairs, THREADS=ROPE_THREADS)
        self.kernel = Kernel(
            "index_scores",
            ["q", "rotation", "weights", "keys", "visible", "length", "run"],
            ["scores"],
            tile_macros(**tiles),
            **shape,
            PAIRS=pairs if decoding else 0,
            SIMDGROUPS=SIMDGROUPS,
        )

    def __call__(
        self,
        q: mx.array,
        rotation: mx.array,
        weights: mx.array,
        keys: mx.array,
        visible: mx.array,
        length: int,
    ) -> mx.array:
        batch, count = visible.shape
        run = 1 if self.decoding else RUN
        if not self.decoding:
            tokens = (batch * count, 1, 1)
            (q,) = self.rope([q, rotation], [q.shape], [q.dtype], tokens, ROPE_THREADS)
        inputs = [q, rotation, weights, keys, visible, scalar(length), scalar(run)]
        groups = (ceil_div(count, run), ceil_div(length, OWNED_KEYS), batch)
        shape = (batch, count, length)
        return self.kernel(inputs, [shape], [mx.float32], groups, SIMDGROUPS * LANES)[0]

    def examples(self, draw: Draw) -> Iterator[Example]:
        sizes = [(1, 1, 203), (2, 4, 70)] if self.decoding else [(1, RUN + 3, 41)]
        for batch, count, length in sizes:
            visible = draw.integers([batch, count], 0, length)
            visible[-1, -1] = length
            yield Example(
                draw.normal([batch, count, self.heads, self.width], self.dtype),
                draw_rotation(draw, batch, count, self.pairs),
                draw.normal([batch, count, self.heads]),
                draw.normal([batch, length + 5, self.width], self.dtype),
                visible,
                length,
            )
