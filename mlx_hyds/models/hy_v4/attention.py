"""Hy4's attention: gated MLA (multi-head latent attention) with DSA (DeepSeek sparse attention).

A `full` layer's lightning indexer chooses the top-k tokens for each query, and the `shared` layers
after it reuse that choice. The class docstrings give the equations, for the token x_t at position
t. The code groups them by launch: `project(x, a, b)` is `a(x), b(x)` in one. A block leaves the
`last_layer` to the next hyper-connection, and so calls only the `body`.

Shapes: B rows, L new tokens, H heads. A query head has `nope` channels, and then `rope` ones, which
are the only ones that RoPE rotates.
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
    """DSA's lightning indexer: chooses among the tokens so far, with small heads that share a key.

        q_th = RoPE_t(wq_b[h] c_t)                      c_t is the attention's query latent
        k_s  = RoPE_s(k_norm(wk x_s))
        I_ts = sum_h (weights_proj x_t)_h relu(q_th . k_s)
        S_t  = {s <= t : I_ts is among the top k of I_t}

    The paper also scales I by a positive constant, which changes no choice.
    """

    def __init__(self, config: HyV4Config, name: str) -> None:
        super().__init__()
        heads, dims = config.index_n_heads, config.index_head_dim
        self.name, self.rope, self.top_k = name, config.rope, config.index_topk
        self.wq_b = nn.Linear(config.q_lora_rank, heads * dims, bias=False)
        self.wk = nn.Linear(config.hidden_size, dims, bias=False)
        self.k_norm = nn.LayerNorm(dims, config.index_norm_eps)
        self.weights_proj = nn.Linear(config.hidden_size, heads, bias=False)

    def cache_keys(self, k: mx.array, step: Step) -> Entries:
        """Norms and rotates this step's index keys [B, L, D], caches them, and returns all."""
        k = norm_rope(k, step.rotation(self.rope), self.k_norm)
        return step.tape(self.name, k, packable=False)

    def __call__(self, q: mx.array, weights: mx.array, k: mx.array, step: Step) -> mx.array | None:
        """The top-k tokens [B, L, k], or None while there are no more than k.

        The attention has projected q [B, L, H x D], the heads' weights [B, L, H] and k [B, L, D].
        """
        keys = self.cache_keys(k, step)
        return choose_keys(q, weights, step.rotation(self.rope), keys, self.top_k, step.int8)


class SharedAttention(nn.Module):
    """Gated MLA over the tokens S_t that an earlier layer's indexer chose.

        c_t        = q_a_layernorm(q_a_proj x_t)        the query's latent
        n_th, r_th = q_b_proj[h] c_t                    for each head h: nope, rope
        q_th       = [embed_q[h] n_th, RoPE_t(r_th)]
        l_s, r_s   = kv_a_proj_with_mqa x_s             for all heads: latent, rope
        v_s        = kv_a_layernorm(l_s)
        k_s        = [v_s, RoPE_s(r_s)]                 all that the cache holds of token s

        z_ths = q_th . k_s / sqrt(nope + rope)          for s in S_t
        p_ths = exp(z_ths) / (exp(learnable_sink_param[h]) + sum_s exp(z_ths))
        o_th  = unembed_out[h] sum_s p_ths v_s
        y_t   = o_proj(sigmoid(linear_gate x_t) * o_t)

    This is the absorbed form, which never expands a key or a value. `embed_q` and `unembed_out` are
    the two parts of the released `kv_b_proj`, applied to the query and to the result instead.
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

    @property
    def last_layer(self) -> nn.Module:
        return self.o_proj

    def __call__(
        self, x: mx.array, chosen: mx.array | None, step: Step
    ) -> tuple[mx.array, mx.array | None]:
        out, chosen = self.body(x, chosen, step)
        return project(out, self.last_layer, int8=step.int8)[0], chosen

    def body(
        self, x: mx.array, chosen: mx.array | None, step: Step
    ) -> tuple[mx.array, mx.array | None]:
        """All but the `last_layer`: the gated heads [B, L, H x v_head_dim], and S_t."""
        q_latent, kv, gate = project(
            x, self.q_a_proj, self.kv_a_proj_with_mqa, self.linear_gate, int8=step.int8
        )
        (q,) = project(q_latent, self.q_b_proj, norm=self.q_a_layernorm, int8=step.int8)
        return self.output(q, kv, gate, chosen, step), chosen

    def output(
        self, q: mx.array, kv: mx.array, gate: mx.array, chosen: mx.array | None, step: Step
    ) -> mx.array:
        """The gated heads, for queries [B, L, H x (nope + rope)] that see the `chosen` tokens."""
        window, entries = self.visible_keys(kv, chosen, step)
        q = q.reshape(step.batch, step.length, -1, self.query_dims)  # [B, L, H, nope + rope]
        q = project_groups(q, self.embed_q, bypass=self.rope.dims)  # [B, L, H, latent + rope]
        # RoPE on each head, then one softmax over the tokens and the sink. Values are the latents.
        rotation = step.rotation(self.rope)
        out = attend(q, rotation, self.learnable_sink_param, self.heads, window, entries)
        # Out of the latent space, to [B, L, H, v_head_dim], and times the gate's sigmoid.
        out = project_groups(out, self.unembed_out, gate=gate.reshape(*q.shape[:3], -1))
        return out.flatten(2)

    def visible_keys(
        self, kv: mx.array, chosen: mx.array | None, step: Step
    ) -> tuple[Window | None, Entries]:
        """Caches this step's KV, and returns what the queries see. Only a drafter has a window."""
        return None, self.cache_kv(kv, step)._replace(chosen=chosen)

    def cache_kv(self, kv: mx.array, step: Step) -> Entries:
        """Norms and rotates this step's KV [B, L, latent + rope], caches it, and returns all."""
        kv = norm_rope(kv, step.rotation(self.rope), self.kv_a_layernorm)
        return step.tape(f"{self.name}.entries", kv, packable=True)


class FullAttention(SharedAttention):
    """`SharedAttention` with an indexer of its own. It returns S_t for the layers after it."""

    def __init__(self, config: HyV4Config, name: str) -> None:
        super().__init__(config, name)
        self.indexer = Indexer(config, f"{name}.index")

    def body(
        self, x: mx.array, chosen: mx.array | None, step: Step
    ) -> tuple[mx.array, mx.array | None]:
        indexer = self.indexer
        q_latent, kv, gate, index_k, index_weights = project(
            x,
            self.q_a_proj,  # [B, L, q_lora_rank]
            self.kv_a_proj_with_mqa,  # [B, L, latent + rope]
            self.linear_gate,  # [B, L, H x v_head_dim]
            indexer.wk,  # [B, L, index_head_dim]
            Float32(indexer.weights_proj),  # [B, L, index heads]
            int8=step.int8,
        )
        q, index_q = project(
            q_latent, self.q_b_proj, indexer.wq_b, norm=self.q_a_layernorm, int8=step.int8
        )
        chosen = indexer(index_q, index_weights, index_k, step)  # [B, L, k]
        return self.output(q, kv, gate, chosen, step), chosen


ATTENTION = {"full": FullAttention, "shared": SharedAttention}
