"""Finds the folder that `--model` names, and checks it and an adapter's before the load."""

import glob
import json
from pathlib import Path

from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS

from mlx_hyds import settings
from mlx_hyds.checkpoint.files import LocalFiles, parse_json
from mlx_hyds.checkpoint.foreign import (
    refuse_foreign_file,
    refuse_foreign_files,
    refuse_foreign_tensors,
)
from mlx_hyds.checkpoint.header import read_header
from mlx_hyds.checkpoint.hub import open_files
from mlx_hyds.checkpoint.shards import read_shards, shard_files
from mlx_hyds.errors import InputError
from mlx_hyds.mac import kept_awake
from mlx_hyds.models import Config, read_config


def find_model(path_or_repo: str | Path, *, to_run: bool = True) -> tuple[Path, Config]:
    """Downloads the model if need be, as mlx-lm would, and refuses one that is not ours."""
    if to_run:
        require_enabled()
    files = open_files(path_or_repo)
    if (raw_config := files.read_json("config.json")) is None:
        refuse_foreign_files(files)
        raise InputError(f"{files.name} is not a model: it has no config.json")
    checked = read_config(raw_config)  # before a download of hundreds of gigabytes
    if isinstance(files, LocalFiles):
        folder = files.folder
    else:
        if not (shards := shard_files(files)):
            refuse_foreign_files(files)
        small = [each for each in DEFAULT_ALLOW_PATTERNS if not each.endswith(".safetensors")]
        with kept_awake():
            folder = files.snapshot([*small, *map(glob.escape, shards)])
    _require_readable(LocalFiles(folder))
    if to_run and not (folder / "tokenizer.json").is_file():
        raise InputError(f"{folder / 'tokenizer.json'} is missing")
    return folder, checked


def require_enabled() -> None:
    if not settings.enabled():
        raise InputError("MLX_HYDS=off leaves these models to mlx-lm: unset it to run them here")


def require_adapter(folder: str | Path) -> list[str]:
    """The names of an adapter's tensors. Refuses any other folder, which would give a traceback."""
    files = LocalFiles(folder)
    if not files.folder.is_dir():
        refuse_foreign_file(files.name)
        raise InputError(f"there is no folder {folder}: an adapter is named by its folder")
    for file in ("adapters.safetensors", "adapter_config.json"):
        if not files.exists(file):
            refuse_foreign_files(files)
            raise InputError(f"{files.describe(file)} is missing")
    names = list(read_header(files, "adapters.safetensors"))
    refuse_foreign_tensors(files.name, names)
    config = files.read_json("adapter_config.json") or {}
    for key in () if config.get("fine_tune_type") == "full" else ("num_layers", "lora_parameters"):
        if key not in config:
            raise InputError(f"{files.describe('adapter_config.json')} has no {key!r}")
    return names


def _require_readable(files: LocalFiles) -> None:
    """Names a damaged file. mlx-lm would give a traceback, some only after loading the weights."""
    read_shards(files)
    for file in files.listing():
        if file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            data = files.read_small(file) or b""
            parse_json(data, files.describe(file))
            if json.detect_encoding(data) != "utf-8":
                raise InputError(f"save {files.describe(file)} as UTF-8 with no byte-order mark")
