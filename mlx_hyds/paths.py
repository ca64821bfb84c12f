"""Paths as users type them, and the folder that is ours."""

import fcntl
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlx_hyds import settings
from mlx_hyds.errors import InputError
from mlx_hyds.mac import exclude_from_backups

DEFAULT_HOME = "~/.cache/mlx_hyds"
VOLUMES = Path("/Volumes")  # where macOS mounts disks

# A load asks for the folder hundreds of times, and a `tmutil` that fails takes seconds for each.
_exclude_once = functools.cache(exclude_from_backups)


def user_path(typed: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` would raise on a file called `~draft.txt`."""
    return Path(os.path.expanduser(typed))


def home() -> Path:
    """Where models and caches are kept. They are large and hold prompts, so backups skip it.

    A folder that the user chose and that exists already may hold their own files too, so its
    backups stay as they are.
    """
    folder = user_path(settings.home() or DEFAULT_HOME).absolute()
    if settings.home() is None or not (folder.exists() or missing_part(folder)):
        _exclude_once(folder)
    return folder


def missing_part(path: Path) -> Path | None:
    """The disk that `path` is on, or the target of a link on the way, if that is not there."""
    for part in reversed([path, *path.parents]):
        if not part.exists():
            if part.is_symlink():
                return Path(os.path.realpath(part))
            return part if part.parent == VOLUMES else None
    return None


def require_connected(path: Path) -> None:
    """Refuses a path on an unplugged disk, which would otherwise pass for one that is unused."""
    if missing := missing_part(path):
        raise InputError(f"cannot reach {path}: {missing} is not there. Is its disk connected?")


@contextmanager
def private_locked(folder: Path) -> Iterator[None]:
    """Makes a folder that only its owner can read, and waits to have it to this process alone."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
