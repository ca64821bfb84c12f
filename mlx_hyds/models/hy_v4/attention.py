"""Hy4's attention: gated MLA (multi-head latent attention) with DSA (DeepSeek sparse attention).

A `full` layer's lightning indexer chooses the top-k tokens for each query, and the `shared` layers
after it reuse that choice. Each `__call__` makes the queries and the latent KV, and ends in `read`.
"""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.mla import MultiLinear

from mlx_hyds.cache import Step
from mlx_hyds.layers.indexer import choose_keys
from mlx_hyds.models.hy_v4.config import HyV4Config
from mlx_hyds.ops.attend import Heads, attend
from mlx_hyds.ops.attend_keys import Entries, Window
from mlx_hyds.ops.norm_rope import norm_rope
from mlx_hyds.ops.project import Float32, project
from mlx_hyds.ops.project_groups import project_groups


class Indexer(nn.Module):
    """DSA's lightning indexer: scores every earlier token with small heads that share one key."""

    def __init__(self, config: HyV4Config, name: str) -> None:
        super().__init__()
        heads, dims = config.index_n_heads, config.index_head_dim
        self.name, self.rope, self.top_k = name, config.rope, config.index_topk
        self.wq_b = nn.Linear(config.q_lora_rank, heads * dims, bias=False)
        self.wk = nn.Linear(config.hidden_size, dims, bias=False)
        self.k_norm = nn.LayerNorm(dims, config.index_norm_eps)
        self.weights_proj = nn.Linear(config.hidden_size, heads, bias=False)

    def index(self, k: mx.array, step: Step) -> Entries:
        """Norms and rotates this step's index keys [B, L, D], caches them, and returns all."""
        k = norm_rope(k, step.rotation(self.rope), self.k_norm)
        return step.tape(self.name, k, packable=False)

    def __call__(self, q: mx.array, weights: mx.array, k: mx.array, step: Step) -> mx.array | None:
        """The top-k tokens [B, L, k] of each query, or None while there are no more than k."""
        return choose_keys(q, weights, step.rotation(self.rope), self.index(k, step), self.top_k)


class SharedAttention(nn.Module):
    """MLA over the tokens that an earlier layer's indexer chose.

    It is in absorbed form: keys and values are never expanded. `embed_q` takes each query into the
    latent space, and `unembed_out` takes the result out of it.
    """

    def __init__(self, config: HyV4Config, name: str) -> None:
        super().__init__()
        hidden, heads, eps = config.hidden_size, config.num_attention_heads, config.latent_norm_eps
        latent, values = config.kv_lora_rank, heads * config.v_head_dim
        self.name, self.rope = name, config.rope
        self.query_dims = config.qk_nope_head_dim + config.qk_rope_head_dim
        self.heads = Heads(scale=self.query_dims**-0.5, value_dims=latent)
        self.q_a_proj = nn.Linear(hidden, config.q_lora_rank, bias=False)
        self.q_a_layernorm = nn.RMSNorm(config.q_lora_rank, eps)
        self.q_b_proj = nn.Linear(config.q_lora_rank, heads * self.query_dims, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(hidden, latent + config.qk_rope_head_dim, bias=False)
        self.kv_a_layernorm = nn.RMSNorm(latent, eps)
        self.embed_q = MultiLinear(config.qk_nope_head_dim, latent, heads)
        self.unembed_out = MultiLinear(latent, config.v_head_dim, heads)
        self.learnable_sink_param = mx.zeros(heads)
        self.linear_gate = nn.Linear(hidden, values, bias=False)
        self.o_proj = nn.Linear(values, hidden, bias=False)

    def __call__(
        self, x: mx.array, chosen: mx.array | None, step: Step
    ) -> tuple[mx.array, mx.array | None]:
        latent, kv, gate = project(x, self.q_a_proj, self.kv_a_proj_with_mqa, self.linear_gate)
        (q,) = project(latent, self.q_b_proj, norm=self.q_a_layernorm)  # [B, L, H x (nope + rope)]
        return self.read(q, kv, gate, chosen, step), chosen

    def read(
        self, q: mx.array, kv: mx.array, gate: mx.array, chosen: mx.array | None, step: Step
    ) -> mx.array:
        """The layer's output [B, L, hidden], for queries that see the `chosen` tokens."""
        window, entries = self.seen(kv, chosen, step)
        q = q.reshape(step.batch, step.length, -1, self.query_dims)  # [B, L, H, nope + rope]
        q = project_groups(q, self.embed_q, bypass=self.rope.dims)  # [B, L, H, latent + rope]
        # RoPE on each head, then one softmax over the tokens and the sink. Values are the latents.
        rotation = step.rotation(self.rope)
        out = attend(q, rotation, self.learnable_sink_param, self.heads, window, entries)
        # Out of the latent space, to [B, L, H, v_head_dim], and times the gate's sigmoid.
        out = project_groups(out, self.unembed_out, gate=gate.reshape(*q.shape[:3], -1))
        return project(out.flatten(2), self.o_proj)[0]

    def seen(
        self, kv: mx.array, chosen: mx.array | None, step: Step
    ) -> tuple[Window | None, Entries]:
        """The keys that the queries see. Only the drafter's layer has a window."""
        return None, self.entries(kv, step)._replace(chosen=chosen)

    def entries(self, kv: mx.array, step: Step) -> Entries:
        """Norms and rotates this step's KV [B, L, latent + rope], caches it, and returns all."""
        kv = norm_rope(kv, step.rotation(self.rope), self.kv_a_layernorm)
        return step.tape(f"{self.name}.entries", kv, packable=True)


class FullAttention(SharedAttention):
    """MLA over the tokens that its own indexer chooses. It passes the choice on."""

    def __init__(self, config: HyV4Config, name: str) -> None:
        super().__init__(config, name)
        self.indexer = Indexer(config, f"{name}.index")

    def __call__(
        self, x: mx.array, chosen: mx.array | None, step: Step
    ) -> tuple[mx.array, mx.array | None]:
        indexer = self.indexer
        latent, kv, gate, index_k, index_weights = project(
            x,
            self.q_a_proj,
            self.kv_a_proj_with_mqa,
            self.linear_gate,
            indexer.wk,
            Float32(indexer.weights_proj),
        )
        q, index_q = project(latent, self.q_b_proj, indexer.wq_b, norm=self.q_a_layernorm)
        chosen = indexer(index_q, index_weights, index_k, step)  # [B, L, k]
        return self.read(q, kv, gate, chosen, step), chosen


ATTENTION = {"full": FullAttention, "shared": SharedAttention}
