"""Every option that changes transformers' result is either followed or refused by name."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers.activations import ACT2FN

from devtools.tiny import CONFIGS, DEEPSEEK, random_tokens, relative_error, tiny_model
from mlx_hyds.errors import InputError
from mlx_hyds.layers.rope import Rope
from mlx_hyds.models import read_config
from tests.oracle import transformers_config, transformers_logits

RELEASES = Path(__file__).parents[3] / "shared" / "releases"
YARN = DEEPSEEK["rope_scaling"]
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v4", {"tie_word_embeddings": True}),
        ("deepseek_v4", {"scoring_func": "sigmoid"}),
        ("deepseek_v4", {"scoring_func": "softmax"}),
        ("deepseek_v4", {"swiglu_limit": math.inf}),
        ("deepseek_v4", {"compress_rate_csa": 3, "compress_rate_hca": 10}),
        ("deepseek_v4", {"compress_rates": {SPARSE: 2, HEAVY: 16}}),
        ("deepseek_v4", {"compress_ratios": None, "num_hash_layers": None}),
        ("deepseek_v4", {"compress_ratios": [128, 128, 4, 128], "num_hash_layers": 0}),
        ("deepseek_v4", {"mlp_layer_types": ["moe", "hash_moe", "moe", "hash_moe"]}),
        ("deepseek_v4", {"partial_rotary_factor": 0.5}),
        ("deepseek_v4", {"rope_scaling": None}),
        ("deepseek_v4", {"rope_scaling": YARN | {"attention_factor": 1.3}}),
        ("deepseek_v4", {"rope_scaling": YARN | {"beta_fast": 200, "beta_slow": 20}}),
        (
            "deepseek_v4",
            {
                "rope_scaling": None,
                "partial_rotary_factor": 0.25,
                "rope_parameters": {"main": YARN | {"rope_theta": 50}, "compress": {}},
            },
        ),
        ("deepseek_v4", {"hc_mult": 2, "hc_sinkhorn_iters": 2, "hc_eps": 0.01}),
        ("deepseek_v4", {"rms_norm_eps": 0.1, "routed_scaling_factor": 2.5, "sliding_window": 1}),
        ("hy_v4", {"tie_word_embeddings": True}),
        ("hy_v4", {"norm_topk_prob": False}),
        ("hy_v4", {"swiglu_limit": math.inf}),
        ("hy_v4", {"n_shared_experts": 2}),
        ("hy_v4", {"n_group": 2, "topk_group": 2}),
        ("hy_v4", {"indexer_types": None, "mlp_layer_types": ["sparse", "dense", "sparse"]}),
        ("hy_v4", {"rope_parameters": None, "rope_theta": 50.0}),
        ("hy_v4", {"hc_mult": 3, "hc_magnitude": 0.7, "hc_eps": 0.01}),
        ("hy_v4", {"rms_norm_eps": 0.1, "index_norm_eps": 0.1}),
    ],
    ids=str,
)
def test_followed(model_type, changes, monkeypatch):
    # transformers names softmax scoring but has no such activation.
    monkeypatch.setitem(ACT2FN, "softmax", (torch.nn.Softmax, {"dim": -1}))
    model, tokens = tiny_model(model_type, **changes), random_tokens(45)
    expected = transformers_logits(model, CONFIGS[model_type] | changes, tokens)
    assert relative_error(model(tokens), expected) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        *((kind, "hidden_act", "gelu") for kind in CONFIGS),
        *((kind, "attention_bias", True) for kind in CONFIGS),
        *((kind, "n_group", 2) for kind in CONFIGS),
        *((kind, "swiglu_limit", 0) for kind in CONFIGS),
        *((kind, "hidden_size", "64") for kind in CONFIGS),
        *((kind, "num_hidden_layers", 10**9) for kind in CONFIGS),
        *((kind, "num_experts_per_tok", 9) for kind in CONFIGS),
        *((kind, "tie_word_embeddings", "yes") for kind in CONFIGS),
        *((kind, "layer_types", ["full_attention"] * 4) for kind in CONFIGS),
        *((kind, "scoring_func", "tanh") for kind in CONFIGS),
        ("deepseek_v4", "mlp_bias", True),
        ("deepseek_v4", "norm_topk_prob", False),
        ("deepseek_v4", "n_shared_experts", 2),
        ("deepseek_v4", "num_key_value_heads", 2),
        ("deepseek_v4", "compress_ratios", [0, 4]),
        ("deepseek_v4", "compress_ratios", [0, 4, 8, 4]),
        ("deepseek_v4", "o_groups", 3),
        ("hy_v4", "gated_mla", False),
        ("hy_v4", "gating_type", "headwise"),
        ("hy_v4", "indexer_types", ["shared", "full", "full"]),
    ],
    ids=str,
)
def test_refused_by_name(model_type, key, value):
    with pytest.raises(InputError, match=key):
        read_config(CONFIGS[model_type] | {key: value})


@pytest.mark.parametrize(("model_type", "kind"), [("deepseek_v4", "dynamic"), ("hy_v4", "yarn")])
def test_other_rope_types_are_refused(model_type, kind):
    with pytest.raises(InputError, match=f"rope_type = '{kind}'"):
        read_config(CONFIGS[model_type] | {"rope_scaling": {"type": kind, "factor": 2}})


@pytest.mark.parametrize("model_type", ["deepseek_v41", "hy_v4_flash"])
def test_neighbours_are_refused(model_type):
    with pytest.raises(InputError, match=f"'{model_type}' is .*different architecture"):
        read_config({"model_type": model_type})


def resaved(raw):
    return json.loads(transformers_config(raw).to_json_string(use_diff=False))


@pytest.mark.parametrize("model_type", CONFIGS)
def test_absent_keys_take_transformers_defaults(model_type):
    bare = {"model_type": model_type}
    assert read_config(bare) == read_config(resaved(bare))


@pytest.mark.parametrize("model_type", CONFIGS)
def test_both_spellings_agree(model_type):
    assert read_config(CONFIGS[model_type]) == read_config(resaved(CONFIGS[model_type]))


@pytest.mark.parametrize(
    "path", sorted(RELEASES.glob("**/config*.json")), ids=lambda p: p.parent.name
)
def test_both_spellings_of_the_releases_agree(path):
    raw = json.loads(path.read_text())
    assert read_config(raw) == read_config(resaved(raw))


def test_released_yarn_slows_the_low_frequencies_only():
    scaling = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
    rope = read_config({"model_type": "deepseek_v4", "rope_scaling": scaling}).compressed_rope
    slowed = Rope(64, 160000).frequencies / rope.frequencies
    assert np.allclose(slowed[:16], 1) and np.allclose(slowed[25:], 16)
    assert np.all(np.diff(slowed[15:26]) > 0) and rope.yarn.amplitude == 1


def test_angles_keep_their_precision_at_a_million_tokens():
    position = 2**20 - 1
    rotation = np.array(Rope(64, 1e7)(np.array([[position]])))[0, 0]
    angles = [position * 1e7 ** (-pair / 32) for pair in range(32)]
    assert np.abs(rotation - [[math.cos(a), math.sin(a)] for a in angles]).max() < 1e-7
