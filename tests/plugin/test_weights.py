"""Stock mlx-lm loads every spelling that exists, and the converter takes the same ones."""

import re

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

import mlx_hyds
from devtools.releases import (
    assert_same_arrays,
    load,
    read_checkpoint,
    save_checkpoint,
    small_release,
)
from devtools.tiny import CONFIGS, tiny_model
from mlx_hyds.errors import InputError
from mlx_hyds.models import architecture_named
from tests import oracle

QUANTIZATION = {"quantization": {"group_size": 32, "bits": 4}}


def parameters(model):
    return dict(tree_flatten(model.parameters()))


def assert_loads_and_converts_as(folder, expected):
    assert_same_arrays(parameters(load(folder)), expected)
    mlx_hyds.convert(folder, folder / "out", quiet=True)
    assert_same_arrays(read_checkpoint(folder / "out")[1], expected)


def community(model_type):
    """mxfp4 experts, but 2-bit gates in the last layer, and affine 4-bit for the rest."""

    def choose(path, module):
        if path.endswith("layers.2.ffn.switch_mlp.gate_proj"):
            return {"group_size": 32, "bits": 2}
        if "switch_mlp" in path:
            return {"group_size": 32, "bits": 4, "mode": "mxfp4"}
        return hasattr(module, "to_quantized")

    model = tiny_model(model_type, dtype=mx.bfloat16)
    nn.quantize(model, 32, 4, class_predicate=choose)
    return parameters(model)


def renamed(weights, *renames):
    for old, new in renames:
        weights = {re.sub(old, new, name): array for name, array in weights.items()}
    return weights


def flat_wo_a(weights):
    return {k: v.flatten(0, 1) if "wo_a" in k else v for k, v in weights.items()}


def exo(weights):
    return renamed(weights, (r"(attn|ffn)_hc", r"hc_\1"))


def first_day(weights):
    split = {}
    for name, array in weights.items():
        groups = enumerate(array) if "wo_a" in name else ()
        split |= {name.replace("wo_a", f"wo_a.{i}"): group for i, group in groups} or {name: array}
    return renamed(
        split,
        (r"^model\.embed_tokens", "embed"),
        ("lm_head", "head"),
        (r"^model\.", ""),
        (r"(attn|ffn)_hc\.", r"hc_\1_"),
        ("switch_mlp", "experts"),
        ("gate_proj", "w1"),
        ("down_proj", "w2"),
        ("up_proj", "w3"),
    )


def fused_gate_and_up(weights):
    fused = dict(weights)
    for name in weights:
        if "switch_mlp.gate_proj" in name:
            halves = [fused.pop(name), fused.pop(name.replace("gate_proj", "up_proj"))]
            fused[name.replace("gate_proj", "gate_up_proj")] = mx.concatenate(halves, axis=1)
    return fused


@pytest.mark.parametrize(
    ("model_type", "spell"),
    [
        *(("deepseek_v4", spell) for spell in (dict, flat_wo_a, exo, first_day)),
        *(("hy_v4", spell) for spell in (dict, fused_gate_and_up)),
    ],
)
def test_community_conversions(model_type, spell, tmp_path):
    weights = community(model_type)
    config = CONFIGS[model_type] | QUANTIZATION | {"num_nextn_predict_layers": 1}  # but it has none
    assert_loads_and_converts_as(save_checkpoint(tmp_path, config, spell(weights)), weights)


def test_omlx_keeps_the_mtp_layer_under_block(tmp_path):
    model = load(small_release(tmp_path / "release", "fp4", drafter="mtp"))
    weights = parameters(model)
    spelled = renamed(weights, (r"^mtp\.0\.(attn|ffn)", r"mtp.0.block.\1"))
    assert "mtp.0.block.ffn.switch_mlp.up_proj.scales" in spelled
    experts = {"mtp.0.block.ffn.switch_mlp.up_proj": {"group_size": 32, "bits": 4, "mode": "mxfp4"}}
    config = CONFIGS["deepseek_v4"] | {"quantization": {"group_size": 64, "bits": 8, **experts}}
    assert_loads_and_converts_as(save_checkpoint(tmp_path / "omlx", config, spelled), weights)


def test_the_tensors_decide_when_the_config_is_silent_about_quantization(tmp_path):
    weights = community("deepseek_v4")
    assert_loads_and_converts_as(
        save_checkpoint(tmp_path, CONFIGS["deepseek_v4"], weights), weights
    )


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize(("model_type", "tied"), [("deepseek_v4", False), ("hy_v4", True)])
def test_what_transformers_saves(model_type, tied, original_format, tmp_path):
    model = tiny_model(model_type, tie_word_embeddings=tied)
    reference = oracle.transformers_model(
        model, CONFIGS[model_type] | {"tie_word_embeddings": tied}
    )
    reference.save_pretrained(tmp_path, save_original_format=original_format)
    assert_loads_and_converts_as(tmp_path, parameters(model))


