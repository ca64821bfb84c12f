"""The work of a step that is too large to simulate whole: keys and weights loaded, and FLOPs.

A custom kernel's counts are scaled up from some of its threadgroups. MLX's follow from shapes.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

from devtools.metalsim.intercept import Call, Kernel
from devtools.metalsim.launch import Launch, survey

from .launches import VIEWS
from .tape import Array, Node
from .traffic import simulated

CACHED_BYTES = 2**24  # a weight up to this size is taken to stay in the GPU's caches for a launch
MATMULS, GATHERED_MATMULS = ("Matmul", "AddMM", "QuantizedMatmul"), ("GatherMM", "GatherQMM")
MATMUL_TILE = 32

_loads = partial(survey, most=64)
_products = partial(survey, most=128, checked=False)


def key_bytes_loaded(tape: list[Node]) -> int:
    """The cache that attention kernels load, counted again for every threadgroup that loads it."""
    return sum(
        simulated(node, _loads).bytes_loaded[name]
        for node in tape
        if node.name.startswith("attend")
        for name, _ in _inputs(node, "cache")
    )


def weight_bytes_named(tape: list[Node], share: Callable[[Array], float]) -> float:
    """The `share` of each weight, for each launch that it is given to. Tables are left out."""
    return sum(
        array.nbytes * share(array)
        for node in tape
        if node.name not in VIEWS and node.name != "Gather"
        for array in node.inputs
        if array.owner.kind == "weight"
    )


def weight_bytes_loaded(tape: list[Node], share: Callable[[Array], float]) -> float:
    """As `weight_bytes_named`, but with what a custom kernel's threadgroups load of large ones."""
    total = weight_bytes_named(tape, share)
    for node in tape:
        for name, array in _inputs(node, "weight"):
            if array.nbytes > CACHED_BYTES:
                loaded = simulated(node, _weight_loads).bytes_loaded[name]
                total += loaded - array.nbytes * share(array)
    return total


def weight_flops(tape: list[Node], expert_padding: float) -> float:
    """Issued in matrix products with weights, padding included.

    MLX's sorted matmul is taken to waste `expert_padding` rows on each expert.
    """
    flops = 0.0
    for node in tape:
        if node.name in MATMULS or node.name in GATHERED_MATMULS:
            *batch, rows, outputs = (1, *node.outputs[0].shape)
            rows *= math.prod(batch)
            if node.name in MATMULS:
                rows = -(-rows // MATMUL_TILE) * MATMUL_TILE
            else:
                rows += expert_padding * node.inputs[1].shape[0]
            flops += 2 * rows * outputs * node.inputs[0].shape[-1]
        elif any(array.nbytes > CACHED_BYTES for _, array in _inputs(node, "weight")):
            flops += simulated(node, _products).matrix_flops
    return flops


def _weight_loads(kernel: Kernel, call: Call) -> Launch:
    """From a threadgroup in each row of the grid. A row is one expert's tile, and many are idle."""
    rows = call.threadgroups // -(-call.grid[0] // call.group[0])
    return survey(kernel, call, most=min(max(rows, 16), 1024))


def _inputs(node: Node, kind: str) -> Iterator[tuple[str, Array]]:
    """A custom kernel's inputs of one kind, with their names."""
    names = node.custom[0].input_names if node.custom else ()
    return (pair for pair in zip(names, node.inputs, strict=False) if pair[1].owner.kind == kind)
