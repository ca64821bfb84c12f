"""Hy4's block: attention and a feed-forward layer, each behind an independent hyper-connection."""

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.cache import Step
from mlx_hyds.layers.hyper_connection import HyperConnection, split_last_layer
from mlx_hyds.layers.moe import MLP, Experts, MoE, Router
from mlx_hyds.models.hy_v4.attention import ATTENTION
from mlx_hyds.models.hy_v4.config import HyV4Config
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.runtime.dispatch import plain


class HyperLayer(nn.Module):
    """Holds a hyper-connection under the name `hc_pre`, which the checkpoint gives it."""

    def __init__(self, config: HyV4Config) -> None:
        super().__init__()
        streams, dims = config.hc_mult, config.hidden_size
        self.hc_pre = HyperConnection(streams, dims, config.mixing, prefix="hc_")


def moe(config: HyV4Config) -> MoE:
    """The mixture of experts. Unlike DeepSeek's, its shared expert has no clamp."""
    dims, hidden = config.hidden_size, config.moe_intermediate_size
    return MoE(
        Router(config.n_routed_experts, dims, config.routing),
        Experts(config.n_routed_experts, dims, hidden, config.swiglu_limit),
        MLP(dims, hidden * config.n_shared_experts),
    )


class Block(nn.Module):
    """One layer. Its hyper-connections (iHC) read and write the streams, but never mix them."""

    def __init__(self, config: HyV4Config, layer: int) -> None:
        super().__init__()
        dims, dense = config.hidden_size, config.mlp_layer_types[layer] == "dense"
        self.hc_attn_layer = HyperLayer(config)
        self.input_layernorm = nn.RMSNorm(dims, config.rms_norm_eps)
        self.self_attn = ATTENTION[config.indexer_types[layer]](config, f"layers.{layer}")
        self.hc_mlp_layer = HyperLayer(config)
        self.post_attention_layernorm = nn.RMSNorm(dims, config.rms_norm_eps)
        self.mlp = MLP(dims, config.intermediate_size) if dense else moe(config)

    def __call__(
        self, streams: Streams, chosen: mx.array | None, step: Step
    ) -> tuple[Streams, mx.array | None]:
        """The new streams, and the latest indexer's choice of tokens [B, L, k]."""
        attention, o_proj = split_last_layer(self.self_attn, step.int8)
        with plain(when=self.training or step.plain):
            x, streams = self.hc_attn_layer.hc_pre(streams, self.input_layernorm)
            out, chosen = attention(x, chosen, step)
            x, streams, projected = self.hc_mlp_layer.hc_pre.into(
                self.mlp, streams.add(out, o_proj), self.post_attention_layernorm
            )
            return streams.add(self.mlp(x, step, *projected)), chosen


def blocks(config: HyV4Config) -> list[nn.Module]:
    return [Block(config, layer) for layer in range(config.num_hidden_layers)]


def hyper_head(config: HyV4Config) -> HyperConnection:
    streams, dims = config.hc_mult, config.hidden_size
    return HyperConnection(streams, dims, config.mixing, head=True, prefix="hc_head_")
