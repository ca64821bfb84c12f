"""Hy4-Preview's record."""

from mlx_hyds.chat.hy_v4 import FAMILY
from mlx_hyds.models.architecture import Architecture, HeadSlice
from mlx_hyds.models.hy_v4.block import blocks, hyper_head
from mlx_hyds.models.hy_v4.config import HyV4Config
from mlx_hyds.models.hy_v4.drafter import HyV4Mtp
from mlx_hyds.models.hy_v4.names import NAMES


def _borrowed_keys(config: HyV4Config, block: int) -> int:
    return config.index_topk if config.indexer_types[block] == "shared" else 0


def _head_slices(config: HyV4Config) -> dict[str, HeadSlice]:
    """Each head of `kv_b_proj` holds its rows for the key, and then those for the value."""
    keys = config.qk_nope_head_dim
    head = ("kv_b_proj", keys + config.v_head_dim, config.kv_lora_rank)
    return {"embed_q": HeadSlice(*head, 0, True), "unembed_out": HeadSlice(*head, keys, False)}


ARCHITECTURE = Architecture(
    title="Hy4-Preview",
    config=HyV4Config,
    names=NAMES,
    chat=FAMILY,
    blocks=blocks,
    hyper_head=hyper_head,
    drafters={"mtp": HyV4Mtp},
    head_axes={
        "q_b_proj.weight": 0,
        "learnable_sink_param": 0,
        "embed_q.weight": 0,
        "unembed_out.weight": 0,
        "linear_gate.weight": 0,
        "o_proj.weight": 1,
    },
    head_groups=lambda config: config.num_attention_heads,
    borrowed_keys=_borrowed_keys,
    head_slices=_head_slices,
)
