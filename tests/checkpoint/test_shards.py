"""Unusual folders: every reader takes the tensors that the index names, or says why it cannot."""

import json
import os
import resource
import shutil

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import load_adapters

import mlx_hyds
from devtools.hub_server import REPO, serve
from devtools.releases import load, read_checkpoint, save_checkpoint, small_release
from devtools.stand_ins import write_chat_files
from devtools.tiny import random_tokens, relative_error
from mlx_hyds import cli
from mlx_hyds.checkpoint.header import INDEX
from mlx_hyds.checkpoint.parameters import Cut
from mlx_hyds.converter.output import Output
from mlx_hyds.errors import InputError
from mlx_hyds.offload.streaming import stream_experts
from mlx_hyds.runtime.folder import find_model

SMALL = {"num_hidden_layers": 2, "compress_ratios": [0, 0], "n_routed_experts": 4}
TOKENS = random_tokens(5)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = small_release(tmp_path_factory.mktemp("base"), "fp4", **SMALL)
    write_chat_files(folder, "deepseek_v4")
    return folder


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """The tensors that a tuning changed, and the whole tuned model."""
    root = tmp_path_factory.mktemp("tuned")
    config, weights = read_checkpoint(base)
    _, other = read_checkpoint(small_release(root / "other", "fp4", seed=1, **SMALL))
    changed = {name: x for name, x in other.items() if ".wo_b." in name or ".experts.1." in name}
    changed["layers.0.attn.wkv.weight"] = mx.full((64, 64), 0.1, mx.bfloat16)  # and so no scale
    del weights["layers.0.attn.wkv.scale"]
    return changed, load(save_checkpoint(root / "whole", config, weights | changed))


@pytest.fixture
def folder(base, tmp_path):
    return shutil.copytree(base, tmp_path / "model")


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] = change(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


def overlay(folder, changed, file):
    (folder / file).parent.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / file), changed)
    edit_index(folder, lambda names: names | dict.fromkeys(changed, file))
    edit_index(folder, lambda names: {k: v for k, v in names.items() if "0.attn.wkv.sc" not in k})


def assert_same(model, expected):
    ours, theirs = (dict(tree_flatten(each.parameters())) for each in (model, expected))
    assert ours.keys() == theirs.keys()
    assert all(mx.array_equal(ours[name], theirs[name]) for name in ours)


def converted(source, folder):
    mlx_hyds.convert(source, folder, quiet=True)
    return load(folder)


@pytest.mark.parametrize("name", ["model-0", "model-overlay", "abliterated [v2]", "extra/model"])
def test_every_reader_takes_the_overlay(folder, tuned, tmp_path, name):
    changed, expected = tuned
    overlay(folder, changed, f"{name}.safetensors")
    (folder / "model-unlisted.safetensors").write_text("left over from an earlier upload")
    assert_same(load(find_model(folder)[0]), expected)
    assert_same(converted(folder, tmp_path / "out"), expected)

    model, experts = load(folder, lazy=True), "model.layers.1.ffn.switch_mlp.down_proj.weight"
    share = model.source.read(experts, Cut(axis=0, rank=0, ranks=2))[experts]
    assert mx.array_equal(share, expected.layers[1].ffn.switch_mlp.down_proj.weight[:2])
    model.pools, model.replays = stream_experts(model, model.source, 0), None
    assert relative_error(model(TOKENS), expected(TOKENS)) < 0.02  # in bfloat16


def test_there_may_be_more_shards_than_the_process_may_open(base, folder):
    weights = read_checkpoint(base)[1]
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    files = {name: f"model-{number}.safetensors" for number, name in enumerate(weights)}
    for name, file in files.items():
        mx.save_safetensors(str(folder / file), {name: weights[name]})
    edit_index(folder, lambda _: files)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + len(files) // 2, hard))
    try:
        models = [load(folder, lazy=True) for _ in range(2)]
        for model in models:
            model.pools = stream_experts(model, model.source, 2**30)
        assert relative_error(models[1](TOKENS), load(base)(TOKENS)) < 0.02  # in bfloat16
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_the_index_may_also_prefer_the_base(base, folder, tuned):
    kept = {"head.weight": read_checkpoint(base)[1]["head.weight"]}
    changed = {name: x for name, x in tuned[0].items() if "wkv" not in name}
    mx.save_safetensors(str(folder / "model-overlay.safetensors"), changed | kept)
    edit_index(folder, lambda names: names | {"head.weight": "model-overlay.safetensors"})
    assert_same(load(folder), load(base))


