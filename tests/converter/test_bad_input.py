"""Each fault gets one line that names it, a non-zero exit, and no loadable output."""

import json
import shutil
import struct

import mlx.core as mx
import pytest

from devtools.releases import contents, read_checkpoint, save_checkpoint
from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.header import INDEX
from mlx_hyds.checkpoint.reader import Checkpoint
from mlx_hyds.cli import main

SHARD = "model-00003-of-00005.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 3\n"


@pytest.fixture
def refusal(tmp_path, capsys):
    def run(source, *flags, writes=False):
        out = tmp_path / "out"
        assert main(["convert", "--hf-path", str(source), "--mlx-path", str(out), *flags]) == 1
        assert not (out / "config.json" if writes else out).exists()
        lines = [line for line in capsys.readouterr().err.splitlines() if "B/s" not in line]
        (line,) = [line for line in lines if "-:--:--" not in line]  # but for the progress bar
        assert line.isprintable()
        return line

    return run


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def overwrite(folder, name, data):
    """Replace the last bytes of a tensor."""
    tensor = Checkpoint(LocalFiles(folder)).tensors[name]
    with open(folder / tensor.file, "r+b") as file:
        file.seek(tensor.offset + tensor.nbytes - len(data))
        file.write(data)


def shard(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return lambda _: struct.pack("<Q", len(text)) + text + data


def entry(**changes):
    return {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | changes


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: POINTER.encode(), "Git LFS pointer"),
        (lambda data: struct.pack("<Q", 2**60) + data[8:], "claims a header of"),
        (lambda data: b"<!doctype html><title>Sign in</title>", "no safetensors file"),
        (shard(b"{oops"), "not valid JSON"),
        (shard(b"[" * 100_000), "not valid JSON"),
        (shard([]), "not a JSON object"),
        (shard({"x": 3}), "'x' is malformed"),
        (shard({"x": entry(shape=[2**40])}), "'x' is malformed"),
        (shard({"x": entry(shape=[-1, -1])}), "'x' is malformed"),
        (shard({"x\n\x1b[2J": entry(dtype="F8_E5M2")}), "unsupported dtype 'F8_E5M2'"),
        (shard({"x": entry(), "y": entry()}, b"1234"), "does not start where"),
    ],
)
def test_a_damaged_shard(source, refusal, damage, cause):
    (source / SHARD).write_bytes(damage((source / SHARD).read_bytes()))
    line = refusal(source)
    assert SHARD in line
    assert cause in line


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard(source, refusal, indexed):
    (source / SHARD).unlink()
    if not indexed:
        (source / INDEX).unlink()
    assert f"{SHARD} is missing" in refusal(source)


def test_a_tensor_in_two_shards(source, refusal):
    (source / INDEX).unlink()
    shutil.copy(source / SHARD, source / "model-copy.safetensors")
    assert f"in both {SHARD} and model-copy.safetensors" in refusal(source)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"norm.weight": SHARD}, f"puts 'norm.weight' in {SHARD}"),
        ({"ghost": SHARD}, "puts 'ghost'"),
        ({"norm.weight": f"../source/{SHARD}"}, "not a shard inside its folder"),
        ({"norm.weight": f"/{SHARD}"}, "not a shard inside its folder"),
        ({"norm.weight": 3}, "no weight_map"),
    ],
)
def test_an_index_that_lies(source, refusal, entries, cause):
    edit_json(source / INDEX, lambda index: index["weight_map"].update(entries))
    line = refusal(source)
    assert INDEX in line
    assert cause in line


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 128}, "'embed.weight' is bfloat16 [320, 64]"),
        ({"moe_intermediate_size": 64}, "layers.0.ffn."),
        ({"num_hidden_layers": 3}, "'layers.3.attn.attn_sink' is no part of the model"),
        ({"num_hidden_layers": 5}, "lacks tensor 'model.layers.4."),
        ({"num_hidden_layers": 900, "compress_ratios": None}, "900"),
        ({"num_hash_layers": 2}, "layers.1.ffn.gate.tid2eid"),
        ({"model_type": "deepseek_v41"}, "DeepSeek-V4.1"),
        ({"model_type": "llama"}, "'llama' is not supported"),
    ],
)
def test_a_config_that_disagrees(source, refusal, changes, cause):
    edit_json(source / "config.json", lambda config: config.update(changes))
    assert cause in refusal(source)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", INDEX])
