"""How many of the indexer's chosen keys change when its queries and keys are rounded."""

import mlx.core as mx

from mlx_hyds.checkpoint.trellis import hadamard
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.norm_rope import rotate
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.runtime.launcher import Variant

E2M1 = mx.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def round_to_fp8(x: mx.array, group_size: int = 128) -> mx.array:
    """As the releases round to E4M3, with a power of two for each group."""
    groups, scales = _scaled(x, group_size, 448)
    return (mx.from_fp8(mx.to_fp8(groups), mx.float32) * scales).reshape(x.shape)


def round_to_fp4(x: mx.array) -> mx.array:
    """As DeepSeek's indexer rounds to E2M1, with a power of two for every 32 channels."""
    groups, scales = _scaled(x, 32, 6)
    nearest = E2M1[mx.abs(mx.abs(groups)[..., None] - E2M1).argmin(axis=-1)]
    return (mx.sign(groups) * nearest * scales).reshape(x.shape)


def _scaled(x: mx.array, group_size: int, largest: float) -> tuple[mx.array, mx.array]:
    groups = x.astype(mx.float32).reshape(-1, group_size)
    top = mx.maximum(mx.abs(groups).max(axis=1, keepdims=True), 1e-30)
    scales = 2 ** mx.ceil(mx.log2(top / largest))
    return groups / scales, scales


def with_outliers(
    q: mx.array, rotation: mx.array, weights: mx.array, keys: mx.array, *rest
) -> tuple:
    """The same arguments, with two channels of the keys and one of the queries 30 times as big."""
    channel = mx.arange(q.shape[-1])
    q, keys = mx.where(channel == 5, 30 * q, q), mx.where(channel % 64 == 3, 30 * keys, keys)
    return q, rotation, weights, keys, *rest


def changed_shares(arguments: tuple, k: int) -> dict[str, float]:
    """Of the k keys that each query chooses unrounded, the share that each rounding replaces.

    FP4 is DeepSeek's own rounding, after a Hadamard transform, and FP8 is Hy4's.
    """
    q, rotation, weights, keys, visible, length = arguments[:6]
    width, choosing = q.shape[-1], visible > k
    rotated, unrotated = rotate(q.astype(mx.float32), rotation), rotation[:, :, :0]

    def chosen(scores: mx.array) -> mx.array:
        return mx.argsort(mx.argsort(-scores, axis=-1), axis=-1) < k

    def after(rounding) -> mx.array:
        rounded = rounding(keys.astype(mx.float32))
        return index_scores(rounding(rotated), unrotated, weights, rounded, visible, length)

    with plain():
        exact = chosen(after(lambda x: x))
        scores = {
            "int8": index_scores.definition_of(Variant(int8=True))(*arguments),
            "FP8": after(lambda x: round_to_fp8(x, width)),
            "FP4": after(lambda x: round_to_fp4(hadamard(x, width))),
        }
    lost = {name: (exact & ~chosen(each)).sum(axis=-1) for name, each in scores.items()}
    return {name: ((n * choosing).sum() / (k * choosing.sum())).item() for name, n in lost.items()}
