"""What this Mac has shown about our kernels: which are right, and which are fastest.

Each fact is a small file, so that several processes can check at once. The folder is named for
the chip, the OS and MLX, and starts empty when any of them changes. Without a writable home
nothing is kept, and the checks run again at the next load.
"""

import fcntl
import json
import os
import platform
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import mlx.core as mx

from mlx_hyds.atomic import atomic_write

VERSION = 2
PASSED = "passed"
DIED = "a process hung or was killed during its first launch"
_MARK, _WINNERS = ".launching", "winners.json"


def machine() -> str:
    chip = mx.device_info().get("device_name") or platform.machine()
    return f"{chip}, {platform.system()} {platform.release()}, MLX {mx.__version__}"  # type: ignore[attr-defined]


def folder() -> Path:
    name = re.sub(r"[^\w.]+", "-", machine())
    return Path.home() / ".cache" / "mlx_hyds" / f"kernels-v{VERSION}" / name


def read(name: str) -> str:
    """`PASSED`, the reason for a failure, or nothing if `name` has not been checked."""
    with suppress(OSError), open(folder() / (name + _MARK), "rb") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises while its maker lives
        if mark.read():
            return DIED
    try:
        return (folder() / name).read_text("utf-8", errors="replace")
    except OSError:
        return ""


def write(name: str, verdict: str) -> None:
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with atomic_write(folder() / name) as stream:
            stream.write(verdict.encode())


@contextmanager
def marked(name: str) -> Iterator[None]:
    """Leaves the verdict `DIED` on `name` if the process ends inside the block.

    A kernel that hangs or aborts would otherwise do so at every load. The mark is a locked file
    with something in it, and the system drops the lock when the process ends.
    """
    path = folder() / (name + _MARK)

    def erase() -> None:
        with suppress(OSError):
            mark.truncate(0)  # for a reader that has it open
            path.unlink()

    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            mark = stack.enter_context(open(path, "ab", buffering=0))
            stack.callback(erase)
            fcntl.flock(mark, fcntl.LOCK_SH)
            mark.write(b"%d\n" % os.getpid())
            os.fsync(mark.fileno())  # a stuck GPU may take the whole Mac with it
        yield


def winners() -> dict[str, str]:
    """For each race in which the default lost here, the name of the variant that won."""
    with suppress(ValueError):
        if isinstance(stored := json.loads(read(_WINNERS)), dict):
            return stored
    return {}


def store_winners(names: Mapping[str, str]) -> None:
    write(_WINNERS, json.dumps(names, indent=1, sort_keys=True))
