"""DeepSeek-V4's three kinds of attention: sliding window, HCA and CSA.

All are multi-query attention in which one vector is both key and value, and they differ only in
the keys that a query sees. The class docstrings give the equations, for the token x_t at position
t. The code groups them by launch: `project(x, a, b)` is `a(x), b(x)` in one. A block runs the
`first_layers` together with its hyper-connection, and passes their results as `projected`. It
leaves the `last_layer` to the next hyper-connection, and so calls only the `body`.

Shapes: B rows, L new tokens, H heads of D channels.
"""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.mla import MultiLinear

from mlx_hyds.cache import Step
from mlx_hyds.models.deepseek_v4.compressor import Compressor, LightningIndexer, compress
from mlx_hyds.models.deepseek_v4.config import HEAVY, SLIDING, SPARSE, DeepseekV4Config
from mlx_hyds.ops.attend import Heads
from mlx_hyds.ops.attend_keys import Entries, Window
from mlx_hyds.ops.attend_project import attend_project
from mlx_hyds.ops.project import Float32, project
from mlx_hyds.ops.splice import NewRows


class SlidingAttention(nn.Module):
    """Sliding window attention: a query sees the latest `window_size` tokens, itself included.

    c_t   = q_norm(wq_a x_t)                        the query's latent
    q_th  = RoPE_t(rms_norm(wq_b[h] c_t))           for each head h
    kv_s  = RoPE_s(kv_norm(wkv x_s))                key and value, for all heads
    K_t   = {kv_s : t - window_size < s <= t}

    z_thk = q_th . k / sqrt(D)                      for k in K_t
    p_thk = exp(z_thk) / (exp(attn_sink[h]) + sum_k exp(z_thk))
    o_th  = RoPE_-t(sum_k p_thk k)                  values carry a rotation, so undo t's
    y_t   = wo_b concat_g(wo_a[g] o_tg)             o_tg is the heads of group g
    """

    def __init__(self, config: DeepseekV4Config, name: str) -> None:
        super().__init__()
        hidden, dims, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        width = config.num_attention_heads * dims
        self.name, self.rope, self.window_size = name, config.sliding_rope, config.sliding_window
        self.heads = Heads(scale=dims**-0.5, value_dims=dims, query_eps=eps, unrotate=True)
        self.group_width = width // config.o_groups
        self.wq_a = nn.Linear(hidden, config.q_lora_rank, bias=False)
        self.q_norm = nn.RMSNorm(config.q_lora_rank, eps)
        self.wq_b = nn.Linear(config.q_lora_rank, width, bias=False)
        self.wkv = nn.Linear(hidden, dims, bias=False)
        self.kv_norm = nn.RMSNorm(dims, eps)
        self.attn_sink = mx.zeros(config.num_attention_heads)
        self.wo_a = MultiLinear(self.group_width, config.o_lora_rank, config.o_groups)
        self.wo_b = nn.Linear(config.o_groups * config.o_lora_rank, hidden, bias=False)

    @property
    def first_layers(self) -> tuple[nn.Module | Float32, ...]:
        return self.wq_a, self.wkv  # [B, L, q_lora_rank], [B, L, D]

    @property
    def last_layer(self) -> nn.Module:
        return self.wo_b

    def __call__(self, x: mx.array, step: Step, *projected: mx.array) -> mx.array:
        return project(self.body(x, step, *projected), self.last_layer, int8=step.int8)[0]

    def body(self, x: mx.array, step: Step, *projected: mx.array) -> mx.array:
        """All but the `last_layer`: concat_g(wo_a[g] o_g), [B, L, groups x o_lora_rank]."""
        q_latent, kv = projected or project(x, *self.first_layers)
        (q,) = project(q_latent, self.wq_b, norm=self.q_norm, int8=step.int8)  # [B, L, H x D]
        return self.output(q, self.cache_window(kv, step), None, step)

    def cache_window(self, kv: mx.array, step: Step) -> Window:
        """Norms and rotates this step's KV [B, L, D], caches it, and returns the window."""
        new = NewRows(kv, step.rotation(self.rope), self.kv_norm)
        ring = step.window(f"{self.name}.window", new, history=self.window_size - 1)
        return Window(ring, step.positions, self.window_size)

    def output(self, q: mx.array, window: Window, entries: Entries | None, step: Step) -> mx.array:
        """The body's result, for queries [B, L, H x D] that see the window and the entries."""
        q = q.reshape(step.batch, step.length, -1, self.heads.value_dims)  # [B, L, H, D]
        # From the query's norm and RoPE to o, in one op: `self.heads` switches those steps on.
        attention = q, step.rotation(self.rope), self.attn_sink, self.heads, window, entries
        # The grouped output projection then takes each group of heads to a low rank.
        return attend_project(*attention, self.wo_a, self.group_width, step.int8).flatten(2)


