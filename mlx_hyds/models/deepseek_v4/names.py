"""DeepSeek-V4's tensor names."""

from mlx_hyds.checkpoint.names import NameTable

NAMES = NameTable(
    released=(
        ("^embed.", "^model.embed_tokens."),
        ("^head.", "^lm_head."),
        ("^norm.", "^model.norm."),
        ("^layers.", "^model.layers."),
        (".hc_head_", ".hc_head."),
        ("^hc_head_", "^model.hc_head."),
        (".hc_attn_", ".attn_hc."),
        (".hc_ffn_", ".ffn_hc."),
        (".gate.bias$", ".gate.e_score_correction_bias$"),
        (".experts.", ".switch_mlp."),
        (".w1.", ".gate_proj."),
        (".w2.", ".down_proj."),
        (".w3.", ".up_proj."),
    ),
    aliases=(
        # Community conversions
        ("^model.embed.", "^embed."),
        ("^model.head.", "^head."),
        ("^model.mtp.", "^mtp."),
        ("^mtp.0.block.", "^mtp.0."),  # oMLX
        ("^hc_head.", "^model.hc_head."),
        (".hc_attn.", ".attn_hc."),
        (".hc_ffn.", ".ffn_hc."),
        # transformers: its modules' names, and the mixture that `save_pretrained` writes
        (".hc_head.hc_", ".hc_head."),
        (".input_layernorm.", ".attn_norm."),
        (".post_attention_layernorm.", ".ffn_norm."),
        (".self_attn.", ".attn."),
        (".mlp.", ".ffn."),
        (".compressor.indexer.scorer.", ".indexer."),
        (".compressor.indexer.q_b_proj.", ".indexer.wq_b."),
        (".compressor.indexer.", ".indexer.compressor."),
        (".compressor.gate_proj.", ".compressor.wgate."),
        (".compressor.kv_norm.", ".compressor.norm."),
        (".position_bias$", ".ape$"),
        (".attn.norm.", ".attn.kv_norm."),
        (".q_a_norm.", ".q_norm."),
        (".q_a_proj.", ".wq_a."),
        (".q_b_proj.", ".wq_b."),
        (".kv_proj.", ".wkv."),
        (".o_a_proj.", ".wo_a."),
        (".o_b_proj.", ".wo_b."),
        (".sinks$", ".attn_sink$"),
        (".experts.gate_up_proj$", ".experts.gate_up_proj.weight$"),
        (".experts.down_proj$", ".experts.down_proj.weight$"),
    ),
    drafters={"mtp.0.e_proj.": "mtp", "mtp.0.main_proj.": "dspark"},
    drafter_prefix="mtp.",
    attention="attn",
    # Sinks, the biases of routers and of compressors' positions, and hyper-connections.
    float32=("attn_sink", "e_score_correction_bias", "ape", "fn", "base", "scale"),
    grouped=("wo_a",),
    spare=(
        # Base repeats the embedding and the head for its drafter.
        r"mtp\.\d+\.(emb\.tok_emb|head)\.weight"
        # Vision-Exp adds these, and a router bias in the hash layers, for image tokens only.
        r"|(vision|aligner)\..*|image_(start|end|pad|newline)|.*\.gate\.bias_vl"
    ),
)
