"""How ranks exchange what they need to decide alike."""

import json
from typing import Any

import mlx.core as mx
import numpy as np

Group = mx.distributed.Group


def is_distributed() -> bool:
    return mx.distributed.init().size() > 1


def is_first() -> bool:
    return mx.distributed.init().rank() == 0


def all_min(number: int) -> int:
    """The least of all ranks' numbers. With one process it costs nothing."""
    if not is_distributed():
        return number
    mx.synchronize()  # collectives on two streams would mix on the sockets
    return int(mx.distributed.all_min(mx.array(number, mx.int64), stream=mx.cpu))


def broadcast(data: bytes) -> bytes:
    """Rank 0's `data`, on every rank."""
    size = -all_min(-len(data) if is_first() else 0)
    mine = mx.array(np.frombuffer(data, np.uint8)) if is_first() else mx.zeros(size, mx.uint8)
    return np.array(mx.distributed.all_sum(mine, stream=mx.cpu)).tobytes()


def from_all_ranks(value: Any, group: Group) -> list[Any]:
    """Every rank's `value`, by way of JSON."""

    def gathered(numbers: list[int]) -> Any:
        return mx.distributed.all_gather(mx.array([numbers]), group=group, stream=mx.cpu).tolist()

    text = json.dumps(value).encode()
    (longest,) = max(gathered([len(text)]))
    return [json.loads(bytes(padded)) for padded in gathered(list(text.ljust(longest)))]


def from_first_rank(array: mx.array, group: Group) -> mx.array:
    """Rank 0's `array`, without a wait on the host. The others' is never evaluated."""
    return mx.distributed.all_sum(mx.zeros_like(array) if group.rank() else array, group=group)