def test_a_small_file_that_is_an_lfs_pointer(source, refusal, file):
    (source / file).write_text(POINTER)
    assert f"{file} is a Git LFS pointer" in refusal(source)


def test_a_tokenizer_that_is_cut_short(source, refusal):
    (source / "tokenizer.json").write_text('{"version": ')
    assert "tokenizer.json is not valid JSON" in refusal(source)


def test_a_folder_without_a_model(source, refusal):
    for path in source.glob("model*"):
        path.unlink()
    assert "holds no model*.safetensors" in refusal(source)
    assert "is a file" in refusal(source / "config.json")
    (source / "config.json").unlink()
    assert "config.json is missing" in refusal(source)


@pytest.mark.parametrize(
    ("layout", "name", "data", "cause"),
    [
        ("fp4", "head.weight", b"\xc0\x7f", "'head.weight' holds NaN or infinity"),
        ("fp4", "layers.1.attn.attn_sink", struct.pack("f", -float("inf")), "attn_sink' holds NaN"),
        ("fp4", "layers.2.attn.wkv.weight", b"\xff", "wkv.weight' holds NaN"),
        ("fp4", "layers.2.ffn.experts.5.w2.scale", b"\xff", "experts.5.w2.weight' holds NaN"),
        ("fp4", "layers.0.ffn.gate.tid2eid", struct.pack("q", 8), "an expert outside 0 to 7"),
        ("fp4", "layers.0.ffn.gate.tid2eid", struct.pack("q", 2**32), "an expert outside 0 to 7"),
        ("base", "layers.1.ffn.experts.3.w2.scale", struct.pack("f", 0.003), "not a power of two"),
        ("base", "layers.1.attn.wq_a.scale", struct.pack("f", float("nan")), "holds NaN"),
        ("bf16", "model.layers.1.mlp.experts.gate_up_proj", b"\x80\x7f", "gate_up_proj' holds NaN"),
        ("mxfp8", "model.layers.0.self_attn.kv_b_proj.weight", b"\x7f", "kv_b_proj.weight' holds"),
    ],
)
def test_numbers_that_cannot_be(release, refusal, tmp_path, layout, name, data, cause):
    source = shutil.copytree(release(layout), tmp_path / "source")
    overwrite(source, name, data)
    assert cause in refusal(source, "-q", writes=True)


@pytest.mark.parametrize(
    ("name", "dtype", "cause"),
    [
        ("model.norm.weight", mx.int32, "should hold floats"),
        ("lm_head.weight", mx.int8, "is int8 [320, 64]"),
        ("lm_head.weight", mx.uint8, "is uint8 [320, 64]"),  # FP8 that lost its scales
    ],
)
def test_a_tensor_of_the_wrong_dtype(release, refusal, tmp_path, name, dtype, cause):
    config, weights = read_checkpoint(release("bf16"))
    source = save_checkpoint(tmp_path / "in", config, weights | {name: weights[name].astype(dtype)})
    assert f"{name!r} {cause}" in refusal(source)


def test_a_weight_too_large_for_float16(source, refusal):
    overwrite(source, "norm.weight", b"\x00\x7e")
    assert "'norm.weight' overflows float16" in refusal(source, "--dtype", "float16", writes=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--quant-predicate mixed_2_6", "use --recipe"),
        ("--trust-remote-code", "no code from a checkpoint is ever run"),
        ("-q --fit 128", "only one of"),
        ("--q-bits 4", "need -q"),
        ("-q --q-bits 7", "must be 2, 3, 4, 5, 6 or 8, not 7"),
        ("-q --q-bits 0", "not 0"),
        ("-q --q-mode mxfp4 --q-group-size 64", "must be 32, not 64"),
        ("--recipe best", "neither a file nor one of"),
        ("--fit nan", "--fit takes"),
        ("--fit 0.001", "nothing fits"),
        ("--context 0", "--context must"),
        ("--keep-source", "is a folder"),
        ("--revision main", "is a folder"),
    ],
)
def test_bad_flags(release, refusal, flags, cause):
    assert cause in refusal(release("fp4"), *flags.split())


def test_too_little_disk(source, refusal, monkeypatch):
    usage = shutil.disk_usage(source)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "GB free, and this needs" in refusal(source)


def test_the_source_as_the_output(source, capsys):
    before = contents(source)
    assert main(["convert", "--hf-path", str(source), "--mlx-path", str(source)]) == 1
    assert "already holds 'config.json'" in capsys.readouterr().err
    assert contents(source) == before
