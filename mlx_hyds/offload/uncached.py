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
from pathlib import Path

import numpy as np

from mlx_hyds.errors import InputError

PAGE = 16_384  # Apple Silicon's, and a multiple of a disk's block
BUFFER_BYTES = 4 * 2**20

_per_thread = threading.local()


def read_uncached(path: Path, offset: int, target: memoryview) -> os.stat_result:
    """Fills `target` from a file, and returns the file's status after that. Any thread may call it.

    macOS quietly goes through its cache unless both the offset and the address are aligned to the
    disk's blocks (XNU's `cluster_read_direct`), and Linux refuses. A tensor's offset is not, so
    whole pages are read into an aligned buffer, and the wanted part is copied out.
    """
    if not hasattr(_per_thread, "buffer"):
        _per_thread.buffer = np.frombuffer(mmap.mmap(-1, BUFFER_BYTES), np.uint8)
    buffer, missing = _per_thread.buffer, np.frombuffer(target, np.uint8)
    with open(path, "rb", buffering=0) as file:
        _bypass_cache(file.fileno())
        while len(missing):
            skipped = offset % PAGE
            pages = buffer[: -(-(skipped + len(missing)) // PAGE) * PAGE]
            count = min(os.preadv(file.fileno(), [pages], offset - skipped) - skipped, len(missing))
            if count <= 0:
                raise InputError(f"{path} is truncated: it ends before byte {offset:,}")
            missing[:count] = pages[skipped : skipped + count]
            missing, offset = missing[count:], offset + count
        return os.fstat(file.fileno())


def _bypass_cache(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # a file system may refuse, and then reads work as ever
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        else:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