def test_wider_norms_do_not_widen_the_activations(tmp_path):
    weights = parameters(tiny_model("deepseek_v4", dtype=mx.bfloat16))
    saved = {k: v.astype(mx.float32) if "norm" in k else v for k, v in weights.items()}
    assert_loads_and_converts_as(save_checkpoint(tmp_path, CONFIGS["deepseek_v4"], saved), weights)


def test_a_router_that_somebody_quantized_is_unpacked(tmp_path):
    weights, gate = community("hy_v4"), "model.layers.1.mlp.gate"
    codes, scales, biases = mx.quantize(weights[f"{gate}.weight"].astype(mx.float32), 32, 8)
    saved = weights | {f"{gate}.weight": codes, f"{gate}.scales": scales, f"{gate}.biases": biases}
    settings = QUANTIZATION["quantization"] | {gate: {"group_size": 32, "bits": 8}}
    folder = save_checkpoint(tmp_path, CONFIGS["hy_v4"] | {"quantization": settings}, saved)
    unpacked = mx.dequantize(codes, scales, biases, 32, 8)
    assert_loads_and_converts_as(folder, weights | {f"{gate}.weight": unpacked})


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return read_checkpoint(small_release(tmp_path_factory.mktemp("base"), "base", drafter="mtp"))


def test_copies_and_image_tensors_are_dropped(base, tmp_path):
    config, weights = base
    spare = ["mtp.0.emb.tok_emb.weight", "mtp.0.head.weight", "vision.blocks.0.mlp.w1.weight"]
    spare += ["aligner.w1.bias", "image_pad", "layers.0.ffn.gate.bias", "layers.0.ffn.gate.bias_vl"]
    with_spare = save_checkpoint(tmp_path / "a", config, weights | dict.fromkeys(spare, mx.ones(2)))
    without = save_checkpoint(tmp_path / "b", config, weights)
    assert_loads_and_converts_as(with_spare, parameters(load(without)))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("layers.1.ffn.experts.3.w2.weight", None, "lacks tensor"),
        ("layers.1.attn.wkv.scale", None, "no known way"),
        ("layers.1.attn.wkv.scale", mx.ones((2, 2)), "no known way"),
        ("layers.1.ffn.experts.3.w2.scale", mx.array([[0.3]]), "not a power of two"),
        ("layers.1.attn.attn_sink", mx.ones(5), "no known way"),
        ("layers.1.attn.attn_sink", mx.array(1.0), "no known way"),
        ("layers.0.ffn.gate.bias", mx.ones(8), "no part of the model"),
        ("layers.1.ffn.experts.8.w1.weight", mx.ones((32, 64)), "no part of the model"),
        ("model.norm.weight", mx.ones(64), "are the same parameter"),
        ("mtp.0.enorm.weight", None, "lacks tensor"),
        ("mtp.0.e_proj.weight", None, "lacks tensor"),
        ("mtp.1.attn_norm.weight", mx.ones(64), "no part of the model"),
    ],
)
def test_loading_is_strict_and_names_the_tensor(base, name, value, cause, tmp_path):
    config, weights = base
    changed = {k: v for k, v in (weights | {name: value}).items() if v is not None}
    with pytest.raises(InputError, match=cause) as error:
        load(save_checkpoint(tmp_path, config, changed))
    assert name.removesuffix(".scale") in str(error.value)


@pytest.mark.parametrize("expert", [-1, 8, 2**32])
def test_a_hash_table_that_names_no_expert_is_refused(base, expert, tmp_path):
    (config, weights), name = base, "layers.0.ffn.gate.tid2eid"
    table = mx.array(weights[name])
    table[-1, -1] = mx.array(expert, mx.int64)
    with pytest.raises(InputError, match="tid2eid' names an expert outside 0 to 7"):
        load(save_checkpoint(tmp_path, config, weights | {name: table}))


def test_a_pipeline_stage_may_hold_only_its_own_layers(tmp_path):
    model = tiny_model("hy_v4")
    own = {name: array for name, array in parameters(model).items() if ".layers.0." not in name}
    stage, _ = load_model(save_checkpoint(tmp_path, CONFIGS["hy_v4"], own), strict=False)
    assert set(stage.unloaded) == parameters(model).keys() - own.keys()
    assert_same_arrays({name: parameters(stage)[name] for name in own}, own)


@pytest.mark.parametrize(
    ("model_type", "name", "kind"),
    [
        ("deepseek_v4", "mtp.0.e_proj.weight", "mtp"),
        ("deepseek_v4", "model.mtp.0.main_proj.scales", "dspark"),
        ("hy_v4", "model.mtp_layers.0.eh_proj.weight", "mtp"),
        ("hy_v4_vl", "model.mtp_layers.0.eh_proj.weight", None),
        ("deepseek_v4", "layers.0.attn.wkv.weight", None),
    ],
)
def test_the_drafter_is_told_by_its_tensors(model_type, name, kind):
    assert architecture_named(model_type).names.drafter_kind(["norm.weight", name]) == kind
