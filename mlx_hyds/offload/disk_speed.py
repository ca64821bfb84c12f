"""How fast a disk would give experts, before there are any on it."""

import mmap
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from mlx_hyds.checkpoint.reader import READS_IN_FLIGHT
from mlx_hyds.offload.uncached import UncachedFile, bypass_cache

PIECE_BYTES = 2 * 2**20  # about one matrix of an expert
PIECES, TRIES = 64, 3


@cache
def disk_bandwidth(folder: Path) -> float | None:
    """Bytes a second from the disk that `folder` is or would be on. None if it cannot be written.

    A temporary file is read as the pool reads: in no order, on many threads, past the page cache.
    """
    chance, folder = np.random.default_rng(0), folder.absolute()
    try:
        existing = next(filter(Path.is_dir, [folder, *folder.parents]))
        file = _random_file(existing, chance)
        offsets = (PIECE_BYTES * chance.permutation(PIECES)).tolist()
        targets = list(np.ones((PIECES, PIECE_BYTES), np.uint8))
        with ThreadPoolExecutor(READS_IN_FLIGHT, "disk speed") as threads:

            def seconds() -> float:
                began = time.perf_counter()
                list(threads.map(file.read, offsets, targets))
                return time.perf_counter() - began

            return PIECES * PIECE_BYTES / min(seconds() for _ in range(TRIES))
    except OSError:
        return None


def _random_file(folder: Path, chance: np.random.Generator) -> UncachedFile:
    """It loses its name while it is empty, so not even a crash leaves its bytes behind."""
    descriptor, name = tempfile.mkstemp(dir=folder)
    with open(descriptor, "wb") as stream:
        try:
            file = UncachedFile(Path(name))
        finally:
            os.unlink(name)
        bypass_cache(descriptor)  # macOS would read from its cache whatever a write left there
        piece = mmap.mmap(-1, PIECE_BYTES)  # aligned, or it would be cached all the same
        piece.write(chance.bytes(PIECE_BYTES))
        for _ in range(PIECES):
            stream.write(piece)
        stream.flush()
        os.fsync(descriptor)
    return file
