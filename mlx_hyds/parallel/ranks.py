"""Decisions that every rank must take alike. With one process they cost nothing."""

import json
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generation_stream

from mlx_hyds.errors import InputError

_POLL_INTERVAL = 16


def is_distributed() -> bool:
    return mx.distributed.init().size() > 1


def is_first() -> bool:
    return mx.distributed.init().rank() == 0


def all_min(number: int) -> int:
    if not is_distributed():
        return number
    # Generation leaves a step running. Collectives on two streams would mix on the sockets.
    mx.synchronize(generation_stream)
    return int(mx.distributed.all_min(mx.array(number, mx.int64), stream=mx.cpu))


def broadcast(data: bytes) -> bytes:
    """Rank 0's `data`, on every rank."""
    mx.synchronize()  # collectives on two streams would mix on the sockets
    size = -all_min(-len(data) if is_first() else 0)
    mine = mx.array(np.frombuffer(data, np.uint8)) if is_first() else mx.zeros(size, mx.uint8)
    return np.array(mx.distributed.all_sum(mine, stream=mx.cpu)).tobytes()


def any_rank(condition: bool) -> bool:
    return all_min(0 if condition else 1) == 0


def may_poll(tokens: int) -> bool:
    """Whether to ask about stopping now. Ranks seldom do: to agree, they drain their work."""
    return not is_distributed() or tokens % _POLL_INTERVAL == 0


def on_first(action: Callable[[], Any]) -> Any:
    """Acts on the rank that has the user's keyboard and files. All get its result or its error."""
    if not is_distributed():
        return action()
    outcome: dict[str, Any] = {}
    if is_first():
        try:
            outcome["result"] = action()
        except (InputError, OSError) as error:
            outcome["error"] = str(error)
    data = json.dumps(outcome).encode()
    size = -all_min(-len(data))
    mine = mx.array(np.frombuffer(data, np.uint8)) if is_first() else mx.zeros(size, mx.uint8)
    outcome = json.loads(np.array(mx.distributed.all_sum(mine, stream=mx.cpu)).tobytes())
    if "error" in outcome:
        raise InputError(outcome["error"])
    return outcome["result"]
