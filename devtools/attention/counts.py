"""What the attention and indexer kernels do at real widths, counted in the simulator.

Slots are the issue slots of `devtools.arithmetic`. They are counted in float16, since the simulator
rounds to bfloat16 in software. A `variant` is the options of one, as for `forcing`.

FLOPs are those of a prompt's last chunk, over all layers, from a seeded draw of its positions
and 16 of the heads. Needed ones are for the keys that a query sees.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from devtools.arithmetic import counting
from devtools.arithmetic.instructions import Counts
from devtools.metalsim import simulate
from mlx_hyds.ops.attend import MAX_DECODE_QUERIES, attend
from mlx_hyds.ops.index_scores import OWNED_KEYS, RUN, RoundHeads, index_scores
from mlx_hyds.ops.runtime.dispatch import Op, forcing
from mlx_hyds.ops.runtime.tensor_units import TILE

from .layers import REAL, Layer, attend_arguments, index_arguments

DTYPE = mx.float16
CHUNK = 8192
INDEX_WIDTH, INDEX_PAIRS = 128, 32


class Model(NamedTuple):
    layers: dict[Layer, int]  # how many of each kind; the first kind has the indexers
    indexers: int
    index_heads: int


_CSA = REAL["flash"]
_HCA = replace(_CSA, top_k=0, ratio=128)
MODELS = {
    "flash": Model({_CSA: 21, _HCA: 20, replace(_CSA, entries=0): 2}, 21, 64),
    "hy4": Model({REAL["hy4"]: 78}, 21, 32),
}


def attention_loop(model: str, **variant: bool) -> Counts:
    """The steps from a sparse layer's 128th to its 256th key, for each key and head."""
    layer, queries = replace(REAL[model], heads=TILE, entries=512), MAX_DECODE_QUERIES + 1
    short, long = (
        _counted(
            attend, attend_arguments(replace(layer, top_k=keys), DTYPE, [[8191] * queries]), variant
        )
        for keys in (128, 256)
    )
    return _each(long["attend"] - short["attend"], queries * TILE * 128)


def indexer_loop(heads: int, **variant: bool) -> Counts:
    """The launch that scores a prompt, with its loading of keys, for each query and key."""
    arguments = index_arguments(
        heads, INDEX_WIDTH, INDEX_PAIRS, DTYPE, [[OWNED_KEYS] * 2 * RUN], OWNED_KEYS
    )
    counts = _counted(index_scores, (*arguments, "int8" in variant), variant)["index_scores"]
    return _each(counts, 2 * RUN * OWNED_KEYS)


def index_rounding() -> Counts:
    """The rounding of one head of a query to int8. A key takes less, as it is already rotated."""
    q, rotation, *_ = index_arguments(TILE, INDEX_WIDTH, INDEX_PAIRS, DTYPE, [[1]], 1)
    with counting() as launches:
        RoundHeads(DTYPE, TILE, INDEX_WIDTH, INDEX_PAIRS).round(q, rotation, 1)
    return _each(launches[0][1], TILE)


def flops_ratio(model: str, context: int, queries: int = 64) -> float:
    """FLOPs issued over FLOPs needed, by attention and the indexer together."""
    layers, indexers, index_heads = MODELS[model]
    positions = np.random.default_rng(0).integers(max(context - CHUNK, 0), context, (1, queries))
    issued = needed = 0.0
    for layer, count in layers.items():
        # Keys past the choice are never read, so the cache need not hold them.
        held = min(context // layer.ratio, 2 * layer.top_k or context) if layer.entries else 0
        arguments = attend_arguments(replace(layer, heads=TILE, entries=held), DTYPE, positions)
        seen = np.minimum((positions + 1) // layer.ratio, min(held, layer.top_k or held))
        seen += np.minimum(positions + 1, layer.window)
        issued += count * _issued(attend, arguments) * layer.heads / TILE / queries
        needed += count * 2 * layer.heads * (layer.width + layer.values) * seen.mean()
    sparse = next(iter(layers))
    if (length := context // sparse.ratio) > sparse.top_k:
        seen = (positions[:, :2] + 1) // sparse.ratio
        arguments = index_arguments(TILE, INDEX_WIDTH, INDEX_PAIRS, DTYPE, seen, length)
        issued += indexers * _issued(index_scores, arguments) * index_heads / TILE / seen.size
        needed += indexers * 2 * index_heads * INDEX_WIDTH * seen.mean()
    return issued / needed


def _issued(op: Op, arguments: tuple) -> int:
    """Both back ends issue the same FLOPs, and tensor units are the quicker to simulate."""
    with simulate(checked=False) as record:
        op.launchers_for(*arguments)[0](*arguments)
    return sum(launch.matrix_flops for launch in record.log)


def _counted(op: Op, arguments: tuple, variant: dict[str, bool]) -> dict[str, Counts]:
    with counting() as launches, forcing(**variant):
        op.launcher_for(*arguments)(*arguments)
    return dict(launches)


def _each(counts: Counter, among: int) -> Counts:
    return Counts({kind: count / among for kind, count in counts.items()})
