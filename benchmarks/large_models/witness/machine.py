"""A Mac in simulated time: a host whose Python really runs, a GPU and an SSD."""

import heapq
import math
import mmap
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from mlx_hyds.checkpoint.reader import READS_IN_FLIGHT

# An M5 Max reads 3 MiB at 8.2 GB/s and 9 MiB at 11.1 on one thread, and 14 GB/s on nine (ds4#491).
READ_LATENCY = 170e-6
QUEUE_DEPTH = 32
# These are assumed.
SUBMIT_SECONDS = WAKE_SECONDS = 100e-6  # for an idle GPU to start, and for its host to wake
HANDOVER_SECONDS = 15e-6  # of the interpreter's, to give a read to a thread
COPY_BANDWIDTH = 20e9  # of one thread

_NOWHERE = mmap.mmap(-1, 2**25)  # larger than an expert


class Machine:
    """`now` is the host's time. It passes while code is `run`, and in waits."""

    def __init__(self, disk_bandwidth: float) -> None:
        self.now = self.waited = self.python = 0.0  # `waited` is for the disk
        self.disk, self._gpu_free = Disk(self, disk_bandwidth), 0.0
        self._mark: float | None = None

    def run(self, function: Callable, *args: Any) -> Any:
        """Calls our real code, and charges the host what it takes here."""
        self._mark = time.thread_time()
        result = function(*args)
        self.clock()
        self._mark = None
        return result

    @contextmanager
    def uncharged(self) -> Iterator[None]:
        """For a stand-in that real code calls."""
        self.clock()
        running, self._mark = self._mark is not None, None
        yield
        self._mark = time.thread_time() if running else None

    def clock(self) -> float:
        """Stands in for `time.perf_counter`."""
        if self._mark is not None:
            spent = (mark := time.thread_time()) - self._mark
            self._mark, self.now, self.python = mark, self.now + spent, self.python + spent
        return self.now

    def compute(self, seconds: float) -> float:
        """Queues work on the GPU, and returns the time at which it ends."""
        self._gpu_free = max(self._gpu_free, self.clock() + SUBMIT_SECONDS) + seconds
        return self._gpu_free

    def await_gpu(self, end: float | None = None) -> None:
        """Waits for the work that has this `end`, or else for all."""
        if (end := self._gpu_free if end is None else end) > self.clock():
            self.now = end + WAKE_SECONDS


class Disk:
    """An SSD and the threads that read it, in the order in which the reads were submitted.

    Latencies overlap, and the bytes then pass one read at a time.
    """

    def __init__(self, machine: Machine, bandwidth: float) -> None:
        self.machine, self.bandwidth, self.bytes_read = machine, bandwidth, 0
        self._free, self._threads_free = 0.0, [0.0] * min(READS_IN_FLIGHT, QUEUE_DEPTH)
        self._waiting: deque[Read] = deque()

    def submit(self, reader: Callable, *args: Any) -> "Read":
        """Stands in for a thread pool. The `reader` runs at once, and the host pays for its Python,
        which holds the interpreter. Its `preadv` and its copies are only noted, for a thread."""
        self.machine.now += HANDOVER_SECONDS
        self._waiting.append(read := Read(self, self.machine.clock()))
        reader(*args)
        return read

    def preadv(self, descriptor: int, buffers: list, offset: int) -> int:
        self._waiting[-1].sizes.append(count := sum(map(len, buffers)))
        return count

    def slots(self, count: int, size: int) -> np.ndarray:
        """Page-aligned memory [count, size] that takes no room, and only notes what is copied."""
        waiting = self._waiting

        class Unwritten(np.ndarray):
            def __setitem__(self, where: Any, values: Any) -> None:
                waiting[-1].copied += len(values)

        return np.ndarray((count, size), np.uint8, _NOWHERE, 0, (0, 1)).view(Unwritten)

    def begin_until(self, until: float) -> None:
        """Begins the waiting reads for which a thread is free by then."""
        while self._waiting and self._threads_free[0] <= until:
            self.begin_next()

    def begin_next(self) -> None:
        if (read := self._waiting.popleft()).cancelled:
            return
        now = max(self._threads_free[0], read.submitted)
        for size in read.sizes:
            now = self._free = max(now + READ_LATENCY, self._free) + size / self.bandwidth
        self.bytes_read += sum(read.sizes)
        read.end = now + read.copied / COPY_BANDWIDTH
        heapq.heapreplace(self._threads_free, read.end)


class Read:
    """Stands in for a future. Its `end` is known once it has begun."""

    def __init__(self, disk: Disk, submitted: float) -> None:
        self._disk, self.submitted = disk, submitted
        self.sizes: list[int] = []
        self.copied, self.cancelled = 0, False
        self.end: float | None = None

    def cancel(self) -> bool:
        self._disk.begin_until(self._disk.machine.clock())
        self.cancelled = self.end is None
        return self.cancelled

    def done(self) -> bool:
        self._disk.begin_until(now := self._disk.machine.clock())
        return self.end is not None and self.end <= now

    def exception(self, deadline: float = math.inf) -> None:
        """Waits for it."""
        while self.end is None:
            self._disk.begin_next()
        machine = self._disk.machine
        wait = max(min(self.end, deadline) - machine.clock(), 0)
        machine.now, machine.waited = machine.now + wait, machine.waited + wait


def wait(reads: list[Read], timeout: float = math.inf) -> SimpleNamespace:
    """Stands in for that of `concurrent.futures`."""
    deadline = reads[0]._disk.machine.clock() + timeout if reads else 0
    for read in reads:
        read.exception(deadline)
    return SimpleNamespace(not_done=[read for read in reads if read.end > deadline])
