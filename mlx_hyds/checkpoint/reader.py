"""Open a checkpoint by its headers, and read rows of its weights in the background."""

import re
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import mlx.core as mx

from mlx_hyds.checkpoint.files import Files
from mlx_hyds.checkpoint.formats import Packed, raw_bytes
from mlx_hyds.checkpoint.header import INDEX, Tensor, read_header, shard_name
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.errors import InputError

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
        index = _read_index(files)
        self.shards = _list_shards(files) if index is None else sorted(set(index.values()))
        for shard in self.shards:
            if not files.exists(shard):
                raise InputError(f"{files.describe(shard)} is missing")
        self.tensors: dict[str, Tensor] = {}
        try:
            headers = list(self._pool.map(lambda shard: read_header(files, shard), self.shards))
        except BaseException:
            self.close()
            raise
        for header in headers:
            for name, tensor in header.items():
                if (first := self.tensors.setdefault(name, tensor)) is not tensor:
                    raise InputError(f"tensor {name!r} is in both {first.file} and {tensor.file}")
        if index is not None:
            self._check_index(index)

    def _check_index(self, index: dict[str, str]) -> None:
        found = {name: tensor.file for name, tensor in self.tensors.items()}
        if disagreements := found.items() ^ index.items():
            name = min(disagreements)[0]
            raise InputError(
                f"{self.files.describe(INDEX)} puts {name!r} in {index.get(name, 'no shard')}, "
                f"but it is in {found.get(name, 'none')}"
            )

    def start(self, weight: Weight, start: int = 0, stop: int | None = None) -> Pending:
        """Begin to read rows [start, stop) of a weight, straight into MLX's memory."""
        reads, sizes = [], []

        def fetch(name: str, first: int, last: int) -> mx.array:
            tensor = self.tensors[name]
            rows = mx.zeros((last - first, tensor.shape[-1]), tensor.dtype, stream=mx.cpu)
            offset, buffer = tensor.offset + first * tensor.row_bytes, raw_bytes(rows).data
            reads.append(self._pool.submit(self.files.read_into, tensor.file, offset, buffer))
            sizes.append(rows.nbytes)
            return rows

        # Repacking is lazy, so it can be written down before the bytes have arrived.
        rows = weight.read(fetch, start, stop)
        return Pending(rows, reads, sum(sizes))

    def read(self, weight: Weight, start: int = 0, stop: int | None = None) -> Packed:
        return self.start(weight, start, stop).result()

    def close(self) -> None:
        """Abandon all reads."""
        self.files.close()
        self._pool.shutdown(cancel_futures=True)


def _read_index(files: Files) -> dict[str, str] | None:
    if (index := files.read_json(INDEX)) is None:
        return None
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
        raise InputError(f"{files.describe(INDEX)} has no weight_map from tensors to files")
    for shard in set(shards.values()):
        if not re.fullmatch(r"[^/\\]+\.safetensors", shard) or not shard.isprintable():
            where = files.describe(INDEX)
            raise InputError(f"{where} names {shard!r}, which is not a shard inside its folder")
    return shards


def _list_shards(files: Files) -> list[str]:
    """The shards of a checkpoint with no index: mlx-lm's pick, and any that their names imply."""
    shards = {file for file in files.listing() if re.fullmatch(r"model.*\.safetensors", file)}
    if not shards:
        raise InputError(f"{files.name} holds no model*.safetensors file")
    if numbered := re.fullmatch(r"model-00001-of-(\d{5})\.safetensors", min(shards)):
        shards |= {shard_name(i, int(numbered[1])) for i in range(int(numbered[1]))}
    return sorted(shards)
