"""The architectures that mlx_hyds runs, and the choice among them from a config.json."""

from functools import cache
from importlib import import_module

from mlx_hyds.checkpoint.formats import require_known_versions
from mlx_hyds.errors import InputError
from mlx_hyds.model_types import LOOKALIKES, MODEL_TYPES
from mlx_hyds.models.architecture import Architecture, Config
from mlx_hyds.models.config_fields import Raw


@cache  # a plan asks for each of its thousands of tensors
def _record_in(module: str) -> Architecture:
    return import_module(module).ARCHITECTURE


def architecture_named(model_type: str) -> Architecture:
    return _record_in(MODEL_TYPES[model_type])


def architecture_of(config: Config) -> Architecture:
    return architecture_named(config.model_type)


def architectures() -> list[Architecture]:
    return [architecture_named(model_type) for model_type in MODEL_TYPES]


def read_config(raw: Raw) -> Config:
    """The checked config of a parsed config.json."""
    model_type = raw.get("model_type")
    require_known_versions(raw)
    if str(model_type) in MODEL_TYPES:
        return architecture_named(str(model_type)).config.read(raw)
    lookalike = LOOKALIKES.get(str(model_type))
    ours = ", ".join(f"{each.config.model_type} ({each.title})" for each in architectures())
    raise InputError(
        f"config.json: model_type {model_type!r} is "
        + (f"{lookalike}, a different architecture" if lookalike else "not supported")
        + f"; mlx_hyds runs {ours}"
    )
