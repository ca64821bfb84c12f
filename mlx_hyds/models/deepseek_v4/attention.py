"""DeepSeek-V4's three kinds of attention. All heads share one vector as both key and value."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.mla import MultiLinear

from mlx_hyds.cache import Step
from mlx_hyds.models.deepseek_v4.compressor import Compressor, Indexer
from mlx_hyds.models.deepseek_v4.config import HEAVY, SLIDING, SPARSE, DeepseekV4Config
from mlx_hyds.ops.attend import Entries, Heads, Window, attend
from mlx_hyds.ops.norm_rope import norm_rope
from mlx_hyds.ops.project import Float32, project
from mlx_hyds.ops.project_groups import project_groups


class SlidingAttention(nn.Module):
    """Sees the latest tokens only."""

    def __init__(self, config: DeepseekV4Config, name: str) -> None:
        super().__init__()
        hidden, dims, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        width = config.num_attention_heads * dims
        self.name, self.rope, self.window_size = name, config.sliding_rope, config.sliding_window
        self.heads = Heads(dims**-0.5, dims, query_eps=eps, unrotate=True)
        self.group_width = width // config.o_groups
        self.wq_a = nn.Linear(hidden, config.q_lora_rank, bias=False)
        self.q_norm = nn.RMSNorm(config.q_lora_rank, eps)
        self.wq_b = nn.Linear(config.q_lora_rank, width, bias=False)
        self.wkv = nn.Linear(hidden, dims, bias=False)
        self.kv_norm = nn.RMSNorm(dims, eps)
        self.attn_sink = mx.zeros(config.num_attention_heads)
        self.wo_a = MultiLinear(self.group_width, config.o_lora_rank, config.o_groups)
        self.wo_b = nn.Linear(config.o_groups * config.o_lora_rank, hidden, bias=False)

    def window(self, kv: mx.array, step: Step) -> Window:
        kv = norm_rope(kv, step.rotation(self.rope), self.kv_norm)
        history = self.window_size - 1
        ring = step.ring(f"{self.name}.window", kv, history, snapshot=history)
        return Window(ring, step.positions, self.window_size)

    def read(self, q: mx.array, window: Window, entries: Entries | None, step: Step) -> mx.array:
        q = q.reshape(step.batch, step.length, -1, self.heads.value_dims)  # [B, L, H, D]
        out = attend(q, step.rotation(self.rope), self.attn_sink, self.heads, window, entries)
        out = project_groups(out.reshape(step.batch, step.length, -1, self.group_width), self.wo_a)
        return project(out.flatten(2), self.wo_b)[0]

    def __call__(self, x: mx.array, step: Step) -> mx.array:
        latent, kv = project(x, self.wq_a, self.wkv)
        (q,) = project(latent, self.wq_b, norm=self.q_norm)
        return self.read(q, self.window(kv, step), None, step)


class HeavilyCompressedAttention(SlidingAttention):
    """Also sees the whole past, as one entry per 128 tokens."""

    def __init__(self, config: DeepseekV4Config, name: str) -> None:
        super().__init__(config, name)
        self.rope = config.compressed_rope
        self.compressor = Compressor(
            config, f"{name}.entries", config.head_dim, config.compress_rate_hca, overlap=False
        )

    def __call__(self, x: mx.array, step: Step) -> mx.array:
        latent, kv, slots = project(x, self.wq_a, self.wkv, Float32(*self.compressor.projections))
        (q,) = project(latent, self.wq_b, norm=self.q_norm)
        entries = self.compressor(self.compressor.remember(slots, step), step, packable=True)
        return self.read(q, self.window(kv, step), entries, step)


class CompressedSparseAttention(SlidingAttention):
    """Also sees the indexer's choice among entries of 4 tokens each."""

    def __init__(self, config: DeepseekV4Config, name: str) -> None:
        super().__init__(config, name)
        self.rope = config.compressed_rope
        self.compressor = Compressor(
            config, f"{name}.entries", config.head_dim, config.compress_rate_csa, overlap=True
        )
        self.indexer = Indexer(config, f"{name}.index")

    def __call__(self, x: mx.array, step: Step) -> mx.array:
        indexer = self.indexer
        latent, kv, slots, index_weights = project(
            x,
            self.wq_a,
            self.wkv,
            Float32(*self.compressor.projections, *indexer.compressor.projections),
            Float32(indexer.weights_proj),
        )
        q, index_q = project(latent, self.wq_b, indexer.wq_b, norm=self.q_norm)
        ring = self.compressor.remember(slots, step)
        chosen = indexer(index_q, index_weights, ring, step)
        entries = self.compressor(ring, step, packable=True)._replace(chosen=chosen)
        return self.read(q, self.window(kv, step), entries, step)


ATTENTION = {
    SLIDING: SlidingAttention,
    HEAVY: HeavilyCompressedAttention,
    SPARSE: CompressedSparseAttention,
}