def test_an_overlay_on_the_hub(folder, tuned, tmp_path, monkeypatch):
    changed, expected = tuned
    overlay(folder, changed, "abliterated [v2].safetensors")
    readers = {
        "stock": lambda: mlx_lm.load(REPO)[0],
        "ours": lambda: load(find_model(REPO)[0]),
        "converter": lambda: converted(REPO, tmp_path / "out"),
    }
    for name, read in readers.items():
        with serve(folder, tmp_path / name, monkeypatch):
            assert_same(read(), expected)


def test_a_missing_overlay_is_never_made_up_for_by_the_base(folder, tuned):
    overlay(folder, tuned[0], "overlay.safetensors")
    (folder / "overlay.safetensors").unlink()
    with pytest.raises(InputError, match=rf"overlay\.safetensors is missing, though {INDEX}"):
        load(folder)
    model, _ = mlx_lm.utils.load_model(folder, lazy=True, strict=False)  # as on a rank
    assert "model.layers.0.attn.wo_b.weight" in model.unloaded


def test_without_an_index_nothing_chooses_between_copies(folder, tuned):
    overlay(folder, tuned[0], "model-overlay.safetensors")
    (folder / INDEX).unlink()
    with pytest.raises(InputError, match="no index says which"):
        load(folder)


def test_a_conversion_does_not_continue_from_another_copy(folder, tuned, tmp_path, monkeypatch):
    before = json.loads((folder / INDEX).read_text())["weight_map"]
    overlay(folder, tuned[0], "overlay.safetensors")
    monkeypatch.setattr(Output, "finish", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        converted(folder, tmp_path / "out")
    name = "layers.0.attn.wo_b.weight"
    edit_index(folder, lambda names: names | {name: before[name]})
    with pytest.raises(InputError, match="another source"):
        converted(folder, tmp_path / "out")


def test_whole_shards_beside_the_index_of_other_shards(base, folder, tmp_path):
    edit_index(folder, lambda names: dict.fromkeys(names, "model-00001-of-00046.safetensors"))
    assert_same(load(folder), load(base))
    assert_same(converted(folder, tmp_path / "out"), load(base))


def test_shards_need_not_have_mlx_lm_s_names(base, folder):
    for shard in folder.glob("*.safetensors"):
        shard.rename(folder / f"mp-{shard.name}")
    edit_index(folder, lambda names: {name: f"mp-{file}" for name, file in names.items()})
    assert_same(load(folder), load(base))


@pytest.fixture
def refusals(tmp_path, capsys):
    """The one line that `convert` gives for a model, and the one that `chat` gives."""

    def run(model):
        convert = ["convert", "--mlx-path", str(tmp_path / "out")]
        for command in (convert, ["chat", "--no-history"]):
            assert cli.main([*command, "--model", str(model)]) == 1
            said = capsys.readouterr().err.removeprefix(f"Reading the headers of {model}...\n")
            (line,) = said.splitlines()
            yield line

    return run


def test_a_wrong_index_is_blamed(folder, refusals):
    edit_index(folder, lambda names: names | {"norm.weight": names["layers.0.attn.wkv.weight"]})
    assert all(f"{INDEX} puts 'norm.weight'" in line for line in refusals(folder))


@pytest.mark.parametrize(
    ("parts", "method", "name"),
    [
        ("weight weight_scale weight_scale_2 input_scale", "fp8", "NVFP4"),
        ("weight_packed weight_scale weight_global_scale", "compressed-tensors", "NVFP4"),
        ("weight_packed weight_scale weight_shape", "compressed-tensors", "compressed-tensors"),
        ("qweight qzeros scales", "auto-round", "AutoRound"),
        ("qweight qzeros scales g_idx", None, "GPTQ"),
        ("weight weight.absmax weight.quant_map", "bitsandbytes", "bitsandbytes"),
        ("weight weight_scale", "quark", "'quark'"),
    ],
)
def test_a_foreign_format_is_named(base, tmp_path, refusals, parts, method, name):
    config, weights = read_checkpoint(base)
    module = "layers.0.ffn.experts.0.w1."
    weights = {key: x for key, x in weights.items() if not key.startswith(module)}
    weights |= {module + part: mx.zeros((32, 1), mx.uint8) for part in parts.split()}
    config["quantization_config"] = {"quant_method": method}
    write_chat_files(folder := save_checkpoint(tmp_path / "in", config, weights), "deepseek_v4")
    assert all(name in line for line in refusals(folder))
    (folder / INDEX).unlink()
    with pytest.raises(InputError, match=name):
        load(folder)


def test_a_foreign_format_is_refused_before_its_download(folder, tmp_path, monkeypatch, refusals):
    edit_index(folder, lambda names: {k.replace(".weight", ".qweight"): names[k] for k in names})
    with serve(folder, tmp_path / "cache", monkeypatch) as hub:
        assert all("AWQ" in line for line in refusals(REPO))
        assert not hub.shard_resolves()


@pytest.mark.parametrize("config", [True, False])
@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("flash-Q2_K.gguf", "GGUF"),
        ("Q4_K_M/flash-00001-of-00004.gguf", "GGUF"),
        ("pytorch_model-00001-of-00002.bin", "PyTorch"),
        ("adapter_model.safetensors", "PEFT"),
    ],
)
def test_foreign_files_are_named(base, tmp_path, refusals, file, name, config):
    (path := tmp_path / "in" / file).parent.mkdir(parents=True)
    path.touch()
    if config:
        shutil.copy(base / "config.json", tmp_path / "in")
    assert all(name in line for line in (*refusals(tmp_path / "in"), *refusals(path)))


