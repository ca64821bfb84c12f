"""The memory that models in other processes hold, so that a second load never swaps the Mac.

Each loaded model has a locked file that says what it holds. The lock ends with the process, even a
killed one, so a file that nobody locks counts for nothing.
"""

import fcntl
import json
import os
import secrets
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TextIO

from mlx_hyds import settings
from mlx_hyds.errors import NoMemory
from mlx_hyds.models import budget
from mlx_hyds.paths import home, private_locked
from mlx_hyds.settings import GIB

LOADED = "loaded-v1"


class Neighbour(NamedTuple):
    pid: int
    program: str  # without its arguments, which may hold a key or a prompt
    nbytes: int

    def __str__(self) -> str:
        return f"process {self.pid} ({self.program}) holds {self.nbytes / GIB:.3g} GiB"


def reserve_memory(model: object, nbytes: int) -> None:
    """Notes `nbytes` as held while `model` lives. Raises if they do not fit beside the others."""
    folder = home() / LOADED
    with suppress(OSError), private_locked(folder):  # a home that is read-only stops no load
        others = [each for each in _neighbours(folder) if each.pid != os.getpid()]
        room = budget.usable_bytes(max(settings.working_set(), settings.memory_limit()))
        if others and sum(each.nbytes for each in others) + nbytes > room:
            raise NoMemory(
                f"this model needs {nbytes / GIB:.3g} GiB of the {room / GIB:.3g} that models may "
                f"use, and {' and '.join(map(str, others))}: stop that first, or use it if it is a "
                "server. MLX_HYDS_MEMORY_GB makes each take less"
            )
        file = (folder / f"{secrets.token_hex(8)}.json").open("x")
        weakref.finalize(model, _release, file, os.getpid())
        fcntl.flock(file, fcntl.LOCK_EX)
        json.dump(Neighbour(os.getpid(), Path(sys.argv[0]).name, nbytes), file)
        file.flush()


def _release(file: TextIO, owner: int) -> None:
    with suppress(OSError), file:
        if os.getpid() == owner:  # and not a forked child that exits
            os.unlink(file.name)


def _neighbours(folder: Path) -> Iterator[Neighbour]:
    for path in folder.glob("*.json"):
        with suppress(FileNotFoundError, ValueError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield Neighbour(*json.load(file))
            else:
                path.unlink()
