"""DeepSeek-V4's record."""

from mlx_hyds.chat.deepseek_v4 import FAMILY
from mlx_hyds.models.architecture import Architecture
from mlx_hyds.models.deepseek_v4.block import blocks, hyper_head
from mlx_hyds.models.deepseek_v4.config import DeepseekV4Config
from mlx_hyds.models.deepseek_v4.drafter import DeepseekV4Mtp, DSpark
from mlx_hyds.models.deepseek_v4.names import NAMES

ARCHITECTURE = Architecture(
    title="DeepSeek-V4",
    config=DeepseekV4Config,
    names=NAMES,
    chat=FAMILY,
    blocks=blocks,
    hyper_head=hyper_head,
    drafters={"mtp": DeepseekV4Mtp, "dspark": DSpark},
    head_axes={
        "wq_b.weight": 0,
        "attn_sink": 0,
        "wo_a.weight": 0,
        "wo_b.weight": 1,
    },
    head_groups=lambda config: config.o_groups,
    drafter_inputs=lambda config: config.dspark_target_layer_ids,
)
