"""A few layers of each release at its real widths and number formats, with nothing to download."""

import math
import re
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map_with_path

from mlx_hyds.checkpoint.formats import Dense, format_of
from mlx_hyds.models import read_config
from mlx_hyds.models.parameters import keeps_float32
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.plugin.model import Model

# One layer of each kind, and otherwise what differs from transformers' defaults.
_FLASH = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}
_PRO = _FLASH | {
    "hidden_size": 7168,
    "compress_ratios": [128, 4, 128],
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
    "routed_scaling_factor": 2.5,
    "index_topk": 1024,
}
_HY4 = {
    "model_type": "hy_v4",
    "hidden_size": 6144,
    "num_hidden_layers": 3,
    "indexer_types": ["full", "full", "shared"],
    "max_position_embeddings": 1048576,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "index_n_heads": 32,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000000},
}
CONFIGS: dict[str, dict[str, Any]] = {"flash": _FLASH, "pro": _PRO, "hy4": _HY4}
_DSPARK = {"dspark_target_layer_ids": [0, 1, 2]}
_DRAFTERS: dict[str, tuple[str, dict[str, Any]]] = {
    # A second window layer, which adds a branch as the first does not, completes Flash's kernels.
    "flash": ("dspark", _DSPARK | {"num_hidden_layers": 4, "compress_ratios": [0, 0, 4, 128]}),
    "pro": ("dspark", _DSPARK | {"dspark_markov_rank": 512}),
    "hy4": ("mtp", {}),
}

_DISTINCT_ROWS = 61
_KEPT_IN_BFLOAT16 = re.compile(
    r"embed_q|embed_tokens|lm_head|compressor|weights_proj|linear_gate|markov|confidence|eh_proj"
)


def synthetic_model(name: str, *, drafts: bool = False, **changes: Any) -> Model:
    """One of `CONFIGS`, stored as a lossless conversion is. Its weights are lazy until used."""
    drafter, options = _DRAFTERS[name]
    model = Model(read_config(CONFIGS[name] | (options if drafts else {}) | changes))
    if drafts:
        model.add_drafter(drafter)

    def storage(path: str, module: nn.Module) -> dict[str, Any] | bool:
        if not hasattr(module, "to_quantized") or _KEPT_IN_BFLOAT16.search(path):
            return False
        bits = 4 if ".ffn.switch_mlp." in path else 8
        return {"mode": f"mxfp{bits}", "bits": bits, "group_size": 32}

    def narrowed(path: str, array: mx.array) -> mx.array:
        kept = keeps_float32(path) or array.dtype != mx.float32
        return array if kept else array.astype(mx.bfloat16)

    model.update(tree_map_with_path(narrowed, model.parameters()))
    nn.quantize(model, class_predicate=storage)
    return model.eval()


def runnable_model(name: str) -> Model:
    """A synthetic model with random weights, and few enough experts and tokens for any Mac.

    A layer's work stays as it is. Each matrix repeats a few random rows, which are quick to make.
    """
    model, draw = synthetic_model(name, n_routed_experts=16, vocab_size=4096), Draw()
    for path, module in model.named_modules():
        if "weight" not in module or module.weight.ndim < 2:
            continue
        *shape, width = module.weight.shape
        form = format_of(module) if "scales" in module else Dense(mx.bfloat16)
        width = width * 32 // form.bits if form.quantized else width
        scale = 1.0 if path.endswith("embed_tokens") else width**-0.5
        rows = draw.matrix([_DISTINCT_ROWS, width], form, scale).arrays
        index = mx.arange(math.prod(shape)).reshape(shape) % _DISTINCT_ROWS
        module.update({key: x[index] for key, x in zip(form.ARRAYS, rows, strict=True)})
        if "tid2eid" in module:
            tokens, chosen = module.tid2eid.shape
            module.tid2eid = (mx.arange(tokens)[:, None] + mx.arange(chosen)) % shape[0]
        mx.eval(module.parameters())
    mx.eval(model.parameters())
    return model
