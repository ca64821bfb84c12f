"""Hy4-Preview's tensor names."""

from mlx_hyds.checkpoint.names import NameTable

NAMES = NameTable(
    released=(
        (".experts.gate_up_proj$", ".switch_mlp.gate_up_proj.weight$"),
        (".experts.gate_up_proj_scale$", ".switch_mlp.gate_up_proj.weight_scale$"),
        (".experts.down_proj$", ".switch_mlp.down_proj.weight$"),
        (".experts.down_proj_scale$", ".switch_mlp.down_proj.weight_scale$"),
    ),
    aliases=(
        # What transformers' `save_pretrained` writes by default
        (".hc_pre.hc_attn_layer.", ".hc_attn_layer.hc_pre."),
        (".hc_pre.hc_mlp_layer.", ".hc_mlp_layer.hc_pre."),
        (".hc_pre.hc_head.", ".hc_head."),
        (".mlp.linear_gate.", ".mlp.gate_proj."),
        (".shared_experts.linear_gate.", ".shared_experts.gate_proj."),
        # transformers' module names
        (".attn_hc.", ".hc_attn_layer.hc_pre.hc_"),
        (".ffn_hc.", ".hc_mlp_layer.hc_pre.hc_"),
        (".hc_head.hc_fn$", ".hc_head.hc_head_fn$"),
        (".hc_head.hc_base$", ".hc_head.hc_head_base$"),
        (".hc_head.hc_scale$", ".hc_head.hc_head_scale$"),
        (".self_attn.gate_proj.", ".self_attn.linear_gate."),
        (".sinks$", ".learnable_sink_param$"),
    ),
    drafters={"model.mtp_layers.": "mtp"},
    drafter_prefix="model.mtp_layers.",
    attention="self_attn",
    float32=(
        *("learnable_sink_param", "e_score_correction_bias"),
        *("hc_fn", "hc_base", "hc_scale", "hc_head_fn", "hc_head_base", "hc_head_scale"),
    ),
    spare="",
)
