"""Writing a file so that a reader, or a crash, sees all of the old contents or all of the new."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

STAGING = ".staging"  # begins the name of a file that is still being written


@contextlib.contextmanager
def atomic_write(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """A stream whose bytes replace `path` if the block ends without an error.

    A symlink stays, and its target is replaced. A `private` file is readable by its owner alone,
    from its first byte on. Any other keeps the permissions that it had.
    """
    target = Path(os.path.realpath(path))
    staged = target.with_name(f"{STAGING}-{secrets.token_hex(8)}")
    try:
        descriptor = os.open(
            staged, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666
        )
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with open(descriptor, "w+b") as stream:
            if not private and target.exists():
                os.fchmod(descriptor, stat.S_IMODE(target.stat().st_mode))
            yield stream
            stream.flush()
            os.fsync(descriptor)
        os.replace(staged, target)
    finally:
        staged.unlink(missing_ok=True)
