"""The SHA-256 of files of weights. Each is read once, and then known by its stamp.

Digests are kept in our own folder, since a model's may be read-only or the hub's cache.
"""

import contextlib
import hashlib
import re
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from mlx_hyds.atomic import atomic_write
from mlx_hyds.paths import home

SMALL_BYTES = 2**24  # such a file takes milliseconds to hash, and is not worth remembering
THREADS = 4  # at about 2 GB/s each, these outrun an SSD

_known: dict["Stamp", str] = {}  # for when our folder cannot be written to


class Stamp(NamedTuple):
    """What any write to a file changes. A program can set `modified` back, but not `changed`."""

    inode: int
    size: int
    modified: int
    changed: int

    @staticmethod
    def of(path: Path) -> "Stamp":
        status = path.stat()
        return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def digest(path: Path, stamp: Stamp) -> str | None:
    """Of the file as it was at `stamp`. None if it has since changed or gone."""
    try:
        if (found := _remembered(stamp)) is None:
            with path.open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
        if Stamp.of(path) != stamp:
            return None
    except FileNotFoundError:
        return None
    if stamp.size > SMALL_BYTES and not _remembered(stamp):
        _known[stamp] = found
        with contextlib.suppress(OSError):
            (note := _note(stamp)).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(note) as stream:
                stream.write(found.encode())
    return found


def digests(stamps: Mapping[Path, Stamp], *, quiet: bool = False) -> list[str | None]:
    """The `digest` of each of several files."""
    if (size := bytes_to_hash(stamps)) >= 1e9 and not quiet:
        notice = f"hashing {size / 1e9:.0f} GB of weights, once, so that saved caches can name them"
        print(f"mlx_hyds: {notice}", file=sys.stderr, flush=True)
    with ThreadPoolExecutor(THREADS, "hash") as pool:
        return list(pool.map(digest, stamps, stamps.values()))


def bytes_to_hash(stamps: Mapping[Path, Stamp]) -> int:
    """The size of the large files whose digests are not known yet."""
    return sum(x.size for x in stamps.values() if x.size > SMALL_BYTES and not _remembered(x))


def _remembered(stamp: Stamp) -> str | None:
    if stamp.size > SMALL_BYTES and stamp not in _known:
        with contextlib.suppress(OSError):
            if re.fullmatch(rb"[0-9a-f]{64}", noted := _note(stamp).read_bytes()):
                _known[stamp] = noted.decode()
    return _known.get(stamp)


def _note(stamp: Stamp) -> Path:
    return home() / "digests-v1" / "-".join(map(str, stamp))
