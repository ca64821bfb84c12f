"""Hy4's MTP layer: the trunk's attention and experts, on one residual stream."""

from collections.abc import Mapping

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.cache.step import DRAFTER, Step
from mlx_hyds.models.draft_steps import DraftStep
from mlx_hyds.models.drafter import Mtp
from mlx_hyds.models.hy_v4.attention import FullAttention, Indexer
from mlx_hyds.models.hy_v4.block import moe
from mlx_hyds.models.hy_v4.config import HyV4Config
from mlx_hyds.ops.attend import Entries, Window
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.project import project
from mlx_hyds.ops.top_k import top_k
from mlx_hyds.settings import MAX_DRAFTS


class MtpIndexer(Indexer):
    """While drafting, it chooses among this round's drafts and the cached tokens together.

    In its result the drafts are numbered first, and then the cached tokens from position 1 on.
    """

    def __call__(self, q: mx.array, weights: mx.array, k: mx.array, step: Step) -> mx.array | None:
        if not isinstance(step, DraftStep):
            return super().__call__(q, weights, k, step)
        cached, own = self.cache_keys(k, step), step.drafted[self.name]
        if own.shape[1] + cached.length <= self.top_k:
            return None
        q, rotation = q.reshape(*weights.shape, -1), step.rotation(self.rope)
        of_drafts, of_cached = (
            index_scores(q, rotation, weights, keys, visible, keys.shape[1])
            for keys, visible in ((own, step.count), (cached.buffer.data, cached.visible))
        )
        return top_k(mx.concatenate([of_drafts, of_cached[..., 1:]], axis=-1), self.top_k)


class MtpAttention(FullAttention):
    """`FullAttention` that can also see this round's drafts, which are not in the cache."""

    def __init__(self, config: HyV4Config, name: str) -> None:
        super().__init__(config, name)
        self.indexer = MtpIndexer(config, self.indexer.name)

    def visible_keys(
        self, kv: mx.array, chosen: mx.array | None, step: Step
    ) -> tuple[Window | None, Entries]:
        """While drafting: the chosen drafts as a window, and the chosen tokens as entries."""
        if not isinstance(step, DraftStep):
            return super().visible_keys(kv, chosen, step)
        entries, own = self.cache_kv(kv, step), step.drafted[f"{self.name}.entries"]
        if chosen is None:
            chosen = step.all_cached(entries.length)
            return Window(own, step.last, MAX_DRAFTS), entries._replace(chosen=chosen)
        count = own.shape[1]
        first = chosen[:, 0, :count]  # choices rise, so any of the round's rows are among these
        last = (first < count).sum(axis=1, keepdims=True) - 1
        rows = mx.take_along_axis(own, mx.minimum(first, count - 1)[..., None], axis=1)
        positions = mx.where(chosen < count, -1, chosen - (count - 1))
        return Window(rows, last, MAX_DRAFTS), entries._replace(chosen=positions)


class MtpLayer(nn.Module):
    """A pre-norm transformer layer without hyper-connections. `HyV4Mtp.run_layer` runs it."""

    def __init__(self, config: HyV4Config) -> None:
        super().__init__()
        dims, eps = config.hidden_size, config.rms_norm_eps
        self.enorm = nn.RMSNorm(dims, eps)
        self.hnorm = nn.RMSNorm(dims, eps)
        self.eh_proj = nn.Linear(2 * dims, dims, bias=False)
        self.input_layernorm = nn.RMSNorm(dims, eps)
        self.self_attn = MtpAttention(config, f"{DRAFTER}0")
        self.post_attention_layernorm = nn.RMSNorm(dims, eps)
        self.mlp = moe(config)
        self.final_layernorm = nn.RMSNorm(dims, eps)

    def combine(self, earlier: mx.array, embeddings: mx.array) -> mx.array:
        """The layer's input [B, L, D], from token p and the trunk's features at p - 1."""
        both = mx.concatenate([self.enorm(embeddings), self.hnorm(earlier)], axis=-1)
        return project(both, self.eh_proj)[0]


class HyV4Mtp(Mtp):
    """The drafter of Hy4-Preview."""

    @staticmethod
    def build(config: HyV4Config) -> list[nn.Module]:
        return [MtpLayer(config)]

    def features(self, outputs: Mapping[int, Streams], hidden: mx.array) -> mx.array:
        """The trunk's hidden state after its final norm. Without the norm no draft is accepted."""
        return hidden

    def cache_keys(self, earlier: mx.array, embeddings: mx.array, step: Step) -> None:
        (layer,) = self.layers
        attention, x = layer.self_attn, layer.combine(earlier, embeddings)
        kv, index_k = project(
            x, attention.kv_a_proj_with_mqa, attention.indexer.wk, norm=layer.input_layernorm
        )
        attention.cache_kv(kv, step)
        attention.indexer.cache_keys(index_k, step)

    def run_layer(
        self, earlier: mx.array, embeddings: mx.array, step: Step
    ) -> tuple[mx.array, mx.array]:
        (layer,) = self.layers
        x = layer.combine(earlier, embeddings)
        x = x + layer.self_attn(layer.input_layernorm(x), None, step)[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x), step)
        hidden = layer.final_layernorm(x)
        return hidden, hidden
