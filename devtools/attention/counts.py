"""What the attention and indexer kernels do at real widths in bfloat16, counted in the simulator.

The share of matrix operations is of an inner loop: the compiled kernel's counts with twice the
keys (for the indexer, twice the queries) less those without. Beside the operations of
`devtools.arithmetic`, a store, a barrier and every 4 bytes loaded take an issue slot each. That
is for simdgroup matrices, where a factor's widening from bfloat16 is counted too.

FLOPs are those of a prompt's last chunk, over all layers, from a seeded draw of its positions
and 16 of the heads. Needed ones are for the keys that a query sees.
"""

from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from devtools.arithmetic import counting
from devtools.metalsim import simulate
from mlx_hyds.ops.attend import MAX_DECODE_QUERIES, attend
from mlx_hyds.ops.index_scores import RUN, index_scores
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.tensor_units import TILE

from .layers import REAL, Layer, attend_arguments, index_arguments

DTYPE = mx.bfloat16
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


def attention_share(model: str) -> float:
    """Matrix operations over issue slots, in the steps from a sparse layer's 128th to 256th key."""
    layer = replace(REAL[model], heads=TILE, entries=512)
    calls = [
        attend_arguments(replace(layer, top_k=keys), DTYPE, [[8191] * (MAX_DECODE_QUERIES + 1)])
        for keys in (128, 256)
    ]
    return _loop_share(attend, calls)


def indexer_share(model: str) -> float:
    """Matrix operations over issue slots in prefill, with the rotation and the loading of keys."""
    heads = MODELS[model].index_heads
    calls = [
        index_arguments(heads, INDEX_WIDTH, INDEX_PAIRS, DTYPE, [[512] * queries], 512)
        for queries in (2 * RUN, 4 * RUN)
    ]
    return _loop_share(index_scores, calls)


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


def _loop_share(op: Op, calls: list[tuple]) -> float:
    matrix = slots = 0.0
    for sign, arguments in zip((-1, 1), calls, strict=True):
        with counting() as launches:
            op.launcher_for(*arguments)(*arguments)
        for _, counts in launches:
            matrix += sign * counts["matrix"]
            slots += sign * counts.slots
    return matrix / slots
