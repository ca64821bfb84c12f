"""A cache is taken by the weights that filled it, and by no others."""

import hashlib
import os
import pickle
import random
import shutil
from dataclasses import field, make_dataclass

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_hyds
from devtools.releases import load, small_release
from devtools.stand_ins import write_babbler
from devtools.tiny import random_tokens
from mlx_hyds.checkpoint import digests
from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.shards import read_shards
from mlx_hyds.errors import InputError
from mlx_hyds.runtime.stable_repr import stable_repr
from mlx_hyds.tools.conversation import Engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_babbler(tmp_path_factory.mktemp("model"), "deepseek_v4")
    save(filled(load(folder)), folder)
    return folder


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture
def hashed(monkeypatch, tmp_path):
    """The names of the files that have been hashed. Every file counts as a large one."""
    names, file_digest = [], hashlib.file_digest

    def noted(file, kind):
        names.append(os.path.basename(file.name))
        return file_digest(file, kind)

    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(digests, "SMALL_BYTES", 0)
    monkeypatch.setattr(digests, "_known", {})
    monkeypatch.setattr(hashlib, "file_digest", noted)
    return names


def filled(model):
    model(random_tokens(5), cache := model.make_cache())
    return cache


def save(cache, folder):
    save_prompt_cache(str(folder / "cache.safetensors"), cache)


def flip_a_bit(folder, name="model.embed_tokens.weight", place=0.1):
    """Edits a tensor in its file, which keeps its size and even its time of modification."""
    tensor = read_shards(LocalFiles(folder)).tensors[name]
    status = (path := folder / tensor.file).stat()
    data = bytearray(path.read_bytes())
    data[tensor.offset + int(place * tensor.nbytes) // 4 * 4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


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


def test_a_load_holds_each_weight_once_and_pickles_it_as_any_array(folder):
    mx.reset_peak_memory()
    before, weight = mx.get_active_memory(), load(folder).lm_head.weight
    assert mx.get_peak_memory() - before < 1.1 * (folder / "model.safetensors").stat().st_size
    again = pickle.loads(pickle.dumps(weight))
    assert type(again) is mx.array and mx.array_equal(again, weight)


def test_a_new_field_of_the_config_counts_only_when_it_is_set(folder):
    config = load(folder, lazy=True).config
    new = [("gated", bool, False), ("note", str, field(default="", compare=False))]
    later = make_dataclass(type(config).__name__, new, bases=(type(config),), frozen=True)
    assert stable_repr(later(**vars(config), note="any")) == stable_repr(config)
    assert stable_repr(later(**vars(config), gated=True)) != stable_repr(config)


def one_value_set(model):
    model.model.embed_tokens.weight[7, 1] = 0


def scaled_in_place(model):
    model.lm_head.weight *= 2


def swapped(model):
    first, second = (layer.attn.wkv for layer in model.layers[:2])
    first.weight, second.weight = second.weight, first.weight


@pytest.mark.parametrize(
    "change", [adapted, fused, quantized, one_value_set, scaled_in_place, swapped]
)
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
    lora, identities = adapted(model), [model.signer().identity]
    lora.scale = 0.0
    identities.append(model.signer().identity)
    lora.lora_a = 2 * lora.lora_a
    assert len({*identities, model.signer().identity}) == 3


def test_any_one_bit_of_a_checkpoint_counts(copied):
    choose, names = random.Random(0), sorted(read_shards(LocalFiles(copied)).tensors)
    for name in choose.sample([name for name in names if "tid2eid" not in name], 6):
        flip_a_bit(copied, name, place := choose.random())
        with pytest.raises(InputError, match="another model"):
            resume(load(copied), copied)
        flip_a_bit(copied, name, place)
    resume(load(copied), copied)


def test_any_one_value_of_an_adapter_counts(folder, tmp_path):
    model = load(folder)
    lora = adapted(model)
    lora.lora_a = mx.ones((64, 64))  # larger than a sample
    lora.lora_b = mx.ones((64, 64))
    cache = filled(model)
    lora.lora_a[0, 1] = 2  # after the cache was filled, and before it is saved
    save(cache, tmp_path)
    with pytest.raises(InputError, match="some weights differ"):
        resume(model, tmp_path)
    lora.lora_a[0, 1] = 1
    resume(model, tmp_path)


def test_a_file_edited_since_the_load_does_not_sign_the_cache(copied):
    cache = filled(load(copied))
    flip_a_bit(copied)
    save(cache, copied)
    with pytest.raises(InputError, match="some weights differ"):
        resume(load(copied), copied)


def test_a_cache_in_memory_goes_to_a_copy_but_not_to_an_edit(folder, copied):
    model, token = load(folder), random_tokens(1)
    load(copied)(token, filled(model))
    flip_a_bit(copied)
    edited, unsaved = load(copied), filled(model)
    for cache in (unsaved, [type(each).from_state(each.state) for each in unsaved]):
        with pytest.raises(InputError, match="some weights differ"):
            edited(token, cache)

    edited(token, batch := filled(edited))
    batch[0].extend(unsaved[0])  # in the middle of a reply, where the checks are few
    with pytest.raises(InputError, match="some weights differ"):
        edited(mx.concatenate([token, token]), batch)


@pytest.mark.parametrize("writable", [True, False])
def test_only_saving_hashes_a_file_and_only_once(copied, hashed, tmp_path, writable):
    if not writable:
        (tmp_path / "home").touch()
    model, tokenizer = mlx_lm.load(str(copied))
    mlx_lm.generate(model, tokenizer, [5, 6, 7], max_tokens=3)
    key, files = model.signer().disk_key(), set(copied.iterdir())
    assert hashed == []
    for _ in range(2):
        save(filled(model), copied)
        if writable:
            digests._known.clear()  # as in another process
    resume(load(copied), copied)
    assert hashed == ["model.safetensors"] and set(copied.iterdir()) == files
    flip_a_bit(copied)
    assert load(copied).signer().disk_key() not in (key, model.signer().disk_key())


def test_a_conversion_is_hashed_as_it_is_written(hashed, tmp_path):
    source = small_release(tmp_path / "in", "bf16", num_hidden_layers=1, indexer_types=["full"])
    mlx_hyds.convert(source, tmp_path / "out", quiet=True)
    model, (shard,) = load(tmp_path / "out"), (tmp_path / "out").glob("*.safetensors")
    save(filled(model), tmp_path)
    assert hashed == [shard.name]
    whole = hashlib.sha256(shard.read_bytes()).hexdigest()
    assert digests.digest(shard, digests.Stamp.of(shard)) == whole


def test_a_conversation_takes_its_cache_on_a_copy_but_not_on_an_edit(folder, copied, tmp_path):
    chat = mlx_hyds.Conversation(Engine(folder), max_tokens=2)
    chat.send("Hi")
    chat.save(saved := tmp_path / "chat.json")
    assert mlx_hyds.Conversation(Engine(copied)).resume(saved) is None
    flip_a_bit(copied)
    assert "another model" in mlx_hyds.Conversation(Engine(copied)).resume(saved)
