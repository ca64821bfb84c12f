"""The lightning indexer's score of every key for every query."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlx_hyds.checkpoint.trellis import hadamard
from mlx_hyds.ops.attend import MAX_DECODE_QUERIES
from mlx_hyds.ops.norm_rope import draw_rotation, rotate
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.int8 import round_to_int8
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Trial
from mlx_hyds.ops.runtime.slices import in_plain_slices
from mlx_hyds.ops.runtime.tensor_units import TILE, int8_variants, tile_macros, tile_variants

SIMDGROUPS = 4
OWNED_KEYS = SIMDGROUPS * 2 * TILE  # by a threadgroup
# In decoding each query has threadgroups of its own. In prefill this many share the keys.
RUN = 16
ROPE_THREADS = 256
INT8_WIDTHS = (32, 64, 128, 256)  # a Hadamard transform takes a power of two


@Op
def index_scores(
    q: mx.array,
    rotation: mx.array,
    weights: mx.array,
    keys: mx.array,
    visible: mx.array,
    length: int,
    int8: bool = False,
) -> mx.array:
    """Float32 [B, L, length]: the sum over heads of weight x relu(q . key).

    q is [B, L, H, D], not yet rotated, `weights` float32 [B, L, H], and `keys` the whole buffer
    [B, N, D], N >= length. Keys from `visible` [B, L] on score -inf. The models' constant positive
    scale changes no ranking, so it is left out. The rotated q is rounded to its own dtype.
    `int8` allows the variant that rounds queries and keys further.
    """
    rotated = rotate(q.astype(mx.float32), rotation).astype(q.dtype)
    return _scores(rotated, weights, keys[:, :length], visible)


@index_scores.on_int8
def _on_rounded_vectors(
    q: mx.array,
    rotation: mx.array,
    weights: mx.array,
    keys: mx.array,
    visible: mx.array,
    length: int,
    int8: bool = True,
) -> mx.array:
    """The same, with each head and each key rounded to int8.

    A Hadamard transform of both first spreads their outliers, and changes no product.
    """

    def rounded(x: mx.array) -> mx.array:
        return round_to_int8(hadamard(x.astype(mx.float32), x.shape[-1]), x.shape[-1])

    rotated = rotate(q.astype(mx.float32), rotation)
    return _scores(rounded(rotated), weights, rounded(keys[:, :length]), visible)


def _scores(q: mx.array, weights: mx.array, keys: mx.array, visible: mx.array) -> mx.array:
    batch, count, heads, width = q.shape
    q = q.astype(mx.float32).flatten(1, 2)

    def score(keys: mx.array, _: slice, q: mx.array, weights: mx.array) -> mx.array:
        per_head = (q @ keys.astype(mx.float32).swapaxes(1, 2)).reshape(batch, count, heads, -1)
        return (weights[:, :, None] @ mx.maximum(per_head, 0)).squeeze(2)

    scratch = batch * (count * heads + width)
    scores = in_plain_slices(score, keys, q, weights, scratch=scratch, axis=2)
    return mx.where(mx.arange(keys.shape[1]) < visible[..., None], scores, -mx.inf)


class RoundHeads(Kernel):
    """metal/round_heads.metal: rounds vectors of which a token has `heads`, after their RoPE."""

    def __init__(self, dtype: mx.Dtype, heads: int, width: int, pairs: int) -> None:
        self.heads = heads
        constants: dict[str, Any] = {"Value": dtype, "HEADS": heads, "WIDTH": width, "PAIRS": pairs}
        names = ["x", "rotation", "count"], ["codes", "scales"]
        super().__init__("round_heads", *names, **constants, NORM=width**-0.5)

    def round(self, x: mx.array, rotation: mx.array, length: int) -> list[mx.array]:
        """The codes and the scales of `x[:, :length]`."""
        shape, count = (len(x), length, *x.shape[2:]), length * self.heads
        inputs, groups = [x, rotation, scalar(count)], (ceil_div(count, SIMDGROUPS), len(x), 1)
        return self(inputs, [shape, shape[:-1]], [mx.int8, mx.float32], groups, SIMDGROUPS * LANES)


@index_scores.launcher
class IndexScores(Launcher):
    """One launch. A prompt's queries are first rotated, and for int8 they and the keys are rounded.

    The cache keeps its keys whole for decoding, so each call rounds them again.
    """

    @staticmethod
    def key(
        q: mx.array,
        rotation: mx.array,
        weights: mx.array,
        keys: mx.array,
        visible: mx.array,
        length: int,
        int8: bool = False,
    ) -> tuple | None:
        _, count, heads, width = q.shape
        if width % TILE or keys.dtype != q.dtype:
            return None
        decoding = count <= MAX_DECODE_QUERIES
        may_round = int8 and not decoding and width in INT8_WIDTHS
        return q.dtype, heads, width, rotation.shape[2], decoding, may_round

    @staticmethod
    def trial(
        dtype: mx.Dtype, heads: int, width: int, pairs: int, decoding: bool, may_round: bool
    ) -> Trial:
        name = f"{'decode' if decoding else 'prefill'} {heads}x{width}"
        rounding = int8_variants(dtype) if may_round else []
        return Trial(name, [*tile_variants(dtype), PLAIN, *rounding])

    def __init__(
        self,
        dtype: mx.Dtype,
        heads: int,
        width: int,
        pairs: int,
        decoding: bool,
        may_round: bool,
        int8: bool = False,
        **tiles: bool,
    ) -> None:
        self.dtype, self.heads, self.width, self.pairs = dtype, heads, width, pairs
        self.decoding = decoding
        shape: dict[str, Any] = {"HEADS": heads, "WIDTH": width}
        if int8:
            self.query_rounder = RoundHeads(dtype, heads, width, pairs)
            self.key_rounder = RoundHeads(dtype, 1, width, 0)
        elif not decoding:
            names = ["q", "rotation"], ["out"]
            self.rope = Kernel(
                "rope", *names, Value=dtype, **shape, PAIRS=pairs, THREADS=ROPE_THREADS
            )
        vectors = ["q", "q_scales", "keys", "key_scales"] if int8 else ["q", "keys"]
        self.kernel = Kernel(
            "index_scores",
            [*vectors, "rotation", "weights", "visible", "length", "run"],
            ["scores"],
            tile_macros(**tiles, int8=int8),
            Value="int8_t" if int8 else dtype,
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
        int8: bool = False,
    ) -> mx.array:
        batch, count = visible.shape
        run = 1 if self.decoding else RUN
        if self.variant.int8:
            vectors = self.query_rounder.round(q, rotation, count)
            vectors += self.key_rounder.round(keys, rotation, length)
        elif self.decoding:
            vectors = [q, keys]
        else:
            tokens = (batch * count, 1, 1)
            vectors = [*self.rope([q, rotation], [q.shape], [q.dtype], tokens, ROPE_THREADS), keys]
        inputs = [*vectors, rotation, weights, visible, scalar(length), scalar(run)]
        groups = (ceil_div(count, run), ceil_div(length, OWNED_KEYS), batch)
        shape = (batch, count, length)
        return self.kernel(inputs, [shape], [mx.float32], groups, SIMDGROUPS * LANES)[0]

    def examples(self, draw: Draw) -> Iterator[Example]:
        sizes = [(1, 1, 203), (2, 4, 70)] if self.decoding else [(2, RUN + 3, 41)]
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
                self.variant.int8,
            )
