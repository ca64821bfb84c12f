"""Hy4-Preview's config.json, in the released spelling or in transformers'."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from mlx_hyds.cache import SNAPSHOT_INTERVAL
from mlx_hyds.layers.rope import Rope
from mlx_hyds.models import config_fields
from mlx_hyds.models.cache_layout import BufferShape, KeysSeen, RingShape, TapeShape
from mlx_hyds.models.config_fields import Raw
from mlx_hyds.ops.hyper_connection import Mixing
from mlx_hyds.ops.route import Routing


@dataclass(frozen=True)
class HyV4Config:
    """The shape of a Hy4 model. The defaults are transformers', smaller than the release."""

    model_type: ClassVar[str] = "hy_v4"
    snapshot_interval: ClassVar[int] = SNAPSHOT_INTERVAL
    draft_block: ClassVar[int] = 1  # its drafter runs a position at a time

    vocab_size: int = 120832
    hidden_size: int = 2816
    num_hidden_layers: int = 34
    max_position_embeddings: int = 262144
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False

    num_attention_heads: int = 32
    q_lora_rank: int = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 192
    qk_rope_head_dim: int = 64
    v_head_dim: int = 256
    rope: Rope = Rope(64, 10000.0)  # noqa: RUF009
    indexer_types: tuple[str, ...] = ()
    index_n_heads: int = 16
    index_head_dim: int = 128
    index_topk: int = 2048
    # These two follow vLLM and SGLang, which Tencent recommends. transformers has them swapped.
    latent_norm_eps: float = 1e-5
    index_norm_eps: float = 1e-6

    mlp_layer_types: tuple[str, ...] = ()
    intermediate_size: int = 6912
    moe_intermediate_size: int = 768
    n_routed_experts: int = 256
    n_shared_experts: int = 1
    num_experts_per_tok: int = 8
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.827
    swiglu_limit: float = 10.0

    hc_mult: int = 4
    hc_magnitude: float = 2.0
    hc_eps: float = 1e-6

    @classmethod
    def read(cls, raw: Raw) -> Self:
        released = ["enable_ihc", "gated_mla", "learnable_sink", "use_dsa", "use_mla"]
        config_fields.require(
            raw,
            hidden_act=["silu", "swish"],
            attention_bias=[False],
            gating_type=["elementwise"],
            scoring_func=["sigmoid"],
            **{key: [True] for key in released},
        )
        if (groups := raw.get("n_group", 1)) != raw.get("topk_group", 1):
            config_fields.refuse(
                "n_group", groups, "equal to topk_group, so that no group is left out"
            )
        if "num_local_experts" in raw:
            raw = {**raw, "n_routed_experts": raw["num_local_experts"]}
        config = cls(
            **config_fields.scalars(cls, {"latent_norm_eps": raw.get("rms_norm_eps", 1e-5), **raw})
        )
        layers = range(config.num_hidden_layers)

        def kinds(key: str, default: list[str], *allowed: str) -> tuple[str, ...]:
            return config_fields.per_layer(key, raw.get(key) or default, len(layers), allowed)

        indexed = ["indexed_attention"] * len(layers)
        kinds("layer_types", indexed, "indexed_attention", "deepseek_sparse_attention")
        indexers = ["full" if layer == 0 or layer % 4 == 1 else "shared" for layer in layers]
        mlps = ["sparse" if layer else "dense" for layer in layers]
        config = replace(
            config,
            indexer_types=kinds("indexer_types", indexers, "full", "shared"),
            mlp_layer_types=kinds("mlp_layer_types", mlps, "dense", "sparse"),
            rope=_rope(raw, config),
        )
        if config.indexer_types[0] != "full":
            config_fields.refuse("the first of indexer_types", "shared", "'full'")
        if config.num_experts_per_tok > config.n_routed_experts:
            config_fields.refuse(
                "num_experts_per_tok", config.num_experts_per_tok, "at most all experts"
            )
        if config.qk_rope_head_dim > config.index_head_dim:
            config_fields.refuse(
                "qk_rope_head_dim", config.qk_rope_head_dim, "at most index_head_dim"
            )
        return config

    @property
    def routing(self) -> Routing:
        top_k = self.num_experts_per_tok
        return Routing(top_k, "sigmoid", self.norm_topk_prob, self.routed_scaling_factor)

    @property
    def mixing(self) -> Mixing:
        return Mixing(self.rms_norm_eps, self.hc_eps, self.hc_magnitude, post_eps=self.hc_eps)

    def cache_layout(self, drafter: str | None) -> list[BufferShape]:
        """The buffers that the layers and a drafter ("mtp") keep in the cache."""
        latents = TapeShape(self.kv_lora_rank + self.qk_rope_head_dim, packable=True)
        index_keys = TapeShape(self.index_head_dim)
        kept: dict[str | None, list[BufferShape]] = {
            "shared": [latents],
            "full": [latents, index_keys],
            "mtp": [latents, index_keys, RingShape(self.hidden_size, 1, 1)],
            None: [],
        }
        return [shape for kind in (*self.indexer_types, drafter) for shape in kept[kind]]

    def keys_seen(self, context: int) -> KeysSeen:
        """For a query that has `context` tokens to look back on."""
        rows = self.num_hidden_layers * min(context, self.index_topk)
        width = self.kv_lora_rank + self.qk_rope_head_dim
        selections = self.indexer_types.count("full") if context > self.index_topk else 0
        scored = selections * context * self.index_head_dim
        return KeysSeen(rows * width, rows * self.kv_lora_rank, scored, selections)

    @property
    def indexer_reach(self) -> int:
        """The first position that has more keys before it than the indexer may choose."""
        return self.index_topk


def _rope(raw: Raw, config: HyV4Config) -> Rope:
    settings = {"rope_theta": raw.get("rope_theta", 10000.0), **config_fields.rope_settings(raw)}
    if config_fields.rope_type(settings) != "default":
        config_fields.refuse("rope_type", config_fields.rope_type(settings), "'default'")
    return config_fields.read_rope(
        settings, config.qk_rope_head_dim, config.max_position_embeddings
    )
