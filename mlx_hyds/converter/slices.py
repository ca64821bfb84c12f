"""Converting without text: one bounded slice at a time, with reads, work and writes overlapped."""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import mlx.core as mx
from rich import progress
from rich.console import Console

from mlx_hyds.checkpoint.formats import Format, Packed
from mlx_hyds.checkpoint.read_ahead import READ_AHEAD_BYTES, Slice, read_ahead
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.converter.output import Output
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.quantize.moments import Moments
from mlx_hyds.converter.quantize.quantize import quantize
from mlx_hyds.converter.source import require_sound
from mlx_hyds.errors import InputError

SLICE_WEIGHTS = 2**24  # 64 MB in float32
WRITES_BEHIND = 4
RECORD_BYTES = 256 * 2**20  # of source or output: about the most that a crash can cost

# For a weight and a matrix in it (an expert, a head, or 0), each input channel's importance.
Importance = Callable[[Weight, int], mx.array | None]


def cut(weight: Weight) -> Iterator[Slice]:
    """A weight in slices of at most `SLICE_WEIGHTS`, none of which spans two matrices."""
    *_, rows, width = (1, *weight.shape)
    parts = math.ceil(rows / max(1, SLICE_WEIGHTS // width))
    for matrix in range(weight.rows // rows):
        for part in range(parts):
            start, stop = (matrix * rows + rows * edge // parts for edge in (part, part + 1))
            yield Slice(weight, matrix, start, stop)


def done_and_left(output: Output) -> tuple[list[Slice], list[Slice]]:
    """The plan's slices, split into those that the folder holds and those still to be written."""
    slices = [each for weight in output.plan.weights.values() for each in cut(weight)]
    lost = output.lost_shards()
    damaged = (i for i, each in enumerate(slices) if output.tensors[each.weight.name].file in lost)
    done = min(output.done, next(damaged, len(slices)))
    return slices[:done], slices[done:]


def write_weights(output: Output, importance: Importance | None, quiet: bool) -> None:
    """Reads, converts and writes every slice that the folder does not hold yet."""
    plan, (done, left) = output.plan, done_and_left(output)
    output.begin(len(done))

    def size(each: Slice) -> int:
        first, last = (plan.nbytes(each.weight) * row for row in (each.start, each.stop))
        return last // each.weight.rows - first // each.weight.rows

    with (
        _progress_bar(sum(map(size, done)), plan.total_bytes, quiet) as advance,
        small_buffer_pool(),
        _Writer(output, len(done)) as writer,
    ):
        for each, pending in read_ahead(plan.source.checkpoint, left, READ_AHEAD_BYTES):
            rows = _convert(plan, each, pending.result(), importance)
            writer.write(each, rows, max(size(each), pending.nbytes))
            advance(size(each))


@contextlib.contextmanager
def _progress_bar(written: int, total: int, quiet: bool) -> Iterator[Callable[[int], None]]:
    """A progress bar that starts at `written` bytes, to be given the bytes of each new slice."""
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True), disable=quiet) as bar:
        yield functools.partial(bar.advance, bar.add_task("", total=total, completed=written))


@contextlib.contextmanager
def small_buffer_pool() -> Iterator[None]:
    """Bounds MLX's buffer cache, which on Metal keeps freed buffers of every size it has seen."""
    limit = mx.set_cache_limit(READ_AHEAD_BYTES)
    try:
        yield
    finally:
        mx.set_cache_limit(limit)


def _convert(plan: Plan, each: Slice, stored: Packed, importance: Importance | None) -> Packed:
    weight, target = each.weight, plan.formats[each.weight.name]
    require_sound(plan.source.config, each, stored)
    if not plan.quantizes(weight):
        return kept(each, stored, target)
    squares = importance(weight, each.matrix) if importance else None
    rows = quantize(stored.values(), target, None if squares is None else Moments.diagonal(squares))
    return finite(weight, each.start, rows)


def kept(each: Slice, stored: Packed, target: Format) -> Packed:
    """The evaluated output of a slice that gets no new codes."""
    rows = stored.cast(target)
    return stored if rows is stored else finite(each.weight, each.start, rows)


def finite(weight: Weight, start: int, rows: Packed) -> Packed:
    """Evaluates new rows of a weight, and refuses them if they overflow."""
    mx.eval(rows.arrays)
    if not rows.is_finite():
        narrow = rows.format.dtype == mx.float16
        remedy = "leave --dtype out" if narrow else "it is damaged, or needs another format"
        raise InputError(f"tensor {weight.stored_name(start)!r} overflows {rows.format}: {remedy}")
    return rows


class _Writer(contextlib.AbstractContextManager):
    """Writes on one thread, and keeps the journal on another since that waits for the disk."""

    def __init__(self, output: Output, done: int) -> None:
        self.output, self.done = output, done
        self.writing, self.recording = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.writes: deque[Future] = deque()
        self.last_record = self.recording.submit(lambda: None)
        self.unrecorded = 0

    def write(self, each: Slice, rows: Packed, cost: int) -> None:
        self.writes.append(self.writing.submit(self.output.write, each.weight, each.start, rows))
        self._wait_for_writes(WRITES_BEHIND)
        self.unrecorded += cost
        if self.unrecorded >= RECORD_BYTES and self.last_record.done():
            self.last_record.result()
            self.last_record = self.recording.submit(self.output.record, self.done)
            self.unrecorded = 0

    def _wait_for_writes(self, leaving: int) -> None:
        while len(self.writes) > leaving:
            self.writes[0].result()  # a write that failed stays first, so `done` never passes it
            self.writes.popleft()
            self.done += 1

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.writing.shutdown()
        self.recording.shutdown()
        # After a failure, save what can be saved, and let the first error be the one reported.
        with contextlib.suppress(*([OSError] if failure else [])):
            self.last_record.result()  # after a failed fsync, a second one proves nothing
            try:
                self._wait_for_writes(0)
            finally:
                self.output.record(self.done)
