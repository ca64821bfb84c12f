"""Hy4's MTP layer: the trunk's attention and experts, on one plain residual stream."""

from collections.abc import Mapping

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.cache.step import DRAFTER, Step
from mlx_hyds.models.drafter import Mtp
from mlx_hyds.models.hy_v4.attention import FullAttention
from mlx_hyds.models.hy_v4.block import moe
from mlx_hyds.models.hy_v4.config import HyV4Config
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.project import project


class MtpLayer(nn.Module):
    def __init__(self, config: HyV4Config) -> None:
        super().__init__()
        dims, eps = config.hidden_size, config.rms_norm_eps
        self.enorm = nn.RMSNorm(dims, eps)
        self.hnorm = nn.RMSNorm(dims, eps)
        self.eh_proj = nn.Linear(2 * dims, dims, bias=False)
        self.input_layernorm = nn.RMSNorm(dims, eps)
        self.self_attn = FullAttention(config, f"{DRAFTER}0")
        self.post_attention_layernorm = nn.RMSNorm(dims, eps)
        self.mlp = moe(config)
        self.final_layernorm = nn.RMSNorm(dims, eps)

    def enter(self, earlier: mx.array, embeddings: mx.array) -> mx.array:
        both = mx.concatenate([self.enorm(embeddings), self.hnorm(earlier)], axis=-1)
        return project(both, self.eh_proj)[0]


class HyV4Mtp(Mtp):
    @staticmethod
    def build(config: HyV4Config) -> list[nn.Module]:
        return [MtpLayer(config)]

    def features(self, outputs: Mapping[int, Streams], hidden: mx.array) -> mx.array:
        """After the final norm. Taken before it, no draft is ever accepted."""
        return hidden

    def remember(self, earlier: mx.array, embeddings: mx.array, step: Step) -> None:
        (layer,) = self.layers
        attention, x = layer.self_attn, layer.enter(earlier, embeddings)
        kv, index_k = project(
            x, attention.kv_a_proj_with_mqa, attention.indexer.wk, norm=layer.input_layernorm
        )
        attention.entries(kv, step)
        attention.indexer.index(index_k, step)

    def advance(
        self, earlier: mx.array, embeddings: mx.array, step: Step
    ) -> tuple[mx.array, mx.array]:
        (layer,) = self.layers
        x = layer.enter(earlier, embeddings)
        x = x + layer.self_attn(layer.input_layernorm(x), None, step)[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x), step)
        hidden = layer.final_layernorm(x)
        return hidden, hidden
