"""The two architectures: reading their configs and building their networks."""

from mlx_hyds.models.network import Network
from mlx_hyds.models.registry import Config, architecture_of, read_config

__all__ = ["Config", "architecture_of", "build", "keeps_float32", "read_config"]

# Last parts of the names of sinks, biases of routers and positions, and hyper-connections.
FLOAT32_PARAMETERS = {"attn_sink", "learnable_sink_param", "e_score_correction_bias", "ape"} | {
    prefix + name for prefix in ("", "hc_", "hc_head_") for name in ("fn", "base", "scale")
}


def build(config: Config, drafter: str | None = None) -> Network:
    """The network with lazy, unquantized parameters. `drafter` is None, "mtp" or "dspark"."""
    network = Network(config)
    if drafter is not None:
        network.add_drafter(drafter)
    return network.eval()


def keeps_float32(name: str) -> bool:
    """Whether a parameter must never be narrowed: in bfloat16, a real router bias has 5 values."""
    return name.rpartition(".")[2] in FLOAT32_PARAMETERS
