"""A step's largest array, its peak of scratch memory, and any copies of weights or cache."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from .launches import VIEWS
from .tape import Array, Node

STATE = ("weight", "cache")
UPDATES = {"Scatter", "ScatterAxis", "SliceUpdate", "DynamicSliceUpdate"}
COPIES = {"AsType", "Concatenate", "Contiguous", "Dequantize", "Full", "Gather", "Pad"}
ELEMENTWISE = {
    *("Abs", "Add", "AsType", "Divide", "Exp", "Maximum", "Minimum", "Multiply", "Negative"),
    *("RMSNorm", "RoPE", "Select", "Sigmoid", "Softmax", "Square", "Subtract"),
}
SMALLEST_COPY = 2**16  # bytes: norm weights and the like may be cast


@dataclass
class Sizes:
    largest_array: int = 0  # elements of any array that the step makes
    peak_scratch: int = 0  # bytes beyond the weights, and the cache and results that remain
    copies: Counter[str] = field(default_factory=Counter)  # bytes of weights and cache, by cause
    relaid: Counter[str] = field(default_factory=Counter)  # kernel inputs that are not contiguous


def measure_sizes(tape: list[Node]) -> Sizes:
    """Also marks arrays that are updated in place as the cache that they still are."""
    last_use = {array.owner: n for n, node in enumerate(tape) for array in node.inputs}
    dying = defaultdict(list)
    for array, n in last_use.items():
        dying[n].append(array)

    live = {array: array.nbytes for array in last_use if array.kind == "cache"}
    sizes, held = Sizes(), sum(live.values())
    peak = cache_before = held
    for n, node in enumerate(tape):
        if node.name not in VIEWS:
            _note_copies(sizes, node, dying[n])
            for output in node.outputs:
                sizes.largest_array = max(sizes.largest_array, output.size)
                if donor := _donor(node, output, dying[n]):
                    output.kind = donor.kind
                held += output.nbytes - live.pop(donor, 0)
                live[output] = output.nbytes
            peak = max(peak, held)
        if node is not tape[-1]:
            unread = [array for array in node.outputs if array not in last_use]
            held -= sum(live.pop(array, 0) for array in dying[n] + unread)
    sizes.peak_scratch = peak - max(cache_before, held)
    return sizes


def _donor(node: Node, output: Array, dying: list[Array]) -> Array | None:
    """The input whose buffer MLX would reuse, because nothing reads it afterwards."""
    inputs = node.inputs[:1] if node.name in UPDATES else node.inputs * (node.name in ELEMENTWISE)
    for array in inputs:
        owner = array.owner
        if owner in dying and owner.kind in ("scratch", "cache") and owner.nbytes == output.nbytes:
            return owner
    return None


def _note_copies(sizes: Sizes, node: Node, dying: list[Array]) -> None:
    for position, array in enumerate(node.inputs):
        relaid = node.custom is not None and not array.contiguous
        sizes.relaid.update([node.name] * relaid)
        if array.owner.kind not in STATE or array.nbytes < SMALLEST_COPY:
            continue
        if node.name in UPDATES:
            copied = position == 0 and not (
                array.owner in dying and array.nbytes == array.owner.nbytes
            )
        else:
            copied = relaid or (node.name in COPIES and node.outputs[0].size >= array.size)
        if copied:
            sizes.copies[f"{node.name} of {array.owner.kind} {array.shape}"] += array.nbytes
