"""What this Mac has shown about our kernels: which are right, and which are fastest.

Each fact is a small file, so that several processes can check at once. The folder is named for
the chip, the OS and MLX, and starts empty when any of them changes. Without a writable home
nothing is kept, and the checks run again at the next load.
"""

import json
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import mlx.core as mx

from mlx_hyds.atomic import atomic_write
from mlx_hyds.paths import home

VERSION = 3
PASSED = "passed"
_WINNERS = "winners.json"


def machine() -> str:
    chip = mx.device_info().get("device_name") or platform.machine()
    return f"{chip}, {platform.system()} {platform.release()}, MLX {mx.__version__}"  # type: ignore[attr-defined]


def folder() -> Path:
    name = re.sub(r"[^\w.]+", "-", machine())
    return home() / f"kernels-v{VERSION}" / name


def read(name: str) -> str:
    """`PASSED`, the reason for a failure, or nothing if `name` has not been checked."""
    try:
        return (folder() / name).read_text("utf-8", errors="replace")
    except OSError:
        return ""


def write(name: str, verdict: str) -> None:
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with atomic_write(folder() / name) as stream:
            stream.write(verdict.encode())


def winners() -> dict[str, str]:
    """For each trial in which the default lost here, the name of the variant that won."""
    with suppress(ValueError):
        if isinstance(stored := json.loads(read(_WINNERS)), dict):
            return stored
    return {}


def store_winners(names: Mapping[str, str]) -> None:
    write(_WINNERS, json.dumps(names, indent=1, sort_keys=True))
