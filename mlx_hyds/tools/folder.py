"""Finds the folder that `--model` names."""

import json
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS

from mlx_hyds import settings
from mlx_hyds.checkpoint.files import LocalFiles, parse_json
from mlx_hyds.checkpoint.header import read_header
from mlx_hyds.errors import InputError
from mlx_hyds.models import Config, read_config
from mlx_hyds.paths import user_path


def find_model(path_or_repo: str | Path, *, to_run: bool = True) -> tuple[Path, Config]:
    """Downloads the model if need be, as mlx-lm would, and refuses one that is not ours."""
    if to_run and not settings.enabled():
        raise InputError("MLX_HYDS=off leaves these models to mlx-lm: unset it to run them here")
    folder = user_path(path_or_repo)
    if not folder.exists():
        try:
            folder = Path(snapshot_download(str(folder), allow_patterns=DEFAULT_ALLOW_PATTERNS))
        except (HFValidationError, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{folder} is no folder here, and the hub says: {cause}") from None
    config = folder / "config.json"
    if not config.is_file():
        raise InputError(f"{folder} is not a model: it has no config.json")
    checked = read_config(parse_json(config.read_bytes(), str(config)))
    if to_run and not (folder / "tokenizer.json").is_file():
        raise InputError(f"{folder / 'tokenizer.json'} is missing")
    _require_readable(LocalFiles(folder))
    return folder, checked


def _require_readable(files: LocalFiles) -> None:
    """mlx-lm would answer with a traceback, and for the tokenizer only after loading weights."""
    for file in files.listing():
        if fnmatch(file, "model*.safetensors"):
            read_header(files, file)
        elif file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            data = files.read_small(file) or b""
            parse_json(data, files.describe(file))
            if json.detect_encoding(data) != "utf-8":
                raise InputError(f"save {files.describe(file)} as UTF-8 with no byte-order mark")
