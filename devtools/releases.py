"""Checkpoints for tests: small random ones, and real-size ones whose tensors are holes."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from devtools.release_writer import write_release, write_shards
from devtools.tiny import CONFIGS, random_weights
from mlx_hyds.checkpoint.header import LABELS
from mlx_hyds.models import build, read_config
from mlx_hyds.models.parameters import keeps_float32
from mlx_hyds.tools import synthetic

LAYOUTS = {"fp4": "deepseek_v4", "base": "deepseek_v4", "bf16": "hy_v4", "mxfp8": "hy_v4"}
TINY_DSPARK = {
    "dspark_target_layer_ids": [1, 2, 3],
    "dspark_markov_rank": 32,
    "dspark_noise_token_id": 319,
}

TRELLIS_RECIPE = str(Path(__file__).with_name("trellis3.toml"))


def _at_full_depth(name, architecture, layers, **changes):
    """The synthetic models have the real widths, and three layers."""
    shallow = ("num_hash_layers", "indexer_types")  # the defaults are the releases'
    config = {key: value for key, value in synthetic.CONFIGS[name].items() if key not in shallow}
    config |= {"architectures": [architecture], "torch_dtype": "bfloat16"}
    return config | {"num_hidden_layers": layers, **changes}


FLASH = _at_full_depth(
    "flash", "DeepseekV4ForCausalLM", 43, compress_ratios=[0, 0, *[4, 128] * 20, 4, 0]
)
PRO = _at_full_depth(
    "pro", "DeepseekV4ForCausalLM", 61, compress_ratios=[128, 128, *[4, 128] * 29, 4, 0]
)
HY4 = _at_full_depth("hy4", "HYV4ForCausalLM", 78)
FLASH_0731 = FLASH | {"dspark_target_layer_ids": [40, 41, 42]}
PRO_0813 = PRO | {"dspark_target_layer_ids": [58, 59, 60], "dspark_markov_rank": 512}

# name: (config, layout, drafter)
RELEASES = {
    "flash": (FLASH, "fp4", "mtp"),
    "flash-0731": (FLASH_0731, "fp4", "dspark"),
    "flash-base": (FLASH, "base", "mtp"),
    "pro": (PRO, "fp4", "mtp"),
    "pro-0813": (PRO_0813, "fp4", "dspark"),
    "pro-base": (PRO, "base", "mtp"),
    "hy4": (HY4, "bf16", "mtp"),
    "hy4-fp8": (HY4, "mxfp8", "mtp"),
}


def published(relative):
    """A file of facts about the real releases. They are not ours to ship, so it may be absent."""
    path = Path(__file__).parents[2] / "shared" / "releases" / relative
    if not path.exists():
        pytest.skip("the published tensor lists are not beside this checkout")
    return path


def small_release(folder, layout, *, drafter=None, seed=0, **changes):
    """A tiny random checkpoint in one of `LAYOUTS`, without a tokenizer."""
    config = CONFIGS[LAYOUTS[layout]] | (TINY_DSPARK if drafter == "dspark" else {}) | changes
    weights = random_weights(build(read_config(config), drafter), seed)
    return write_release(folder, config, weights, layout)


def sparse_release(folder, name, **changes):
    """One of `RELEASES` at its real size. Only the headers take up disk; the rest reads as 0."""
    config, layout, drafter = RELEASES[name]
    model = build(read_config(config | changes), drafter)
    weights = dict(tree_flatten(model.parameters()))
    return write_release(folder, config | changes, weights, layout, hollow=True)


def sparse_community_hy4(folder):
    """Hy4 as mlx-community has it, at its real size: affine 4-bit, and no drafter."""
    model = build(read_config(HY4))
    nn.quantize(model, 64, 4)
    weights = {
        name: x if x.dtype != mx.float32 or keeps_float32(name) else x.astype(mx.bfloat16)
        for name, x in tree_flatten(model.parameters())
    }
    config = HY4 | {"quantization": {"group_size": 64, "bits": 4}}
    return save_checkpoint(folder, config, weights, hollow=True)


def save_checkpoint(folder, config, weights, *, hollow=False):
    """Arrays under whatever names they have, in one shard."""
    shard = {name: (LABELS[array.dtype], array) for name, array in weights.items()}
    write_shards(Path(folder), [shard], hollow=hollow)
    Path(folder, "config.json").write_text(json.dumps(config))
    return Path(folder)


def read_checkpoint(folder):
    """The config and the arrays of a folder, read by MLX rather than by our reader."""
    weights = {}
    for shard in sorted(Path(folder).glob("*.safetensors")):
        weights |= mx.load(str(shard))
    mx.eval(weights)
    return json.loads(Path(folder, "config.json").read_text()), weights


def load(folder, lazy=False):
    """The model as stock mlx-lm loads it."""
    return load_model(Path(folder), lazy=lazy)[0]


def contents(folder):
    """Every file's bytes, to compare two folders or one before and after."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert actual[name].dtype == array.dtype, name
        assert mx.array_equal(actual[name], array), name
