"""Finds the folder that `--model` names."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS

from mlx_hyds.checkpoint.files import parse_json
from mlx_hyds.errors import InputError
from mlx_hyds.models import Config, read_config


def find_model(path_or_repo: str | Path) -> tuple[Path, Config]:
    """Downloads the model if need be, as mlx-lm would, and refuses one that is not ours."""
    folder = Path(path_or_repo).expanduser()
    if not folder.exists():
        try:
            folder = Path(snapshot_download(str(folder), allow_patterns=DEFAULT_ALLOW_PATTERNS))
        except (HFValidationError, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{folder} is no folder here, and the hub says: {cause}") from None
    config = folder / "config.json"
    if not config.is_file():
        raise InputError(f"{folder} is not a model: it has no config.json")
    return folder, read_config(parse_json(config.read_bytes(), str(config)))
