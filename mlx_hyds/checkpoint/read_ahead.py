"""Reading many slices of a checkpoint in order, with the next ones already on their way."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from mlx_hyds.checkpoint.reader import Checkpoint, Pending
from mlx_hyds.checkpoint.weights import Weight

READ_AHEAD_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Slice:
    """Rows [start, stop) of a weight. They begin in its matrix (expert or head) number `matrix`."""

    weight: Weight
    matrix: int
    start: int
    stop: int


def read_ahead(
    checkpoint: Checkpoint, slices: Iterable[Slice], max_bytes: int
) -> Iterator[tuple[Slice, Pending]]:
    """Yields each slice with its rows, while about `max_bytes` of later ones are being read."""
    begun: deque[tuple[Slice, Pending]] = deque()
    ahead = 0
    for each in slices:
        begun.append((each, checkpoint.start(each.weight, each.start, each.stop)))
        ahead += begun[-1][1].nbytes
        while ahead > max_bytes:
            ahead -= begun[0][1].nbytes
            yield begun.popleft()
    while begun:
        yield begun.popleft()
