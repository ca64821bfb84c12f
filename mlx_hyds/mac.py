"""A Mac: how much of its memory Metal may use, its sleep, its disk and its backups."""

import contextlib
import math
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import mlx.core as mx

from mlx_hyds import settings
from mlx_hyds.errors import InputError
from mlx_hyds.settings import GIB

MIB = 2**20
MAC_SIZES = (8, 16, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)  # GiB
LEFT_FOR_MACOS = 8 * GIB
# The share of its memory that Metal may use after a restart, by the GiB from which it applies.
# Apple documents neither table: they are what Macs of each size report.
DEFAULT_SHARES = {0: 2 / 3, 16: 0.74, 32: 0.78, 64: 0.81, 128: 0.84, 256: 0.87, 512: 0.90625}
DEFAULT_SHARES_BEFORE_MACOS_26 = {0: 2 / 3, 48: 0.75}
WIRED_LIMIT = "iogpu.wired_limit_mb"
# Prints the space that Finder calls available, which only Foundation knows.
_AVAILABLE_BYTES = """
ObjC.import('Foundation');
function run(paths) {
  const key = 'NSURLVolumeAvailableCapacityForImportantUsageKey';
  const values = $.NSURL.fileURLWithPath(paths[0]).resourceValuesForKeysError($([key]), null);
  return String(ObjC.unwrap(values.objectForKey(key)));
}
"""


@dataclass(frozen=True)
class Mac:
    """Its memory and Metal's working set, in bytes.

    `limit` is the present one. A restart resets it to `default_limit`, and a `sysctl` may raise it
    to `max_limit`.
    """

    ram: int
    limit: int
    default_limit: int
    max_limit: int

    @classmethod
    def with_memory(cls, gib: float) -> Self:
        """A Mac of that size, just started, on macOS 26 or later."""
        if not 0 < gib < math.inf:
            raise InputError(f"--fit takes a Mac's memory in GB, not {gib}")
        ram = int(gib * GIB)
        limit = _default_limit(ram, DEFAULT_SHARES)
        return cls(ram, limit, limit, max(limit, ram - LEFT_FOR_MACOS))

    @classmethod
    def this(cls) -> Self:
        """This machine as it is now. Under MLX_HYDS_MEMORY_GB, or without Metal, nothing rises."""
        ram, limit, device = settings.installed_memory(), settings.memory_limit(), mx.device_info()
        if limit != device.get("max_recommended_working_set_size"):
            return cls(ram, *[min(limit, ram)] * 3)
        default = limit
        if wired_limit_setting().strip() not in ("", "0"):  # Metal then reports only that
            old = platform.mac_ver()[0].startswith("15.")
            default = _default_limit(ram, DEFAULT_SHARES_BEFORE_MACOS_26 if old else DEFAULT_SHARES)
        return cls(ram, limit, default, max(default, ram - LEFT_FOR_MACOS))


def _default_limit(ram: int, shares: dict[int, float]) -> int:
    return int(ram * shares[max(gib for gib in shares if gib * GIB <= ram)])


def wired_limit_command(limit: int) -> str:
    """The command that sets Metal's working set until the Mac restarts. We never run it."""
    return f"sudo sysctl {WIRED_LIMIT}={math.ceil(limit / MIB)}"


def wired_limit_setting() -> str:
    """What that command last set, or 0. MLX reads the limit only once, so it cannot tell."""
    return _run("/usr/sbin/sysctl", "-n", WIRED_LIMIT) or ""


def available_disk(folder: Path) -> int:
    """The bytes that fit on a folder's disk, with those that macOS purges to make room.

    Its figure is 0 on a disk that is not APFS, and while nobody is logged in.
    """
    script = "/usr/bin/osascript", "-l", "JavaScript", "-e", _AVAILABLE_BYTES
    answer = (_run(*script, str(folder.absolute())) or "").strip()
    return max(shutil.disk_usage(folder).free, int(answer) if answer.isdecimal() else 0)


def exclude_from_backups(folder: Path) -> None:
    """Makes a folder that Time Machine skips. That takes seconds, so a file notes it as done."""
    done = folder / ".excluded-from-backups"
    with contextlib.suppress(OSError):  # whoever writes to the folder will report it
        if sys.platform == "darwin" and not done.exists():
            folder.mkdir(parents=True, exist_ok=True)
            if _run("/usr/bin/tmutil", "addexclusion", str(folder.resolve())) is not None:
                done.touch()


@contextlib.contextmanager
def kept_awake() -> Iterator[None]:
    """Keeps a Mac from idle sleep until the block ends or this process dies."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "darwin":
            with contextlib.suppress(OSError):  # no reason not to do the work
                # With `close_fds`, Python would fork a process that holds the whole model.
                command = ["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]
                caffeinate = stack.enter_context(subprocess.Popen(command, close_fds=False))
                stack.callback(caffeinate.terminate)
        yield


def _run(*command: str) -> str | None:
    """What one of macOS's own commands prints. None if it fails, or if this is no Mac."""
    if sys.platform != "darwin":
        return None
    try:
        return subprocess.run(command, capture_output=True, check=True, timeout=30).stdout.decode()
    except (OSError, subprocess.SubprocessError):
        return None
