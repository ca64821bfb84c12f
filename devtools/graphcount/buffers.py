"""Command buffers: when MLX's Metal back end commits one, and what it holds until it completes."""

from collections.abc import Iterable

from .launches import VIEWS
from .tape import Array, Node

DEFAULT_LIMITS = 50, 50  # launches, and 2^20 elements, on a Max or an Ultra
MAX_IN_FLIGHT = 10  # MAX_ACTIVE_TASKS in MLX's scheduler


class Queue:
    """The command buffers of a host that runs as far ahead of the GPU as MLX lets it.

    A buffer is committed by the rule of `CommandEncoder::needs_commit`, in which an array counts
    whole, and once. The tape undoes `mx.compile`, so it has a few more launches than a Mac would.
    """

    def __init__(
        self, max_launches: int, max_mega_elements: int, in_flight: int = MAX_IN_FLIGHT
    ) -> None:
        self._max_launches, self._max_mega_elements = max_launches, max_mega_elements
        self._in_flight = in_flight
        self.open = self.completed = 0  # the number of the open buffer, and of the oldest in flight
        self._launches = self._elements = 0
        self._bound: set[Array] = set()

    def encode(self, node: Node, buffers: Iterable[Array], temporaries: int = 0) -> None:
        """Adds a node, whose inputs and outputs lie in `buffers`, and its further elements."""
        self._elements += temporaries
        self._launches += len(node.inputs) if node.name == "Concatenate" else 1
        for array, buffer in zip(node.inputs + node.outputs, buffers, strict=True):
            if buffer not in self._bound:
                self._bound.add(buffer)
                self._elements += array.nbytes // array.dtype.size
        if self._launches > self._max_launches or self._elements >> 20 > self._max_mega_elements:
            self._commit()
            self.completed = max(self.completed, self.open - self._in_flight)

    def drain(self) -> None:
        """The host waits for all that it has encoded."""
        self._commit()
        self.completed = self.open

    def _commit(self) -> None:
        self.open, self._launches, self._elements, self._bound = self.open + 1, 0, 0, set()


def count_command_buffers(tape: list[Node], max_launches: int, max_mega_elements: int) -> int:
    """For one evaluation of `tape`, which ends with a commit of its own."""
    queue = Queue(max_launches, max_mega_elements)
    for node in tape:
        if node.name not in VIEWS:
            queue.encode(node, (array.owner for array in node.inputs + node.outputs))
    return queue.open + 1
