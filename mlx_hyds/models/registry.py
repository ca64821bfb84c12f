"""The architectures that mlx_hyds runs, and the choice among them from a config.json."""

from mlx_hyds.checkpoint import trellis
from mlx_hyds.errors import InputError
from mlx_hyds.models.architecture import Architecture
from mlx_hyds.models.config_fields import Raw
from mlx_hyds.models.deepseek_v4.architecture import DEEPSEEK_V4
from mlx_hyds.models.deepseek_v4.config import DeepseekV4Config
from mlx_hyds.models.hy_v4.architecture import HY_V4
from mlx_hyds.models.hy_v4.config import HyV4Config

Config = DeepseekV4Config | HyV4Config
ARCHITECTURES = {each.config.model_type: each for each in (DEEPSEEK_V4, HY_V4)}

# Other architectures with similar names, which users mistake for ours.
LOOKALIKES = {
    "deepseek_v41": "DeepSeek-V4.1",
    "deepseek_v41_text": "DeepSeek-V4.1",
    "hy_v4_vl": "Hy4's vision model",
    "hy_v4_flash": "Hy4-flash",
}


def architecture_of(config: Config) -> Architecture:
    return ARCHITECTURES[config.model_type]


def read_config(raw: Raw) -> Config:
    """The checked config of a parsed config.json."""
    model_type = raw.get("model_type")
    if (version := raw.get("trellis_version", trellis.VERSION)) != trellis.VERSION:
        raise InputError(
            f"config.json: trellis_version is {version!r}, and this mlx_hyds reads only "
            f"{trellis.VERSION}: upgrade it"
        )
    if architecture := ARCHITECTURES.get(str(model_type)):
        return architecture.config.read(raw)
    lookalike = LOOKALIKES.get(str(model_type))
    ours = " and ".join(f"{name} ({each.title})" for name, each in ARCHITECTURES.items())
    raise InputError(
        f"config.json: model_type {model_type!r} is "
        + (f"{lookalike}, a different architecture" if lookalike else "not supported")
        + f"; mlx_hyds runs {ours}"
    )
