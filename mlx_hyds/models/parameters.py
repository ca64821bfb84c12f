"""What a parameter is, told from its name. A name means the same in every architecture."""

from mlx_hyds.models.registry import architectures

EMBEDDING = "model.embed_tokens.weight"


def is_routed(name: str) -> bool:
    """Whether a parameter belongs to the routed experts."""
    return ".switch_mlp." in name


def is_router(name: str) -> bool:
    """Whether it is a router's matrix. That is never rounded, which would change its choices."""
    return name.endswith(".gate.weight")


def in_drafter(name: str) -> bool:
    return any(name.startswith(each.names.drafter_prefix) for each in architectures())


def keeps_float32(name: str) -> bool:
    """Whether a parameter must never be narrowed: in bfloat16, a real router bias has 5 values."""
    return any(name.rpartition(".")[2] in each.names.float32 for each in architectures())
