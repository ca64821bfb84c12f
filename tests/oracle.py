"""transformers' own models, holding the weights of ours."""

import copy
import re

import mlx.core as mx
import numpy as np
import torch
from mlx.utils import tree_flatten
from transformers import AutoConfig, AutoModelForCausalLM

torch.set_num_threads(1)

RENAMES = {
    "deepseek_v4": [
        (r"hc_head\.", "hc_head.hc_"),
        (r"\.attn_norm", ".input_layernorm"),
        (r"\.ffn_norm", ".post_attention_layernorm"),
        (r"\.ffn\.", ".mlp."),
        (r"\.attn\.", ".self_attn."),
        (r"indexer\.compressor\.", "indexer."),
        (r"indexer\.", "compressor.indexer."),
        (r"weights_proj", "scorer.weights_proj"),
        (r"(compressor|indexer)\.norm", r"\1.kv_norm"),
        (r"\.w([qo]_[ab]|kv|gate)\.", r".\1_proj."),
        (r"q_norm", "q_a_norm"),
        (r"attn_sink", "sinks"),
        (r"\.ape$", ".position_bias"),
    ],
    "hy_v4": [
        (r"hc_head_", "hc_"),
        (r"hc_attn_layer\.hc_pre\.hc_", "attn_hc."),
        (r"hc_mlp_layer\.hc_pre\.hc_", "ffn_hc."),
        (r"linear_gate", "gate_proj"),
        (r"learnable_sink_param", "sinks"),
    ],
}


def to_torch(array):
    if mx.issubdtype(array.dtype, mx.floating):
        return torch.from_numpy(np.array(array.astype(mx.float32)))
    return torch.from_numpy(np.array(array)).long()


def to_mlx(tensor):
    return mx.array(tensor.detach().float().numpy())


def state_dict(model_type, weights):
    """Our unquantized weights, by name, as transformers names and arranges them."""
    state = {}
    for name, value in weights.items():
        for ours, theirs in RENAMES[model_type]:
            name = re.sub(ours, theirs, name)
        state[name] = to_torch(value)
    for name in list(state):
        if name.endswith("o_a_proj.weight"):
            state[name] = state[name].flatten(0, 1)
        elif (mlp := name.removesuffix("switch_mlp.gate_proj.weight")) != name:
            gate, up, down = (
                state.pop(f"{mlp}switch_mlp.{part}_proj.weight") for part in ("gate", "up", "down")
            )
            state[f"{mlp}experts.gate_up_proj"] = torch.cat([gate, up], dim=1)
            state[f"{mlp}experts.down_proj"] = down
        elif (attention := name.removesuffix("embed_q.weight")) != name:
            keys, values = state.pop(name).mT, state.pop(f"{attention}unembed_out.weight")
            state[f"{attention}kv_b_proj.weight"] = torch.cat([keys, values], dim=1).flatten(0, 1)
    return state


def transformers_config(raw):
    return AutoConfig.for_model(**copy.deepcopy(raw))


def transformers_model(model, raw, dtype=torch.float32):
    """Loaded as `from_pretrained` does it, so that its own float32 modules stay float32."""
    weights = {name: value for name, value in tree_flatten(model.parameters()) if "mtp" not in name}
    config = transformers_config(raw)
    reference, report = AutoModelForCausalLM._model_mapping[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=state_dict(model.config.model_type, weights),
        dtype=dtype,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return reference


@torch.no_grad()
def transformers_logits(model, raw, tokens, dtype=torch.float32):
    return to_mlx(transformers_model(model, raw, dtype)(to_torch(tokens)).logits)
