"""A private folder of checked files that stays within a size. Several processes may share it."""

import logging
import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from mlx_hyds.atomic import STAGING, atomic_write

MAX_DEFAULT_BYTES = 20 * 10**9
MAX_QUEUED_BYTES = 2**30  # of files that are still in memory
_LONG_AGO_NS = 10**12
_OWN_FILE = re.compile(rf"[0-9a-f-]{{40,}}\.npz|{re.escape(STAGING)}-\w+")

log = logging.getLogger(__name__)


class DiskFolder:
    """Files of named arrays, written on a thread of its own. The least recently used go first.

    `limit` is in bytes. By default it is 20 GB or a tenth of the free disk, whichever is less. But
    the folder may be another process's too, so a default is never below what the folder holds, nor
    below the limit that was last given for it, which is noted in a file beside it.
    """

    def __init__(self, path: Path, limit: int | None = None) -> None:
        self.path = path
        path.mkdir(0o700, parents=True, exist_ok=True)
        path.chmod(0o700)
        self._given, self._note = limit is not None, path.with_name(f"{path.name}.limit")
        if limit is None:
            held = sum(size for _, size, _ in self._files())
            usual = min(MAX_DEFAULT_BYTES, (shutil.disk_usage(path).free + held) // 10)
            limit = max(usual, held, self._noted_limit())
        self.limit = limit
        self._queued: dict[str, int] = {}
        self._writer = ThreadPoolExecutor(1, "mlx_hyds disk cache")
        self._writer.submit(self._make_room, 0)

    @property
    def busy(self) -> bool:
        return sum(list(self._queued.values())) > MAX_QUEUED_BYTES

    def size(self, name: str) -> int:
        """The bytes of a file that is stored or queued, or 0."""
        try:
            return self._queued.get(name) or (self.path / name).stat().st_size
        except OSError:
            return 0

    def names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except OSError:  # the user may clear the cache at any time
            return []

    def read(self, name: str, keys: Sequence[str]) -> list[np.ndarray] | None:
        """Some arrays of a file. None if it is gone, or damaged or foreign, which deletes it."""
        try:
            with np.load(self.path / name) as file:  # a zip file, whose checksums NumPy verifies
                if file["name"] == name:
                    return [file[key] for key in keys]
        except FileNotFoundError:
            return None
        except Exception as error:  # damage can make the reader raise anything
            log.warning("dropping %s from the disk cache: %s", name, error)
        self._remove([name])
        return None

    def write(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        self._queued[name] = sum(array.nbytes for array in arrays.values())
        self._writer.submit(self._write, name, arrays)

    def touch(self, names: Sequence[str]) -> None:
        """Marks files as just used, once the writes so far are done. The first lasts longest."""
        self._writer.submit(self._touch, names)

    def expire(self, names: Sequence[str]) -> None:
        """Makes files the first to go when room is needed."""
        self._writer.submit(self._touch, names, _LONG_AGO_NS)

    def remove(self, names: Sequence[str]) -> Future[None]:
        """Deletes files, once the writes so far are done."""
        return self._writer.submit(self._remove, names)

    def close(self) -> None:
        """Waits for the writes."""
        self._writer.shutdown()

    def _write(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self._make_room(self._queued[name] + 2**12)
            with atomic_write(self.path / name, private=True) as stream:
                np.savez(stream, allow_pickle=False, name=name, **arrays)
        except OSError as error:
            log.warning("cannot write to the disk cache: %s", error)
        finally:
            del self._queued[name]

    def _remove(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(OSError):
                (self.path / name).unlink()

    def _touch(self, names: Sequence[str], when: int | None = None) -> None:
        now = when or time.time_ns()
        for age, name in enumerate(names):
            with suppress(OSError):
                os.utime(self.path / name, ns=(now, now - age * 1000))

    def _make_room(self, nbytes: int) -> None:
        files = sorted(self._files(), reverse=True)
        held, limit = sum(size for _, size, _ in files), self.limit
        if not self._given:
            limit = max(limit, held, self._noted_limit())
        elif limit != self._noted_limit():
            with suppress(OSError), atomic_write(self._note) as stream:
                stream.write(b"%d\n" % limit)
        while files and held + nbytes > limit:
            _, size, path = files.pop()
            path.unlink(missing_ok=True)
            held -= size

    def _noted_limit(self) -> int:
        try:
            return int(self._note.read_bytes())
        except (OSError, ValueError):
            return 0

    def _files(self) -> list[tuple[int, int, Path]]:
        """The time, size and path of each of its own files, those left half written included."""
        files = []
        for path in (each for each in self.path.iterdir() if _OWN_FILE.fullmatch(each.name)):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        return files
