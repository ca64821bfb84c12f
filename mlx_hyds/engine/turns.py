"""Shares the GPU's time between prompts and running replies."""

import time

import mlx.core as mx

from mlx_hyds.engine.command_buffers import large_command_buffers
from mlx_hyds.engine.scheduler import Scheduler

PREFILL_TURN_SECONDS = 0.25


class Turns:
    """While both have work, prefill has a short turn, and then decoding has one as long."""

    def __init__(self) -> None:
        self._decoding = False
        self._owed_to_decoding = 0.0  # seconds

    def decodes_next(self, scheduler: Scheduler, arriving: bool) -> bool:
        """Whether the next turn is decoding's. The clock has a say, so rank 0 decides for all."""
        prompts = bool(scheduler.prefills or arriving or scheduler.may_admit)
        if not prompts or not scheduler.batches:
            self._owed_to_decoding = 0.0
            return not prompts
        return self._owed_to_decoding > (0 if self._decoding else PREFILL_TURN_SECONDS)

    def take(self, scheduler: Scheduler, decode: bool, passes: int) -> None:
        """Runs so many decoding `passes`, or a little of a prompt."""
        if decode != self._decoding:  # what is in flight belongs to the turn that ends
            began = time.perf_counter()
            scheduler.flush()
            if decode and scheduler.prefills:
                mx.synchronize()
            self._charge(began)
            self._decoding = decode
        began = time.perf_counter()
        if decode:
            with large_command_buffers():
                for _ in range(passes):
                    scheduler.decode()
        elif scheduler.prefills:
            scheduler.prefill()
        self._charge(began)

    def _charge(self, began: float) -> None:
        seconds = time.perf_counter() - began
        self._owed_to_decoding += -seconds if self._decoding else seconds
