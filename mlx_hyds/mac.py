"""A Mac: how much of its memory Metal may use, and keeping it awake."""

import contextlib
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import mlx.core as mx

from mlx_hyds import settings
from mlx_hyds.errors import InputError
from mlx_hyds.settings import GIB

MIB = 2**20
MAC_SIZES = (8, 16, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)  # GiB
LEFT_FOR_MACOS = 8 * GIB
WIRED_LIMIT = "iogpu.wired_limit_mb"


@dataclass(frozen=True)
class Mac:
    """`limit` is Metal's working set, which a `sysctl` may raise to `max_limit`. All in bytes."""

    ram: int
    limit: int
    max_limit: int

    @classmethod
    def with_memory(cls, gib: float) -> Self:
        """A Mac of that size, out of the box. Newer versions of macOS start with a higher limit."""
        if not 0 < gib < math.inf:
            raise InputError(f"--fit takes a Mac's memory in GB, not {gib}")
        ram = int(gib * GIB)
        limit = ram * 2 // 3 if gib <= 36 else ram * 3 // 4
        return cls(ram, limit, max(limit, ram - LEFT_FOR_MACOS))

    @classmethod
    def this(cls) -> Self:
        """This machine as it is now. Under MLX_HYDS_MEMORY_GB, or without Metal, nothing rises."""
        ram, limit, device = settings.installed_memory(), settings.memory_limit(), mx.device_info()
        if limit != device.get("max_recommended_working_set_size"):
            return cls(ram, min(limit, ram), min(limit, ram))
        # A limit that the user has raised even further would be gone after a restart.
        return cls(ram, limit, cls.with_memory(ram / GIB).max_limit)


def wired_limit_command(limit: int) -> str:
    """The command that sets Metal's working set until the Mac restarts. We never run it."""
    return f"sudo sysctl {WIRED_LIMIT}={math.ceil(limit / MIB)}"


def wired_limit_setting() -> str:
    """What that command last set. MLX reads the limit only once, so it cannot tell."""
    if sys.platform != "darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", WIRED_LIMIT]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


@contextlib.contextmanager
def kept_awake() -> Iterator[None]:
    """Keeps a Mac from idle sleep until the block ends or this process dies."""
    if sys.platform != "darwin":
        yield
        return
    with subprocess.Popen(["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]) as caffeinate:
        try:
            yield
        finally:
            caffeinate.terminate()
