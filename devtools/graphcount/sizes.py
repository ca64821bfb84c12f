"""A step's largest array, its peak of scratch memory, and any copies of weights or cache."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from .buffers import Queue
from .launches import VIEWS
from .placeholders import SORT_BLOCK
from .tape import Array, Node

STATE = ("weight", "cache")
UPDATES = {"Scatter", "ScatterAxis", "SliceUpdate", "DynamicSliceUpdate"}
COPIES = {"AsType", "Concatenate", "Contiguous", "Dequantize", "Full", "Gather", "Pad"}
ELEMENTWISE = {
    *("Abs", "Add", "AsType", "Divide", "Exp", "Maximum", "Minimum", "Multiply", "Negative"),
    *("BitwiseBinary", "Hadamard", "Scan"),
    *("RMSNorm", "RoPE", "Select", "Sigmoid", "Softmax", "Square", "Subtract"),
}
SMALLEST_COPY = 2**16  # bytes: norm weights and the like may be cast


@dataclass
class Sizes:
    largest_array: int = 0  # elements of any array that the step makes
    peak_scratch: int = 0  # bytes beyond the weights, and the cache and results that remain
    copies: Counter[str] = field(default_factory=Counter)  # bytes of weights and cache, by cause
    relaid: Counter[str] = field(default_factory=Counter)  # kernel inputs that are not contiguous


def measure_sizes(tape: list[Node], queue: Queue | None = None) -> Sizes:
    """Also marks arrays that are updated in place as the cache that they still are.

    With a `queue`, an input's memory is neither freed nor reused until the command buffer that
    reads it has completed, as on a GPU. Without one, only live arrays count.
    """
    last_use = {array.owner: n for n, node in enumerate(tape) for array in node.inputs}
    dying = defaultdict(list)
    for array, n in last_use.items():
        dying[n].append(array)

    live = {array: array.nbytes for array in last_use if array.kind == "cache"}
    sizes, held = Sizes(), sum(live.values())
    peak = cache_before = held
    donated: dict[Array, Array] = {}  # to each output, the array that its memory was allocated for
    reader: dict[Array, int] = {}  # the last command buffer that reads an array
    dead: deque[tuple[int, int]] = deque()  # a command buffer, and bytes that only it still holds
    for n, node in enumerate(tape):
        number, completed = (queue.open, queue.completed) if queue else (n, n)
        while dead and dead[0][0] < completed:
            held -= dead.popleft()[1]
        if node is tape[-1]:
            break
        if queue and node.name == "Wait":
            queue.drain()
        freed = _temporary_bytes(node) if queue else 0
        held += freed
        if node.name not in VIEWS:
            _note_copies(sizes, node, dying[n])
            idle = [array for array in dying[n] if reader.get(array, -1) < completed]
            for output in node.outputs:
                sizes.largest_array = max(sizes.largest_array, output.size)
                if donor := _donor(node, output, idle):
                    output.kind, donated[output] = donor.kind, donated.get(donor, donor)
                elif _is_new_ring(node, output):
                    output.kind = node.inputs[0].owner.kind
                held += output.nbytes - live.pop(donor, 0)
                live[output] = output.nbytes
            if queue:
                owners = (array.owner for array in node.inputs + node.outputs)
                queue.encode(node, (donated.get(owner, owner) for owner in owners), freed // 4)
        peak = max(peak, held)
        viewed = [array.owner for array in node.outputs[:1]]
        reader |= {array.owner: number for array in node.inputs if array.owner not in viewed}
        unread = [array for array in node.outputs if array not in last_use]
        dead.append((number, freed + sum(live.pop(array, 0) for array in dying[n] + unread)))
    sizes.peak_scratch = peak - max(cache_before, sum(live.values()))
    return sizes


def _is_new_ring(node: Node, output: Array) -> bool:
    compressors = node.name == "compress_kv" and output.shape == node.inputs[0].shape
    return compressors or node.name == "splice"


def _temporary_bytes(node: Node) -> int:
    """What a primitive allocates on Metal besides its outputs."""
    if node.name in ("ArgSort", "Sort") and node.inputs[0].shape[-1] > SORT_BLOCK:
        return 2 * (node.inputs[0].nbytes + 4 * node.inputs[0].size)  # values and places, twice
    if node.custom or node.name in ("Flatten", "GatherQMM", "QuantizedMatmul", "Reshape"):
        return sum(array.nbytes for array in node.inputs if not array.contiguous)
    return 0


def _donor(node: Node, output: Array, idle: list[Array]) -> Array | None:
    """The input whose buffer MLX would reuse, because nothing else needs it any more."""
    inputs = node.inputs[:1] if node.name in UPDATES else node.inputs * (node.name in ELEMENTWISE)
    for array in inputs:
        owner = array.owner
        if owner in idle and owner.kind in ("scratch", "cache") and owner.nbytes == output.nbytes:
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
