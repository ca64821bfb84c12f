"""What this Mac has shown about our kernels: which are right, and which are not worth running.

Each fact is a small file, so that several processes can check at once. The folder is named for
the chip, the OS and MLX, and starts empty when any of them changes.
"""

import os
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import mlx.core as mx

VERSION = 1
PASSED = "passed"
_SLOWER = "slower-than-plain"


def machine() -> str:
    chip = mx.device_info().get("device_name") or platform.machine()
    return f"{chip}, {platform.system()} {platform.release()}, MLX {mx.__version__}"  # type: ignore[attr-defined]


def folder() -> Path:
    name = re.sub(r"[^\w.]+", "-", machine())
    return Path.home() / ".cache" / "mlx_hyds" / f"kernels-v{VERSION}" / name


def read(name: str) -> str:
    """`PASSED`, the reason for a failure, or nothing if `name` has not been checked."""
    try:
        return (folder() / name).read_text("utf-8", errors="replace")
    except OSError:
        return ""


def write(name: str, verdict: str) -> None:
    path = folder() / name
    with suppress(OSError):  # without a writable home, the check runs again at the next load
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(verdict, "utf-8")
        draft.replace(path)


def slower_ops() -> frozenset[str]:
    """The ops that run by their definitions here, because that was measured to be faster."""
    return frozenset(read(_SLOWER).split())


def store_slower_ops(names: Iterable[str]) -> None:
    write(_SLOWER, "\n".join(sorted(names)))
