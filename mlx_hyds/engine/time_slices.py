"""Shares the GPU's time between prompts and running replies."""

import time

import mlx.core as mx

from mlx_hyds.engine.scheduler import Scheduler
from mlx_hyds.runtime.command_buffers import large_command_buffers

PREFILL_SLICE_SECONDS = 0.25


class TimeSlices:
    """While both have work, prefill has a short time slice, and then decoding one as long."""

    def __init__(self) -> None:
        self._decoding = False
        self._prefill_lead = 0.0  # the seconds that prefill has had more than decoding

    def decodes_next(self, scheduler: Scheduler, arriving: bool) -> bool:
        """Whether decoding runs next. The clock has a say, so rank 0 decides for all."""
        prompts = bool(scheduler.prefills or arriving or scheduler.may_admit)
        if not prompts or not scheduler.batches:
            self._prefill_lead = 0.0
            return not prompts
        return self._prefill_lead > (0 if self._decoding else PREFILL_SLICE_SECONDS)

    def run(self, scheduler: Scheduler, decode: bool, passes: int) -> None:
        """Runs so many decoding `passes`, or a little of a prompt."""
        if decode != self._decoding:  # what is in flight belongs to the time slice that ends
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
        self._prefill_lead += -seconds if self._decoding else seconds
