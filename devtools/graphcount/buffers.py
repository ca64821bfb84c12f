"""Command buffers, by the rule of `CommandEncoder::needs_commit` in MLX's Metal back end."""

from .launches import VIEWS
from .tape import Array, Node

DEFAULT_LIMITS = 50, 50  # launches, and 2^20 elements, on a Max or an Ultra


def count_command_buffers(tape: list[Node], max_launches: int, max_mega_elements: int) -> int:
    """For one evaluation of `tape`, which ends with a commit of its own.

    An array counts whole, and once in each buffer. The tape undoes `mx.compile`, so it has a few
    more launches than a Mac would.
    """
    buffers, launches, elements = 1, 0, 0
    bound: set[Array] = set()
    for node in tape:
        if node.name in VIEWS:
            continue
        launches += len(node.inputs) if node.name == "Concatenate" else 1
        for array in node.inputs + node.outputs:
            if array.owner not in bound:
                bound.add(array.owner)
                elements += array.nbytes // array.dtype.size
        if launches > max_launches or elements >> 20 > max_mega_elements:
            buffers, launches, elements, bound = buffers + 1, 0, 0, set()
    return buffers
