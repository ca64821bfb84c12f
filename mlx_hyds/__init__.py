"""DeepSeek-V4 and Hy4-Preview on Apple Silicon."""

import contextlib
from typing import Any

# Python skips the start-up hook in some installs. A checkout that was never installed has none.
with contextlib.suppress(ModuleNotFoundError):
    import mlx_hyds_boot

    mlx_hyds_boot.watch()


def __getattr__(name: str) -> Any:
    """`mlx_hyds.convert`, imported on first use since every mlx-lm program imports this file."""
    if name != "convert":
        raise AttributeError(f"module 'mlx_hyds' has no attribute {name!r}")
    from mlx_hyds.converter.convert import convert

    return convert
