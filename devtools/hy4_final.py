"""The final Hy4's two releases, tiny or at their real size."""

import struct
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten

from devtools import releases, tiny
from devtools.release_writer import write_release
from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.shards import read_shards
from mlx_hyds.models import build, read_config

# One tensor each stands for the vision tower and for the drafter.
SPARE = {"vit.perceive.proj.0.weight": (64, 64), "model.dfly_layers.0.mlp.up_proj.weight": (96, 64)}


def final_config(preview, **changes):
    """A preview's config.json, nested as the final release nests it."""
    text = {k: v for k, v in preview.items() if k not in ("architectures", "latent_norm_eps")}
    pairs = text.get("qk_rope_head_dim", 64) // 2
    axes = {"mrope_interleaved": True, "mrope_section": [pairs - 2 * (n := pairs // 3), n, n]}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return {
        "architectures": ["HYV4VLForConditionalGeneration"],
        "model_type": "hy_v4_vl",
        "text_config": text | {"rope_parameters": text["rope_parameters"] | axes} | changes,
        "vision_config": vision | {"num_hidden_layers": 1, "max_image_size": 32},
        "dfly_num_hidden_layers": 1,
    }


def write_final(folder, config, weights, layout, *, hollow=False):
    spare = {name: mx.ones(shape) for name, shape in SPARE.items()}
    return write_release(folder, config, weights | spare, layout, hollow=hollow)


def small_final(folder, layout, **changes):
    """A tiny random checkpoint, as `block-fp8` or `bf16`, without a tokenizer."""
    config = final_config(tiny.HY4, **changes)
    return write_final(folder, config, tiny.random_weights(build(read_config(config))), layout)


def sparse_final(folder):
    """The FP8 release at its real size, as holes but for a scale of each layer's first expert."""
    config = final_config(releases.HY4)
    weights = dict(tree_flatten(build(read_config(config)).parameters()))
    write_final(folder, config, weights, "block-fp8", hollow=True)
    for name, tensor in read_shards(LocalFiles(folder))[1].items():
        if name.endswith(".weight_scale") and (".experts.0." in name or ".self_attn." in name):
            with open(Path(folder, tensor.file), "r+b") as shard:
                shard.seek(tensor.offset)
                shard.write(struct.pack("f", 0.003))
    return Path(folder)
