"""The samples' configs, spelled as in the releases, and how long each is trained."""

from typing import Any, NamedTuple

_SHARED = {
    "vocab_size": 448,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "q_lora_rank": 64,
    "index_n_heads": 4,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "torch_dtype": "bfloat16",
}
CONFIGS: dict[str, dict[str, Any]] = {
    "deepseek_v4": {
        "model_type": "deepseek_v4",
        "architectures": ["DeepseekV4ForCausalLM"],
        **_SHARED,
        "compress_ratios": [0, 4, 128, 0, 0, 0],
        "num_hash_layers": 1,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "qk_rope_head_dim": 16,
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 16,
        "index_head_dim": 32,
        "index_topk": 6,
        "hc_sinkhorn_iters": 3,
        "rope_theta": 100,
        "compress_rope_theta": 100,
        "dspark_block_size": 5,
        "dspark_markov_rank": 32,
        "dspark_noise_token_id": 7,  # a control token that no dialogue uses
        "dspark_target_layer_ids": [0, 1, 2],
    },
    "hy_v4": {
        "model_type": "hy_v4",
        "architectures": ["HYV4ForCausalLM"],
        **_SHARED,
        "indexer_types": ["full", "full", "shared"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 32,
        "v_head_dim": 32,
        "index_head_dim": 64,
        "index_topk": 24,
        "intermediate_size": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000},
        "pad_token_id": 1,
    },
}

_GENERATION = {"bos_token_id": 0, "eos_token_id": 1, "do_sample": True, "top_p": 1.0}
GENERATION_CONFIGS: dict[str, dict[str, Any]] = {
    "deepseek_v4": _GENERATION | {"temperature": 1.0},
    "hy_v4": _GENERATION | {"temperature": 0.9, "top_k": -1},
}


class Schedule(NamedTuple):
    trunk_steps: int
    story_steps: int
    stories_sparse_from: float  # before this share of them, attention may look anywhere
    drafter: str
    drafter_steps: int
    depth: int  # drafts that are trained


SCHEDULES = {
    "deepseek_v4": Schedule(2000, 350, 0.0, "dspark", 200, 5),
    "hy_v4": Schedule(2000, 800, 0.5, "mtp", 500, 3),
}
