"""A config as text that saved caches are named by, and that so must outlast new fields."""

from dataclasses import fields, is_dataclass

# The fields that prompt caches of format 2 began with. Never change these lists.
_FIRST_FIELDS = {
    "DeepseekV4Config": """
        vocab_size hidden_size num_hidden_layers max_position_embeddings rms_norm_eps
        tie_word_embeddings layer_types num_attention_heads head_dim q_lora_rank o_groups
        o_lora_rank sliding_window compress_rate_csa compress_rate_hca index_n_heads index_head_dim
        index_topk sliding_rope compressed_rope mlp_layer_types n_routed_experts num_experts_per_tok
        moe_intermediate_size scoring_func routed_scaling_factor swiglu_limit hc_mult
        hc_sinkhorn_iters hc_eps dspark_block_size dspark_noise_token_id dspark_markov_rank
        dspark_target_layer_ids""",
    "HyV4Config": """
        vocab_size hidden_size num_hidden_layers max_position_embeddings rms_norm_eps
        tie_word_embeddings num_attention_heads q_lora_rank kv_lora_rank qk_nope_head_dim
        qk_rope_head_dim v_head_dim rope indexer_types index_n_heads index_head_dim index_topk
        latent_norm_eps index_norm_eps mlp_layer_types intermediate_size moe_intermediate_size
        n_routed_experts n_shared_experts num_experts_per_tok norm_topk_prob routed_scaling_factor
        swiglu_limit hc_mult hc_magnitude hc_eps""",
    "Rope": "dims theta yarn",
    "Yarn": "factor original_length beta_fast beta_slow amplitude",
}


def stable_repr(value: object) -> str:
    """`repr`, in which a dataclass's later fields come last, and only if not at their default.

    So a new field's default must be what the model did without it. Give `compare=False` to one
    that has no bearing on what a cache holds.
    """
    if not is_dataclass(value):
        return repr(value)
    first = _FIRST_FIELDS.get(kind := type(value).__name__, "").split()
    given = {x.name for x in fields(value) if x.compare and getattr(value, x.name) != x.default}
    names = [*first, *sorted(given.difference(first))]
    return f"{kind}({', '.join(f'{name}={stable_repr(getattr(value, name))}' for name in names)})"
