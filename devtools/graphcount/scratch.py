"""The most scratch that one of our steps can hold on a Mac, with any kernels rejected."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import mlx.core as mx

from mlx_hyds.cache.step import MAX_TRACED_TOKENS
from mlx_hyds.ops.runtime.dispatch import OPS, Overrides, override
from mlx_hyds.runtime.command_buffers import LIMITS, large_command_buffers

from .buffers import DEFAULT_LIMITS, Queue
from .session import Session
from .sizes import measure_sizes


@contextmanager
def rejecting(names: Iterable[str]) -> Iterator[None]:
    """As if every variant of these ops' kernels had failed the self-check."""
    with ExitStack() as stack:
        stack.callback(override, override(Overrides()))  # each call makes ops choose again
        for name in names:
            stack.enter_context(patch.object(OPS[name], "candidates", lambda *_: iter(())))
        yield


def held_scratch(session: Session, batch: int, length: int) -> int:
    """Bytes, with all that command buffers in flight hold, for the engine or for stock mlx-lm.

    A decode step or a verify may be a replay, which cannot wait for the GPU. It has large command
    buffers, unless a program calls the model itself or brings its own sampler.
    """
    if length > MAX_TRACED_TOKENS:
        tape, limits = session.tape(batch, length, waits=True), [DEFAULT_LIMITS]
    else:
        with large_command_buffers():
            tape = session.tape(batch, length, logits=True)
            limits = [DEFAULT_LIMITS, (*map(mx.config.get, LIMITS, DEFAULT_LIMITS),)]
    return max(measure_sizes(tape, Queue(*each)).peak_scratch for each in set(limits))
