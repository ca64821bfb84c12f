"""The indexer's score of every key for every query."""

from collections.abc import Iterator

import mlx.core as mx

from mlx_hyds.ops.norm_rope import draw_rotation, rotate
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import Launcher
from mlx_hyds.ops.runtime.samples import Draw, Sample
from mlx_hyds.ops.runtime.tiles import in_tiles

SIMDGROUPS = 4
# Few queries each get threadgroups of their own. Many share the keys, this many at a time.
RUN = 8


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
    scale changes no ranking, so it is left out.
    """
    keys = keys[:, :length].astype(mx.float32).swapaxes(1, 2)

    def score(q: mx.array, span: slice) -> mx.array:
        q = rotate(q.astype(mx.float32), rotation[:, span])
        per_head = (q.flatten(1, 2) @ keys).reshape(*q.shape[:3], length)
        scores = (weights[:, span, None] @ mx.maximum(per_head, 0)).squeeze(2)
        return mx.where(mx.arange(length) < visible[:, span, None], scores, -mx.inf)

    return in_tiles(score, q, q.shape[2] * length)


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
        _, _, heads, width = q.shape
        return None if width % 32 else (q.dtype, heads, width, rotation.shape[2])

    def __init__(self, dtype: mx.Dtype, heads: int, width: int, pairs: int) -> None:
        self.dtype, self.heads, self.width, self.pairs = dtype, heads, width, pairs
        held = 16 if width <= 128 else 8  # at most 64 registers, up to a width of 256
        self.owned_keys = SIMDGROUPS * held
        self.kernel = Kernel(
            "index_scores",
            ["q", "rotation", "weights", "keys", "visible", "length", "run"],
            ["scores"],
            Value=dtype,
            HEADS=heads,
            WIDTH=width,
            PAIRS=pairs,
            HELD_KEYS=held,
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
        run = 1 if count <= RUN else RUN
        inputs = [q, rotation, weights, keys, visible, scalar(length), scalar(run)]
        groups = (ceil_div(count, run), ceil_div(length, self.owned_keys), batch)
        shape = (batch, count, length)
        return self.kernel(inputs, [shape], [mx.float32], groups, SIMDGROUPS * LANES)[0]

    def samples(self, draw: Draw) -> Iterator[Sample]:
        for batch, count, length in ((1, 1, 203), (2, 2, 70), (1, 11, 41)):
            visible = draw.integers([batch, count], 0, length)
            visible[-1, -1] = length
            yield Sample(
                draw.normal([batch, count, self.heads, self.width], self.dtype),
                draw_rotation(draw, batch, count, self.pairs),
                draw.normal([batch, count, self.heads]),
                draw.normal([batch, length + 5, self.width], self.dtype),
                visible,
                length,
            )
