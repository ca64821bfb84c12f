"""The keys and weights that a step loads, where it is too large to simulate whole.

A custom kernel's counts are scaled up from some of its threadgroups. MLX's follow from shapes.
"""

from collections.abc import Callable
from functools import partial

from devtools.metalsim.launch import survey

from .launches import VIEWS
from .tape import Array, Node
from .traffic import simulated

_loads = partial(survey, most=64)


def key_bytes_loaded(tape: list[Node]) -> int:
    """The cache that attention kernels load, counted again for every threadgroup that loads it."""
    return sum(
        simulated(node, _loads).bytes_loaded[name]
        for node in tape
        if node.custom and node.name.startswith("attend")
        for name, array in zip(node.custom[0].input_names, node.inputs, strict=False)
        if array.owner.kind == "cache"
    )


def collapses_repeated(tape: list[Node]) -> list[int]:
    """For each launch of `hyper_project` on one token, the bytes that it loads again."""

    def loaded(values: Array, partials: Array, gains: Array, *_: Array) -> int:
        read = values.shape[2] + 1  # of the mixes: one for each stream, and the sum of squares
        return values.nbytes + partials.nbytes // partials.shape[1] * read + gains.nbytes

    return [
        repeats * loaded(*node.inputs)
        for node in tape
        if node.name == "hyper_collapse" and (repeats := node.custom[1].threadgroups - 2) > 0
    ]


def weight_bytes_named(tape: list[Node], share: Callable[[Array], float]) -> float:
    """The `share` of each weight, for each launch that it is given to. Tables are left out."""
    return sum(
        array.nbytes * share(array)
        for node in tape
        if node.name not in VIEWS and node.name != "Gather"
        for array in node.inputs
        if array.owner.kind == "weight"
    )
