"""Decisions that every rank must take alike. With one process they cost nothing."""

import mlx.core as mx
import numpy as np


def is_distributed() -> bool:
    return mx.distributed.init().size() > 1


def is_first() -> bool:
    return mx.distributed.init().rank() == 0


def all_min(number: int) -> int:
    """The least of all ranks' numbers."""
    if not is_distributed():
        return number
    mx.synchronize()  # collectives on two streams would mix on the sockets
    return int(mx.distributed.all_min(mx.array(number, mx.int64), stream=mx.cpu))


def broadcast(data: bytes) -> bytes:
    """Rank 0's `data`, on every rank."""
    size = -all_min(-len(data) if is_first() else 0)
    mine = mx.array(np.frombuffer(data, np.uint8)) if is_first() else mx.zeros(size, mx.uint8)
    return np.array(mx.distributed.all_sum(mine, stream=mx.cpu)).tobytes()
