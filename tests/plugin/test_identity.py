"""A cache is taken by the weights that filled it, and by no others."""

import shutil

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

from devtools.stand_ins import write_babbler
from devtools.tiny import random_tokens
from mlx_hyds.errors import InputError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_babbler(tmp_path_factory.mktemp("model"), "deepseek_v4")
    model, _ = mlx_lm.load(str(folder))
    cache = model.make_cache()
    model(random_tokens(5), cache)
    save_prompt_cache(str(folder / "cache.safetensors"), cache)
    return folder


def resume(model, folder):
    return model(random_tokens(1), load_prompt_cache(str(folder / "cache.safetensors")))


def adapted(model):
    options = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": ["attn.wkv"]}
    linear_to_lora_layers(model, 1, options)
    lora = model.layers[-1].attn.wkv
    lora.lora_b = mx.ones_like(lora.lora_b)
    return lora


def fused(model):
    model.update_modules(tree_unflatten([("model.layers.3.attn.wkv", adapted(model).fuse())]))


def quantized(model):
    nn.quantize(model.layers[0].attn, 32, 8)


def test_a_copy_of_the_checkpoint_takes_it_without_reading_its_weights(folder, tmp_path):
    model, _ = mlx_lm.load(str(shutil.copytree(folder, tmp_path / "copy")), lazy=True)
    before = mx.get_active_memory()
    resume(model, folder)
    assert mx.get_active_memory() - before < (folder / "model.safetensors").stat().st_size / 4


@pytest.mark.parametrize("change", [adapted, fused, quantized])
def test_other_weights_refuse_it(folder, change):
    model, _ = mlx_lm.load(str(folder))
    resume(model, folder)
    change(model)
    with pytest.raises(InputError, match="another model or adapter"):
        resume(model, folder)


def one_expert_tuned(model):
    model.layers[1].ffn.switch_mlp.down_proj.weight[1] *= 1.01


@pytest.mark.parametrize("change", [fused, one_expert_tuned])
def test_a_tuned_checkpoint_refuses_it(folder, change, tmp_path):
    model, _ = mlx_lm.load(str(folder))
    change(model)
    other = shutil.copytree(folder, tmp_path / "fused")
    mx.save_safetensors(str(other / "model.safetensors"), dict(tree_flatten(model.parameters())))
    with pytest.raises(InputError, match="another model"):
        resume(mlx_lm.load(str(other))[0], folder)


def test_an_adapter_s_scale_and_values_count(folder):
    model, _ = mlx_lm.load(str(folder))
    lora, identities = adapted(model), [model.identity()]
    lora.scale = 0.0
    identities.append(model.identity())
    lora.lora_a = 2 * lora.lora_a
    assert len({*identities, model.identity()}) == 3