class HeavilyCompressedAttention(SlidingAttention):
    """HCA: a query sees the window, and the whole past as one compressed entry per m = 128 tokens.

        e_i = compressor(x_s : m i <= s < m (i + 1))
        K_t = window_t + {e_i : m (i + 1) <= t + 1}     the groups that are complete at t

    The rest is as in `SlidingAttention`, with the compressed layers' RoPE.
    """

    def __init__(self, config: DeepseekV4Config, name: str) -> None:
        super().__init__(config, name)
        self.rope = config.compressed_rope
        self.compressor = Compressor(
            config, f"{name}.entries", config.head_dim, config.compress_rate_hca, overlap=False
        )

    @property
    def first_layers(self) -> tuple[nn.Module | Float32, ...]:
        return self.wq_a, self.wkv, Float32(*self.compressor.projections)

    def body(self, x: mx.array, step: Step, *projected: mx.array) -> mx.array:
        q_latent, kv, kv_gate = projected or project(x, *self.first_layers)
        (q,) = project(q_latent, self.wq_b, norm=self.q_norm, int8=step.int8)
        (entries,) = compress(kv_gate, step, self.compressor)
        return self.output(q, self.cache_window(kv, step), entries, step)


class CompressedSparseAttention(SlidingAttention):
    """CSA: a query sees the window, and the best k of the entries, one per m = 4 tokens.

        e_i  = compressor(x_s : m (i - 1) <= s < m (i + 1))     neighbours overlap
        I_ti = indexer(x_t, c_t, i)                             for m (i + 1) <= t + 1
        K_t  = window_t + {e_i : I_ti is among the top k of I_t}

    The rest is as in `SlidingAttention`, with the compressed layers' RoPE.
    """

    def __init__(self, config: DeepseekV4Config, name: str) -> None:
        super().__init__(config, name)
        self.rope = config.compressed_rope
        self.compressor = Compressor(
            config, f"{name}.entries", config.head_dim, config.compress_rate_csa, overlap=True
        )
        self.indexer = LightningIndexer(config, f"{name}.index")

    @property
    def first_layers(self) -> tuple[nn.Module | Float32, ...]:
        compressor, indexer = self.compressor, self.indexer
        return (
            self.wq_a,  # [B, L, q_lora_rank]
            self.wkv,  # [B, L, D]
            Float32(*compressor.projections, *indexer.compressor.projections),  # side by side
            Float32(indexer.weights_proj),  # [B, L, index heads]
        )

    def body(self, x: mx.array, step: Step, *projected: mx.array) -> mx.array:
        compressor, indexer = self.compressor, self.indexer
        q_latent, kv, kv_gate, index_weights = projected or project(x, *self.first_layers)
        q, index_q = project(q_latent, self.wq_b, indexer.wq_b, norm=self.q_norm, int8=step.int8)
        entries, index_keys = compress(kv_gate, step, compressor, indexer.compressor)
        chosen = indexer(index_q, index_weights, index_keys, step)  # [B, L, k]
        return self.output(q, self.cache_window(kv, step), entries._replace(chosen=chosen), step)


ATTENTION = {
    SLIDING: SlidingAttention,
    HEAVY: HeavilyCompressedAttention,
    SPARSE: CompressedSparseAttention,
}
