"""DeepSeek-V4 and Hy4-Preview on Apple Silicon."""

import contextlib
import importlib
from typing import Any

# Python skips the start-up hook in some installs. A checkout that was never installed has none.
with contextlib.suppress(ModuleNotFoundError):
    import mlx_hyds_boot

    mlx_hyds_boot.watch()

_PUBLIC = {
    "convert": "converter.convert",
    "Conversation": "tools.conversation",
    "parse_reply": "chat.parser",
}


def __getattr__(name: str) -> Any:
    """The public names, imported on first use since every mlx-lm program imports this file."""
    if name not in _PUBLIC:
        raise AttributeError(f"module 'mlx_hyds' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mlx_hyds.{_PUBLIC[name]}"), name)
