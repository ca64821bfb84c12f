"""Finds the folder that `--model` names."""

import json
from fnmatch import fnmatch
from pathlib import Path

from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS

from mlx_hyds import settings
from mlx_hyds.checkpoint.files import LocalFiles, parse_json
from mlx_hyds.checkpoint.header import read_header
from mlx_hyds.checkpoint.hub import open_files
from mlx_hyds.errors import InputError
from mlx_hyds.mac import kept_awake
from mlx_hyds.models import Config, read_config


def find_model(path_or_repo: str | Path, *, to_run: bool = True) -> tuple[Path, Config]:
    """Downloads the model if need be, as mlx-lm would, and refuses one that is not ours."""
    if to_run:
        require_enabled()
    files = open_files(path_or_repo)
    if (raw_config := files.read_json("config.json")) is None:
        raise InputError(f"{files.name} is not a model: it has no config.json")
    checked = read_config(raw_config)  # before a download of hundreds of gigabytes
    if isinstance(files, LocalFiles):
        folder = files.folder
    else:
        with kept_awake():
            folder = files.snapshot(DEFAULT_ALLOW_PATTERNS)
    if to_run and not (folder / "tokenizer.json").is_file():
        raise InputError(f"{folder / 'tokenizer.json'} is missing")
    _require_readable(LocalFiles(folder))
    return folder, checked


def require_enabled() -> None:
    if not settings.enabled():
        raise InputError("MLX_HYDS=off leaves these models to mlx-lm: unset it to run them here")


def _require_readable(files: LocalFiles) -> None:
    """Names a damaged file. mlx-lm would give a traceback, some only after loading the weights."""
    for file in files.listing():
        if fnmatch(file, "model*.safetensors"):
            read_header(files, file)
        elif file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            data = files.read_small(file) or b""
            parse_json(data, files.describe(file))
            if json.detect_encoding(data) != "utf-8":
                raise InputError(f"save {files.describe(file)} as UTF-8 with no byte-order mark")
