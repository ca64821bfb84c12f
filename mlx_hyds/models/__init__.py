"""The two architectures: reading their configs and building their networks."""

from typing import TYPE_CHECKING

from mlx_hyds.errors import InputError
from mlx_hyds.models.config_fields import Raw
from mlx_hyds.models.deepseek_v4.config import DeepseekV4Config
from mlx_hyds.models.hy_v4.config import HyV4Config

if TYPE_CHECKING:
    from mlx_hyds.models.network import Network

Config = DeepseekV4Config | HyV4Config

NEIGHBOURS = {
    "deepseek_v41": "DeepSeek-V4.1",
    "deepseek_v41_text": "DeepSeek-V4.1",
    "hy_v4_vl": "Hy4's vision model",
    "hy_v4_flash": "Hy4-flash",
}

# Last parts of the names of sinks, biases of routers and positions, and hyper-connections.
FLOAT32_PARAMETERS = {"attn_sink", "learnable_sink_param", "e_score_correction_bias", "ape"} | {
    prefix + name for prefix in ("", "hc_", "hc_head_") for name in ("fn", "base", "scale")
}


def read_config(raw: Raw) -> Config:
    model_type = raw.get("model_type")
    for config in (DeepseekV4Config, HyV4Config):
        if model_type == config.model_type:
            return config.read(raw)
    neighbour = NEIGHBOURS.get(str(model_type))
    raise InputError(
        f"config.json: model_type {model_type!r} is "
        + (f"{neighbour}, a different architecture" if neighbour else "not supported")
        + "; mlx_hyds runs deepseek_v4 (DeepSeek-V4) and hy_v4 (Hy4-Preview)"
    )


def build(config: Config, drafter: str | None = None) -> "Network":
    """The network with lazy, unquantized parameters. `drafter` is None, "mtp" or "dspark"."""
    # mlx-lm's layers bring transformers with them, which reading a config should not wait for.
    from mlx_hyds.models.network import Network

    network = Network(config)
    if drafter is not None:
        network.add_drafter(drafter)
    return network.eval()


def keeps_float32(name: str) -> bool:
    """Whether a parameter must never be narrowed: in bfloat16, a real router bias has 5 values."""
    return name.rpartition(".")[2] in FLOAT32_PARAMETERS
