"""Reading from the disk past the page cache.

The pool is the cache of experts. A second copy in the page cache would only press on the little
memory that is not wired.
"""

import contextlib
import fcntl
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Collection
from pathlib import Path

import numpy as np

from mlx_hyds.errors import InputError

PAGE = 16_384  # Apple Silicon's, and a multiple of a disk's block
BUFFER_BYTES = 8 * 2**20  # a matrix of one of Flash's experts takes one read, wherever it begins
HUGE_PAGE = 2 * 2**20

_per_thread = threading.local()


class ShardReader:
    """Reads from a checkpoint's shards, which it keeps open. Any thread may call `read`."""

    def __init__(self, folder: Path, shards: Collection[str]) -> None:
        self._folder = folder.absolute()
        self._open = {shard: UncachedFile(self._folder / shard) for shard in shards}
        self._as_loaded = {shard: file.stamp() for shard, file in self._open.items()}

    def read(self, shard: str, offset: int, target: np.ndarray) -> None:
        """Fills `target`. Refuses an edited shard, whose experts would join another model's."""
        try:
            if (file := self._open.get(shard)) is None:
                file = self._open[shard] = UncachedFile(self._folder / shard)
            file.read(offset, target)
            if file.stamp() != self._as_loaded[shard]:
                raise InputError(
                    f"{file.path} has changed since it was loaded: load the model again"
                )
        except (OSError, InputError) as error:
            self._open.pop(shard, None)  # a disk that is plugged back in needs a new descriptor
            if isinstance(error, OSError):
                error.filename = str(self._folder / shard)
            raise


class UncachedFile:
    """An open file. It closes with its last reference, and so never under a thread that reads."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        bypass_cache(self._descriptor)

    def stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, target: np.ndarray) -> None:
        """Fills `target`, an array of bytes.

        macOS quietly goes through its cache unless both the offset and the address are aligned to
        the disk's blocks (XNU's `cluster_read_direct`), and Linux refuses. Where they are, whole
        pages go straight into `target`. The rest is read into an aligned buffer, and copied out.
        """
        while len(target):
            skipped, whole = offset % PAGE, len(target) // PAGE * PAGE
            if whole and not skipped and target.ctypes.data % mmap.PAGESIZE == 0:
                count = os.preadv(self._descriptor, [target[:whole].data], offset)
            else:
                pages = _buffer()[: -(-(skipped + len(target)) // PAGE) * PAGE]
                count = os.preadv(self._descriptor, [pages.data], offset - skipped) - skipped
                count = min(max(count, 0), len(target))
                target[:count] = pages[skipped : skipped + count]
            if not count:
                raise InputError(f"{self.path} is truncated: it ends before byte {offset:,}")
            target, offset = target[count:], offset + count


def bypass_cache(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # a file system may refuse, and then reads work as ever
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        else:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)


def _buffer() -> np.ndarray:
    """This thread's. NumPy asks Linux for huge pages, which a disk fills in far fewer pieces."""
    if not hasattr(_per_thread, "buffer"):
        memory = np.empty(BUFFER_BYTES + HUGE_PAGE, np.uint8)
        _per_thread.buffer = memory[-memory.ctypes.data % HUGE_PAGE :][:BUFFER_BYTES]
    return _per_thread.buffer
