"""Small models of both architectures in which every feature matters."""

import io

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_hyds.models import read_config
from mlx_hyds.models.parameters import keeps_float32
from mlx_hyds.plugin.model import Model

# A low clamp and a small top-k, so that short tests reach them. With fewer than 16 indexer
# heads, scores tie at zero. With few Sinkhorn rounds each of them shows, and steps are short.
DEEPSEEK = {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "vocab_size": 320,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_hash_layers": 1,
    "hc_sinkhorn_iters": 3,
    "num_attention_heads": 4,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 8,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 6,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "swiglu_limit": 0.8,
    "max_position_embeddings": 65536,
    "dspark_target_layer_ids": [1, 2, 3],
    "dspark_noise_token_id": 319,
    "dspark_markov_rank": 32,
    "rope_theta": 100,
    "compress_rope_theta": 1000,
    "rope_scaling": {"type": "yarn", "factor": 64, "original_max_position_embeddings": 1024},
    "torch_dtype": "bfloat16",
}
HY4 = {
    "model_type": "hy_v4",
    "architectures": ["HYV4ForCausalLM"],
    "vocab_size": 320,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "indexer_types": ["full", "full", "shared"],
    "num_attention_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "index_n_heads": 16,
    "index_head_dim": 64,
    "index_topk": 12,
    "intermediate_size": 96,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "swiglu_limit": 0.8,
    "max_position_embeddings": 65536,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000},
    "latent_norm_eps": 1e-6,  # transformers' values
    "index_norm_eps": 1e-5,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
    "torch_dtype": "bfloat16",
}
CONFIGS = {"deepseek_v4": DEEPSEEK, "hy_v4": HY4}


def random_weights(model, seed=0, dtype=mx.float32):
    """A random value for every parameter, scaled so that activations stay near 1."""
    weights = {}
    parameters = tree_flatten(model.parameters())
    keys = mx.random.split(mx.random.key(seed), len(parameters))
    for (name, old), key in zip(parameters, keys, strict=True):
        if name.endswith("tid2eid"):
            order = mx.random.uniform(shape=(len(old), model.config.n_routed_experts), key=key)
            weights[name] = mx.argsort(order)[:, : old.shape[1]].astype(mx.int32)
            continue
        value = mx.random.normal(old.shape, key=key)
        if name.endswith(("norm.weight", "scale")):
            value = 1 + 0.2 * value
        elif name.endswith("bias"):
            value = 0.2 * value
        elif old.ndim > 1 and not name.endswith(("ape", "embed_tokens.weight")):
            value = value * old.shape[-1] ** -0.5
        weights[name] = value if keeps_float32(name) else value.astype(dtype)
    return weights


def tiny_model(model_type, *, seed=0, dtype=mx.float32, drafter=None, **changes):
    model = Model(read_config(CONFIGS[model_type] | changes))
    if drafter is not None:
        model.add_drafter(drafter)
    model.load_weights(list(random_weights(model, seed, dtype).items()))
    mx.eval(model.parameters())
    return model.eval()


def random_tokens(length, *, batch=1, seed=0):
    return mx.random.randint(0, DEEPSEEK["vocab_size"], (batch, length), key=mx.random.key(seed))


def relative_error(actual, expected):
    """The largest difference, over the largest expected value."""
    assert actual.shape == expected.shape
    actual, expected = actual.astype(mx.float32), expected.astype(mx.float32)
    return (mx.abs(actual - expected).max() / mx.abs(expected).max()).item()


def unevaluated_nodes(arrays):
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return graph.getvalue().count("shape=rectangle")
