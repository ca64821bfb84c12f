"""The names of the models that `mlx_hyds pull` keeps, and the folder that each stands for."""

import re
from pathlib import Path

from mlx_hyds.errors import InputError
from mlx_hyds.paths import home, require_connected

ALIASES = {
    "flash": "deepseek-ai/DeepSeek-V4-Flash-0731",
    "pro": "deepseek-ai/DeepSeek-V4-Pro-0813",
    "hy4": "tencent/Hy4-preview-FP8",  # half the download of the BF16 release
    "hy4-final": "tencent/Hy4-FP8",
}
NAME = re.compile(r"\w[\w.+-]{0,99}")
_FOLDERS = {alias: repo.partition("/")[2] for alias, repo in ALIASES.items()}


def models_folder() -> Path:
    require_connected(folder := home() / "models")
    if file := next(filter(Path.is_file, (folder, *folder.parents)), None):
        raise InputError(f"cannot keep models in {folder}: {file} is a file, not a folder")
    return folder


def folder_named(name: str) -> Path:
    """Where the model of this name is kept, or would be. An alias's is named as its release."""
    if not NAME.fullmatch(name):
        raise InputError(f"{name!r} is no model's name: use up to 100 letters, digits and ._+-")
    require_connected(folder := models_folder() / _FOLDERS.get(name, name))
    return folder


def name_of(folder: Path) -> str:
    return next((alias for alias, each in _FOLDERS.items() if each == folder.name), folder.name)


def kept_folder(name: str) -> Path:
    """Like `folder_named`, but refuses a name under which nothing is kept."""
    if (folder := folder_named(name)).is_dir():
        return folder
    if name in ALIASES:
        raise InputError(f"{name} is not made yet: `mlx_hyds pull {name}` converts {ALIASES[name]}")
    raise InputError(f"there is no such folder as {name}, nor such a model in `mlx_hyds list`")
