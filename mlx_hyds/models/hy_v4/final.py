"""The final Hy4, as text. Its language model is the preview's, in a checkpoint that also sees."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from mlx_hyds.chat.hy_v4 import FINAL_FAMILY
from mlx_hyds.models import config_fields
from mlx_hyds.models.architecture import Licence
from mlx_hyds.models.config_fields import Raw
from mlx_hyds.models.hy_v4 import architecture as preview
from mlx_hyds.models.hy_v4.config import HyV4Config


@dataclass(frozen=True)
class HyV4FinalConfig(HyV4Config):
    """Its `text_config`, with transformers' defaults for it.

    RoPE has three axes, for time, height and width. For text all three are the position, so it is
    the preview's RoPE whatever `mrope_section` says.
    """

    model_type: ClassVar[str] = "hy_v4_vl"

    hidden_size: int = 6144
    num_hidden_layers: int = 78
    num_attention_heads: int = 64
    q_lora_rank: int = 2048
    index_n_heads: int = 32
    intermediate_size: int = 18432
    moe_intermediate_size: int = 2048

    @classmethod
    def read(cls, raw: Raw) -> Self:
        # The head belongs to the outer model, and so does this key.
        tied = {"tie_word_embeddings": raw.get("tie_word_embeddings", False)}
        return super().read({**config_fields.text_config(raw), **tied})


NAMES = replace(
    preview.NAMES,
    # The BF16 release stacks a layer's experts, and the FP8 one has a tensor for each.
    released=(
        (".mlp.experts.", ".mlp.switch_mlp."),
        (".switch_mlp.gate_up_proj$", ".switch_mlp.gate_up_proj.weight$"),
        (".switch_mlp.down_proj$", ".switch_mlp.down_proj.weight$"),
    ),
    aliases=(
        # transformers' module names, and what its `save_pretrained` writes by default
        ("^model.language_model.", "^model."),
        ("^model.vision_tower.", "^vit."),
        (".hc_head.hc_pre.", ".hc_head."),
        *preview.NAMES.aliases,
        # The scales of stacked experts
        ("_proj_scale$", "_proj.weight_scale$"),
        ("_proj_scale_inv$", "_proj.weight_scale_inv$"),
    ),
    drafters={},
    spare=r"(vit|model\.dfly_layers)\..*",
)

ARCHITECTURE = replace(
    preview.ARCHITECTURE,
    title="Hy4",
    config=HyV4FinalConfig,
    names=NAMES,
    chat=FINAL_FAMILY,
    drafters={},
    licence=Licence(
        "Tencent Hy License 1.0",
        "tencent-hy-license",
        "https://huggingface.co/tencent/Hy4/blob/main/LICENSE",
    ),
    caveat="It reads only text and drafts only from the context: the release's vision tower and "
    "DFly2 drafter are left out.",
)
