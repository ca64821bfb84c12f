"""DeepSeek-V4's config.json, in the released spelling or in transformers'."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import mlx.core as mx

from mlx_hyds.cache import SNAPSHOT_INTERVAL
from mlx_hyds.layers.rope import Rope
from mlx_hyds.models import config_fields
from mlx_hyds.models.cache_layout import BufferShape, KeysSeen, RingShape, TapeShape
from mlx_hyds.models.config_fields import Raw
from mlx_hyds.ops.hyper_connection import Mixing
from mlx_hyds.ops.route import SCORES, Routing

SLIDING = "sliding_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"
TYPE_OF_RATIO = {0: SLIDING, 4: SPARSE, 128: HEAVY}
DSPARK_STAGES = 3


@dataclass(frozen=True)
class DeepseekV4Config:
    """The shape of a DeepSeek-V4 model. The defaults are transformers'."""

    model_type: ClassVar[str] = "deepseek_v4"

    vocab_size: int = 129280
    hidden_size: int = 4096
    num_hidden_layers: int = 43
    max_position_embeddings: int = 1048576
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False

    layer_types: tuple[str, ...] = ()
    num_attention_heads: int = 64
    head_dim: int = 512
    q_lora_rank: int = 1024
    o_groups: int = 8
    o_lora_rank: int = 1024
    sliding_window: int = 128
    compress_rate_csa: int = 4
    compress_rate_hca: int = 128
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int = 512
    sliding_rope: Rope = Rope(64, 10000.0)  # noqa: RUF009
    compressed_rope: Rope = Rope(64, 160000.0)  # noqa: RUF009

    mlp_layer_types: tuple[str, ...] = ()
    n_routed_experts: int = 256
    num_experts_per_tok: int = 6
    moe_intermediate_size: int = 2048
    scoring_func: str = "sqrtsoftplus"
    routed_scaling_factor: float = 1.5
    swiglu_limit: float = 10.0

    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    hc_eps: float = 1e-6

    dspark_block_size: int = 5
    dspark_noise_token_id: int = 128799
    dspark_markov_rank: int = 256
    dspark_target_layer_ids: tuple[int, ...] = ()

    @classmethod
    def read(cls, raw: Raw) -> "DeepseekV4Config":
        config_fields.require(
            raw,
            hidden_act=["silu", "swish"],
            attention_bias=[False],
            mlp_bias=[False],
            num_key_value_heads=[1],
            n_shared_experts=[1],
            norm_topk_prob=[True],  # false means one thing to transformers and another to engines
            n_group=[None, 1],
            topk_group=[None, 1],
            scoring_func=SCORES,
        )
        config = cls(**config_fields.scalars(cls, _with_released_names(raw)))
        layers = config.num_hidden_layers
        sliding_rope, compressed_rope = _ropes(raw, config)
        config = replace(
            config,
            layer_types=_layer_types(raw, layers),
            mlp_layer_types=_mlp_layer_types(raw, layers),
            scoring_func=raw.get("scoring_func", cls.scoring_func),
            sliding_rope=sliding_rope,
            compressed_rope=compressed_rope,
            dspark_target_layer_ids=_target_layers(raw),
        )
        if config.num_attention_heads * config.head_dim % config.o_groups:
            config_fields.refuse("o_groups", config.o_groups, "a divisor of the heads' total width")
        if config.num_experts_per_tok > config.n_routed_experts:
            config_fields.refuse(
                "num_experts_per_tok", config.num_experts_per_tok, "at most all experts"
            )
        if compressed_rope.dims > min(config.head_dim, config.index_head_dim):
            config_fields.refuse("qk_rope_head_dim", compressed_rope.dims, "at most a head's width")
        return config

    @property
    def routing(self) -> Routing:
        return Routing(
            self.num_experts_per_tok, self.scoring_func, True, self.routed_scaling_factor
        )

    @property
    def mixing(self) -> Mixing:
        return Mixing(self.rms_norm_eps, self.hc_eps, sinkhorn_rounds=self.hc_sinkhorn_iters)

    @property
    def snapshot_interval(self) -> int:
        """The positions between ring snapshots: a multiple of the CSA and HCA groups."""
        group = math.lcm(self.compress_rate_csa, self.compress_rate_hca)
        return max(1, SNAPSHOT_INTERVAL // group) * group

    def cache_layout(self, drafter: str | None) -> list[BufferShape]:
        """The buffers that the layers and a drafter ("mtp" or "dspark") keep in the cache."""
        dims, index_dims, size = self.head_dim, self.index_head_dim, self.sliding_window
        csa, hca = self.compress_rate_csa, self.compress_rate_hca
        window = RingShape(dims, size - 1, size - 1)
        kept: dict[str | None, list[BufferShape]] = {
            SLIDING: [window],
            HEAVY: [
                window,
                RingShape(2 * dims, hca - 1, 0, mx.float32),
                TapeShape(dims, hca, packable=True),
            ],
            SPARSE: [
                window,
                RingShape(4 * (dims + index_dims), 2 * csa - 1, csa, mx.float32),
                TapeShape(dims, csa, packable=True),
                TapeShape(index_dims, csa),
            ],
            "mtp": [window, RingShape(self.hc_mult * self.hidden_size, 1, 1)],
            "dspark": [RingShape(dims, size, size)] * DSPARK_STAGES,
            None: [],
        }
        return [shape for kind in (*self.layer_types, drafter) for shape in kept[kind]]

    def keys_seen(self, context: int) -> KeysSeen:
        """For a query that has `context` tokens to look back on."""
        indexers, candidates = self.layer_types.count(SPARSE), context // self.compress_rate_csa
        rows = self.num_hidden_layers * min(context, self.sliding_window)
        rows += indexers * min(candidates, self.index_topk)
        rows += self.layer_types.count(HEAVY) * (context // self.compress_rate_hca)
        selections = indexers if candidates > self.index_topk else 0
        scored = selections * candidates * self.index_head_dim
        return KeysSeen(rows * self.head_dim, rows * self.head_dim, scored, selections)

    @property
    def draft_block(self) -> int:
        """The positions that a drafter with a Markov head runs in one pass."""
        return self.dspark_block_size

    @property
    def indexer_reach(self) -> int:
        """The first position that has more keys before it than the indexer may choose."""
        return (self.index_topk + 1) * self.compress_rate_csa - 1


def _with_released_names(raw: Raw) -> Raw:
    rates = config_fields.table("compress_rates", raw.get("compress_rates"))
    nested = {"compress_rate_csa": rates.get(SPARSE), "compress_rate_hca": rates.get(HEAVY)}
    aliases = {
        "n_routed_experts": raw.get("num_local_experts"),
        "moe_intermediate_size": raw.get("intermediate_size"),
    }
    given = {key: value for key, value in raw.items() if value is not None or key == "swiglu_limit"}
    return {
        **{key: value for key, value in nested.items() if value is not None},
        **given,
        **{key: value for key, value in aliases.items() if value is not None},
    }


def _layer_types(raw: Raw, layers: int) -> tuple[str, ...]:
    if (types := raw.get("layer_types")) is not None:
        return config_fields.per_layer("layer_types", types, layers, list(TYPE_OF_RATIO.values()))
    if (ratios := raw.get("compress_ratios")) is not None:
        ratios = config_fields.per_layer("compress_ratios", ratios, layers, list(TYPE_OF_RATIO))
        return tuple(TYPE_OF_RATIO[ratio] for ratio in ratios)
    return tuple(SPARSE if layer > 1 and layer % 2 else HEAVY for layer in range(layers))


def _mlp_layer_types(raw: Raw, layers: int) -> tuple[str, ...]:
    if (types := raw.get("mlp_layer_types")) is not None:
        return config_fields.per_layer("mlp_layer_types", types, layers, ["hash_moe", "moe"])
    given = raw.get("num_hash_layers")
    hashed = 3 if given is None else config_fields.count("num_hash_layers", given, least=0)
    return tuple("hash_moe" if layer < hashed else "moe" for layer in range(layers))


def _target_layers(raw: Raw) -> tuple[int, ...]:
    key = "dspark_target_layer_ids"
    if not isinstance(targets := raw.get(key) or [], list):
        config_fields.refuse(key, targets, "a list of layers")
    return tuple(config_fields.count(key, layer, least=0) for layer in targets)


def _ropes(raw: Raw, config: DeepseekV4Config) -> tuple[Rope, Rope]:
    """The RoPE of sliding layers and of compressed ones. Released YaRN applies to the latter."""
    if (share := raw.get("partial_rotary_factor")) is None:
        dims = raw.get("qk_rope_head_dim")
        share = (
            1 / 8
            if dims is None
            else config_fields.count("qk_rope_head_dim", dims) / config.head_dim
        )
    settings = config_fields.rope_settings(raw)
    theta = raw.get("rope_theta", 10000.0)
    if isinstance(settings.get("main"), dict) and isinstance(settings.get("compress"), dict):
        shared = {"rope_theta": theta, "partial_rotary_factor": raw.get("partial_rotary_factor")}
        both = [shared | settings["main"], shared | settings["compress"]]
    else:
        compressed = {"rope_theta": raw.get("compress_rope_theta", 160000.0)}
        both = [{"rope_theta": theta}, {"attention_factor": 1.0, **settings, **compressed}]
        both = [one | {"partial_rotary_factor": share} for one in both]

    def rope(one: Raw) -> Rope:
        share = config_fields.amount("partial_rotary_factor", one["partial_rotary_factor"] or 1.0)
        return config_fields.read_rope(
            one, int(config.head_dim * share), config.max_position_embeddings
        )

    return rope(both[0]), rope(both[1])
