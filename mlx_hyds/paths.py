"""Paths as users type them, and the folder that is ours."""

import functools
import os
from pathlib import Path

from mlx_hyds.mac import exclude_from_backups

HOME = "~/.cache/mlx_hyds"

# A load asks for the folder hundreds of times, and a `tmutil` that fails takes seconds for each.
_exclude_once = functools.cache(exclude_from_backups)


def user_path(typed: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` would raise on a file called `~draft.txt`."""
    return Path(os.path.expanduser(typed))


def home() -> Path:
    """Where models and caches are kept. They are large and hold prompts, so backups skip it."""
    _exclude_once(folder := user_path(HOME))
    return folder
