"""Paths as users type them."""

import os
from pathlib import Path


def user_path(typed: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` would raise on a file called `~draft.txt`."""
    return Path(os.path.expanduser(typed))
