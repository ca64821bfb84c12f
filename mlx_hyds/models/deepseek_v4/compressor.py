"""The KV compressor of CSA and HCA, and the lightning indexer that chooses CSA's entries."""

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.cache import Step
from mlx_hyds.layers.indexer import choose_keys
from mlx_hyds.models.deepseek_v4.config import DeepseekV4Config
from mlx_hyds.ops.attend_keys import Entries
from mlx_hyds.ops.compress_kv import Pool, compress_kv


class Compressor(nn.Module):
    """Pools every `ratio` tokens into one entry of `dims` channels.

        a_s = softmax_s(wgate x_s + ape[s % ratio])     over group i's tokens, for each channel
        e_i = RoPE_{ratio i}(norm(sum_s a_s * wkv x_s))

    With `overlap`, as in CSA, the projections are twice as wide, and s also runs over the group
    before i. That group gives the first half of its channels, and group i the second.
    `compress` runs it.
    """

    def __init__(
        self,
        config: DeepseekV4Config,
        name: str,
        dims: int,
        ratio: int,
        *,
        overlap: bool,
        packable: bool = True,
    ) -> None:
        super().__init__()
        width = 2 * dims if overlap else dims
        self.name, self.ratio, self.rope = name, ratio, config.compressed_rope
        self.overlap = ratio if overlap else 0  # earlier tokens that an entry also pools
        self.packable = packable  # whether its cache may be quantized
        self.wkv = nn.Linear(config.hidden_size, width, bias=False)
        self.wgate = nn.Linear(config.hidden_size, width, bias=False)
        self.ape = mx.zeros((ratio, width))
        self.norm = nn.RMSNorm(dims, config.rms_norm_eps)

    @property
    def projections(self) -> tuple[nn.Module, nn.Module]:
        """The layers that make `kv_gate`. The attention runs them, in one launch with its own."""
        return self.wkv, self.wgate


def compress(kv_gate: mx.array, step: Step, *compressors: Compressor) -> list[Entries]:
    """Compresses the groups that this step completes, caches them, and returns all entries.

    `kv_gate` [B, L, C] has the `projections` of each compressor in order. They share one launch,
    and one ring of the tokens that are yet to be pooled.
    """
    first = compressors[0]
    name, history = f"{first.name}.slots", first.overlap + first.ratio - 1
    if (closing := step.closing(first.ratio)).length:
        starts, rotation = closing.positions, closing.rotation(first.rope)
        pools = [Pool(each.ape, each.norm) for each in compressors]
        new = step.read_ring(
            name,
            kv_gate,
            lambda ring, write: compress_kv(ring, write, starts, rotation, *pools),
            history,
            snapshot=first.overlap,
        )
    else:
        step.ring(name, kv_gate, history, snapshot=first.overlap)
        gains = (each.norm.weight for each in compressors)
        new = [mx.zeros((step.batch, 0, gain.size), gain.dtype) for gain in gains]
    return [
        step.tape(each.name, entries, each.ratio, packable=each.packable)
        for each, entries in zip(compressors, new, strict=True)
    ]


class LightningIndexer(nn.Module):
    """Chooses CSA's entries with small heads, against narrower keys from a compressor of its own.

        q_th = RoPE_t(wq_b[h] c_t)                      c_t is the attention's query latent
        k_i  = compressor(the tokens of entry i)
        I_ti = sum_h (weights_proj x_t)_h relu(q_th . k_i)

    The paper also scales I by a positive constant, which changes no choice.
    """

    def __init__(self, config: DeepseekV4Config, name: str) -> None:
        super().__init__()
        heads, dims = config.index_n_heads, config.index_head_dim
        self.top_k = config.index_topk
        self.wq_b = nn.Linear(config.q_lora_rank, heads * dims, bias=False)
        self.weights_proj = nn.Linear(config.hidden_size, heads, bias=False)
        self.compressor = Compressor(
            config, name, dims, config.compress_rate_csa, overlap=True, packable=False
        )

    def __call__(
        self, q: mx.array, weights: mx.array, keys: Entries, step: Step
    ) -> mx.array | None:
        """The top-k entries [B, L, k] for queries [B, L, H x D] and head weights [B, L, H].

        `keys` are its compressor's entries. It is None while there are no more than k.
        """
        rotation = step.rotation(self.compressor.rope)
        return choose_keys(q, weights, rotation, keys, self.top_k, step.int8)
