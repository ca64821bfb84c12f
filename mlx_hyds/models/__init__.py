"""The architectures: reading their configs and building their networks."""

from mlx_hyds.models.architecture import Config
from mlx_hyds.models.network import Network
from mlx_hyds.models.registry import architecture_named, architecture_of, read_config

__all__ = ["Config", "architecture_named", "architecture_of", "build", "read_config"]


def build(config: Config, drafter: str | None = None) -> Network:
    """The network with lazy, unquantized parameters. `drafter` is None, "mtp" or "dspark"."""
    network = Network(config)
    if drafter is not None:
        network.add_drafter(drafter)
    return network.eval()