PEFT = {"base_model.model.model.layers.0.attn.wkv.lora_A.weight": mx.zeros((2, 64))}
LORA = {"num_layers": 1, "lora_parameters": {"rank": 2, "scale": 1.0, "dropout": 0.0}}


@pytest.mark.parametrize(
    ("file", "tensors", "config", "cause"),
    [
        ("adapter_model.safetensors", PEFT, {"peft_type": "LORA"}, "a PEFT adapter"),
        ("adapters.safetensors", PEFT, {"peft_type": "LORA"}, "a PEFT adapter"),
        ("other.safetensors", {}, LORA, "adapters.safetensors is missing"),
        ("adapters.safetensors", {}, {}, "has no 'num_layers'"),
        ("adapters.safetensors", {"x.lora_a": mx.zeros(1)}, LORA, "incompatible tensors: x.lora_a"),
    ],
)
def test_an_adapter_that_cannot_be_applied(base, tmp_path, capsys, file, tensors, config, cause):
    mx.save_safetensors(str(tmp_path / file), tensors)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=cause):
        mlx_lm.load(str(base), adapter_path=str(tmp_path))
    with pytest.raises(InputError, match=cause):
        load_adapters(load(base, lazy=True), str(tmp_path))  # as `mlx_lm.lora --test` does
    command = ["chat", "--no-history", "--model", str(base), "--adapter-path", str(tmp_path)]
    assert cli.main(command) == 1
    assert cause in capsys.readouterr().err


def test_training_does_not_resume_from_a_peft_adapter(base, tmp_path):
    mx.save_safetensors(file := str(tmp_path / "adapter_model.safetensors"), PEFT)
    with pytest.raises(InputError, match="a PEFT adapter"):
        load(base, lazy=True).load_weights(file, strict=False)  # as --resume-adapter-file does
