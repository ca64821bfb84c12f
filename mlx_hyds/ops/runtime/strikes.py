"""Keeps a kernel that hangs, faults or aborts from doing so at every load.

One such event proves little: macOS kills a process when memory is short, the power fails, and
another program can make the GPU time out. So each counts as a strike. Two in a row leave the
kernel out for a day, and each further one for ten times as long.
"""

import atexit
import faulthandler
import fcntl
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from mlx_hyds.ops.runtime import verdicts

BANNED = "its first launch keeps ending badly"
DIED = "a process hung or was killed"
ALLOWED = 1
FIRST_BAN = 24 * 3600  # seconds
HUNG_AFTER = 10  # seconds. A first launch compiles for a second or two, and runs for far less.
_MARK, _STRIKES = ".launching", ".strikes"
_REQUESTS_TO_END = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def ban(name: str) -> str:
    """A verdict that begins with `BANNED`, if `name` is left out now. Otherwise nothing."""
    _count_death(name)
    reasons = _reasons(name)
    with suppress(OSError):
        since = time.time() - (verdicts.folder() / (name + _STRIKES)).stat().st_mtime
        if len(reasons) > ALLOWED and since < FIRST_BAN * 10 ** (len(reasons) - ALLOWED - 1):
            return f"{BANNED}: {reasons[-1]}"
    return ""


def add(name: str, reason: str) -> None:
    verdicts.write(name + _STRIKES, "\n".join([*_reasons(name), " ".join(reason.split())]))


def clear(name: str) -> None:
    with suppress(OSError):
        (verdicts.folder() / (name + _STRIKES)).unlink()


@contextmanager
def marked(name: str) -> Iterator[None]:
    """Gives `name` a strike if the process ends inside the block, unless it was asked to.

    The mark is a locked file, and the system drops the lock when the process ends. Its first line
    is the time at which it was made. Anything after that was written by an orderly end.
    """
    _count_death(name)
    with ExitStack() as stack:
        with suppress(OSError):
            verdicts.folder().mkdir(parents=True, exist_ok=True)
            mark = stack.enter_context(open(verdicts.folder() / (name + _MARK), "ab", buffering=0))
            stack.callback(_erase, mark)
            fcntl.flock(mark, fcntl.LOCK_SH)
            stack.enter_context(_noting_an_orderly_end(mark))
            mark.truncate(0)  # another process may be checking the same kernel
            mark.write(b"%d\n" % time.time())
            os.fsync(mark.fileno())  # a stuck GPU may take the whole Mac with it
        yield


@contextmanager
def _noting_an_orderly_end(mark: BinaryIO) -> Iterator[None]:
    """Writes to `mark` if Python exits, or a signal asks the process to end. It still does end.

    Python's signal handlers are for the main thread, and wait for MLX to return. `faulthandler`
    has neither limit. A signal that the program handles itself is left alone.
    """

    def unhandled(number: int) -> bool:
        return signal.getsignal(number) is signal.SIG_DFL

    note = atexit.register(lambda: mark.write(b"exit\n"))
    for number in filter(unhandled, _REQUESTS_TO_END):
        faulthandler.register(number, mark, chain=True)
    try:
        yield
    finally:
        for number in filter(unhandled, _REQUESTS_TO_END):
            faulthandler.unregister(number)
        atexit.unregister(note)


def _count_death(name: str) -> None:
    """Adds a strike if a process left its mark because it hung, crashed or was killed."""
    with suppress(OSError), open(verdicts.folder() / (name + _MARK), "r+b") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises while its maker lives
        began, _, orderly_end = mark.read().partition(b"\n")
        if began.isdigit():
            if not orderly_end or os.fstat(mark.fileno()).st_mtime - int(began) > HUNG_AFTER:
                add(name, DIED)
            _erase(mark)


def _erase(mark: BinaryIO) -> None:
    with suppress(OSError):
        mark.truncate(0)  # for a reader that has it open
        os.unlink(mark.name)


def _reasons(name: str) -> list[str]:
    return verdicts.read(name + _STRIKES).splitlines()
