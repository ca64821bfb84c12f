"""A checkpoint's files, read by byte range, whether they are in a folder or on the hub."""

import json
import os
import resource
from abc import ABC, abstractmethod
from pathlib import Path

from mlx_hyds.errors import InputError

MAX_SMALL_FILE = 256 * 2**20  # a config, an index or a tokenizer; the real ones are below 20 MB
OPEN_MAX = 10_240  # the open files that macOS lets any process ask for


class Files(ABC):
    """The files of one checkpoint, named by their paths within it. Any thread may read."""

    name: str

    @abstractmethod
    def listing(self, depth: int = 0) -> list[str]:
        """The files at the top level, or so many folders down."""

    @abstractmethod
    def exists(self, file: str) -> bool: ...

    @abstractmethod
    def size(self, file: str) -> int: ...

    @abstractmethod
    def version(self, file: str) -> str:
        """Text that changes when the file does."""

    @abstractmethod
    def read_into(self, file: str, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` with the file's bytes from `offset` on, or raise."""

    def close(self) -> None:  # noqa: B027 (a folder's reads end soon enough by themselves)
        """Cancel the reads under way."""

    def describe(self, file: str) -> str:
        return f"{self.name}/{file}"

    def read(self, file: str, offset: int, length: int) -> bytes:
        buffer = bytearray(length)
        self.read_into(file, offset, memoryview(buffer))
        return bytes(buffer)

    def read_small(self, file: str) -> bytes | None:
        """All of a file that is not a shard, or None if there is no such file."""
        if not self.exists(file):
            return None
        if (size := self.size(file)) > MAX_SMALL_FILE:
            raise InputError(f"{self.describe(file)} is absurdly large: {size:,} bytes")
        data = self.read(file, 0, size)
        refuse_lfs_pointer(data, self.describe(file))
        return data

    def read_json(self, file: str) -> dict | None:
        data = self.read_small(file)
        return None if data is None else parse_json(data, self.describe(file))


class LocalFiles(Files):
    """A folder. It refuses a file that has changed since it first looked at it, so that all it
    gives is of one checkpoint."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.name = str(folder)
        self._first_seen: dict[str, tuple[int, int, int]] = {}

    def listing(self, depth: int = 0) -> list[str]:
        found = filter(Path.is_file, self.folder.glob("*/" * depth + "*"))
        return sorted(path.relative_to(self.folder).as_posix() for path in found)

    def exists(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def size(self, file: str) -> int:
        return self._status(file).st_size

    def version(self, file: str) -> str:
        status = (self.folder / file).stat()
        return f"{status.st_size} {status.st_mtime_ns}"

    def read_into(self, file: str, offset: int, buffer: memoryview) -> None:
        if file not in self._first_seen:
            self._status(file)
        read_file_into(self.folder / file, offset, buffer)
        self._status(file)

    def require_unchanged(self) -> None:
        """Vouches for what others have read from the files that were seen here first."""
        for file in list(self._first_seen):
            self._status(file)

    def _status(self, file: str) -> os.stat_result:
        status = (self.folder / file).stat()
        # Not its ctime, which a backup or a tag in Finder changes too.
        seen = status.st_ino, status.st_size, status.st_mtime_ns
        if self._first_seen.setdefault(file, seen) != seen:
            raise InputError(f"{self.describe(file)} has changed while it was read: start again")
        return status


def read_file_into(path: Path, offset: int, buffer: memoryview) -> None:
    with open(path, "rb", buffering=0) as stream:
        stream.seek(offset)
        while len(buffer):
            if not (count := stream.readinto(buffer)):
                raise InputError(f"{path} is truncated: it ends before byte {stream.tell():,}")
            buffer = buffer[count:]


def allow_many_open_files() -> None:
    """Raises the process's limit, which is 256 on macOS. MLX holds every shard open while a model
    loads, and a model whose experts stream holds each once more, for as long as it lives."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_MAX:  # no limit is -1 on Linux
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (hard if 0 <= hard < OPEN_MAX else OPEN_MAX, hard)
        )


def refuse_lfs_pointer(opening: bytes, where: str) -> None:
    if opening.startswith(b"version https://git-lfs"):
        raise InputError(f"{where} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def parse_json(data: bytes, where: str) -> dict:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{where} is not a JSON object")
    return value


def encode_json(value: dict) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
