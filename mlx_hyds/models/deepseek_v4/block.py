"""DeepSeek-V4's block: attention and experts, each behind a hyper-connection (mHC)."""

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.cache import Step
from mlx_hyds.layers.hyper_connection import HyperConnection, split_last_layer
from mlx_hyds.layers.moe import MLP, Experts, MoE, Router
from mlx_hyds.models.deepseek_v4.attention import ATTENTION
from mlx_hyds.models.deepseek_v4.config import DeepseekV4Config
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.runtime.dispatch import plain


class Block(nn.Module):
    """One layer. A `hashed` one looks up each token's experts by its id."""

    def __init__(self, config: DeepseekV4Config, attn: nn.Module, hashed: bool = False) -> None:
        super().__init__()
        dims, hidden = config.hidden_size, config.moe_intermediate_size
        experts, limit = config.n_routed_experts, config.swiglu_limit
        self.attn_hc = HyperConnection(config.hc_mult, dims, config.mixing)
        self.attn_norm = nn.RMSNorm(dims, config.rms_norm_eps)
        self.attn = attn
        self.ffn_hc = HyperConnection(config.hc_mult, dims, config.mixing)
        self.ffn_norm = nn.RMSNorm(dims, config.rms_norm_eps)
        self.ffn = MoE(
            Router(experts, dims, config.routing, config.vocab_size if hashed else 0),
            Experts(experts, dims, hidden, limit),
            MLP(dims, hidden, limit),
        )

    def __call__(
        self, streams: Streams, chosen: mx.array | None, step: Step
    ) -> tuple[Streams, mx.array | None]:
        """The new streams. `chosen` passes through: no layer here reuses another's keys."""
        attention, wo_b = split_last_layer(self.attn, step.int8)
        with plain(when=self.training or step.plain):
            x, streams, projected = self.attn_hc.into(self.attn, streams, self.attn_norm)
            streams = streams.add(attention(x, step, *projected), wo_b)
            x, streams, projected = self.ffn_hc.into(self.ffn, streams, self.ffn_norm)
            return streams.add(self.ffn(x, step, *projected)), chosen


def blocks(config: DeepseekV4Config) -> list[nn.Module]:
    kinds = zip(config.layer_types, config.mlp_layer_types, strict=True)
    return [
        Block(config, ATTENTION[attention](config, f"layers.{layer}"), mlp == "hash_moe")
        for layer, (attention, mlp) in enumerate(kinds)
    ]


def hyper_head(config: DeepseekV4Config) -> HyperConnection:
    return HyperConnection(config.hc_mult, config.hidden_size, config.mixing, head=True)
