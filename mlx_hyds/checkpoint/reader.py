"""Open a checkpoint by its headers, and read rows of its weights in the background."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import mlx.core as mx

from mlx_hyds.checkpoint.files import Files
from mlx_hyds.checkpoint.formats import Packed, raw_bytes
from mlx_hyds.checkpoint.shards import read_shards
from mlx_hyds.checkpoint.weights import Weight

READS_IN_FLIGHT = 16


@dataclass(frozen=True)
class Pending:
    """Rows of a weight that are being read. `result` waits for them."""

    _rows: Packed
    _reads: list[Future]
    nbytes: int

    def result(self) -> Packed:
        for read in self._reads:
            read.result()
        return self._rows


class Checkpoint:
    """The tensors of a checkpoint. Other threads only fill buffers: MLX stays on the caller's."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self._pool = ThreadPoolExecutor(READS_IN_FLIGHT, "read")
        try:
            self.shards, self.tensors, self.superseded = read_shards(files, map=self._pool.map)
        except BaseException:
            self.close()
            raise

    def start(self, weight: Weight, start: int = 0, stop: int | None = None) -> Pending:
        """Begin to read rows [start, stop) of a weight, straight into MLX's memory."""
        reads, sizes = [], []

        def fetch(name: str, first: int, last: int) -> mx.array:
            rows, read = self._start_rows(name, first, last)
            reads.append(read)
            sizes.append(rows.nbytes)
            return rows

        # Repacking is lazy, so it can be written down before the bytes have arrived.
        rows = weight.read(fetch, start, stop)
        return Pending(rows, reads, sum(sizes))

    def read(self, weight: Weight, start: int = 0, stop: int | None = None) -> Packed:
        return self.start(weight, start, stop).result()

    def read_tensors(self, names: list[str]) -> list[mx.array]:
        """Small tensors, whole, each as a matrix of its rows."""
        begun = [self._start_rows(n, 0, math.prod(self.tensors[n].shape[:-1])) for n in names]
        for _, read in begun:
            read.result()
        return [rows for rows, _ in begun]

    def _start_rows(self, name: str, first: int, last: int) -> tuple[mx.array, Future]:
        tensor = self.tensors[name]
        rows = mx.zeros((last - first, tensor.shape[-1]), tensor.dtype, stream=mx.cpu)
        offset, buffer = tensor.offset + first * tensor.row_bytes, raw_bytes(rows).data
        return rows, self._pool.submit(self.files.read_into, tensor.file, offset, buffer)

    def close(self) -> None:
        """Abandon all reads."""
        self.files.close()
        self._pool.shutdown(cancel_futures=True)
