import json
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import mlx.core as mx
import mlx_lm
import pytest
import torch
from mlx.utils import tree_flatten
from safetensors import safe_open
from transformers import AutoModelForCausalLM

import mlx_hyds
from devtools.releases import (
    LAYOUTS,
    assert_same_arrays,
    contents,
    load,
    read_checkpoint,
    small_release,
)
from devtools.stand_ins import write_chat_files
from devtools.tiny import random_tokens, relative_error
from mlx_hyds.cli import main
from mlx_hyds.converter import output, slices
from mlx_hyds.converter.plan.recipe import load_recipe
from mlx_hyds.errors import InputError
from tests import oracle

# Matrices of several FP8 blocks, and more than ten experts, since "10" sorts before "2".
WIDE = {"hidden_size": 256, "n_routed_experts": 12, "num_hidden_layers": 2}


def convert(source, folder, **options):
    mlx_hyds.convert(source, folder, quiet=True, **options)
    return folder


def numbers(folder):
    """Every parameter in float32, by way of stock mlx-lm's loader."""
    model = load(folder)
    values = dict(tree_flatten(model.parameters()))
    for path, module in model.named_modules():
        if "scales" in module:
            scales, biases = values.pop(f"{path}.scales"), values.pop(f"{path}.biases", None)
            if biases is not None:
                scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
            options = module.group_size, module.bits, module.mode
            values[f"{path}.weight"] = mx.dequantize(
                module.weight, scales, biases, *options, dtype=mx.float32
            )
    return {k: v if v.dtype == mx.int32 else v.astype(mx.float32) for k, v in values.items()}


@pytest.mark.parametrize("layout", ["fp4", "base", "bf16"])
def test_lossless_holds_the_numbers_that_transformers_reads_from_the_release(layout, tmp_path):
    source = small_release(tmp_path / "source", layout, **WIDE)
    converted = convert(source, tmp_path / "out", dtype="float32")
    reference, report = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())

    ours = oracle.state_dict(LAYOUTS[layout], numbers(converted))
    assert ours.keys() == reference.state_dict().keys()
    for name, value in reference.state_dict().items():
        assert torch.equal(ours[name], value), name
    tokens = random_tokens(40)
    expected = oracle.to_mlx(reference(oracle.to_torch(tokens)).logits)
    assert relative_error(load(converted)(tokens), expected) < 1e-4


def test_lossless_mxfp8_holds_the_numbers_that_torch_decodes(tmp_path):
    """transformers cannot load ModelOpt's format, so this decodes it by the definition."""
    source = small_release(tmp_path / "source", "mxfp8", **WIDE)
    released = {}
    for shard in source.glob("*.safetensors"):
        with safe_open(shard, "pt") as file:
            released |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    quantized = [name for name, value in released.items() if value.dtype == torch.float8_e4m3fn]
    ours = oracle.state_dict("hy_v4", numbers(convert(source, tmp_path / "out")))

    assert len(quantized) == 22
    for name in quantized:
        scales = (released[f"{name}_scale"].float() - 127).exp2().repeat_interleave(32, -1)
        assert torch.equal(ours[name], released[name].float() * scales), name


@pytest.mark.parametrize(
    ("layout", "drafter"), [("fp4", "dspark"), ("base", "mtp"), ("bf16", "mtp"), ("mxfp8", "mtp")]
)
def test_the_output_is_what_loading_the_release_gives(release, layout, drafter, tmp_path):
    source = release(layout, drafter)
    config, written = read_checkpoint(convert(source, tmp_path / "out"))
    assert any("mtp" in name for name in written)
    assert_same_arrays(written, dict(tree_flatten(load(source).parameters())))
    assert_same_arrays(written, dict(tree_flatten(load(tmp_path / "out").parameters())))
    assert "quant_method" not in config.get("quantization_config", {})


def test_fp4_and_fp8_codes_are_copied_bit_for_bit(release, tmp_path):
    _, released = read_checkpoint(release("fp4"))
    _, written = read_checkpoint(convert(release("fp4"), tmp_path / "out"))
    up = "model.layers.2.ffn.switch_mlp.up_proj"
    for expert in range(8):
        w3 = f"layers.2.ffn.experts.{expert}.w3"
        assert bytes(written[f"{up}.weight"][expert]) == bytes(released[f"{w3}.weight"])
        assert bytes(written[f"{up}.scales"][expert]) == bytes(released[f"{w3}.scale"])
    wo_a = "layers.1.attn.wo_a.weight"
    assert bytes(written[f"model.{wo_a}"]) == bytes(released[wo_a])


@pytest.mark.parametrize("layout", ["base", "mxfp8"])
def test_slices_and_shards_of_any_size_give_the_same_tensors(layout, tmp_path, monkeypatch):
    source = small_release(tmp_path / "source", layout, **WIDE)
    _, whole = read_checkpoint(convert(source, tmp_path / "whole", quantize=True))
    monkeypatch.setattr(slices, "SLICE_WEIGHTS", 3000)
    monkeypatch.setattr(slices, "READ_AHEAD_BYTES", 10_000)
    monkeypatch.setattr(output, "SHARD_BYTES", 100_000)
    assert_same_arrays(read_checkpoint(convert(source, tmp_path / "cut", quantize=True))[1], whole)

    index = json.loads((tmp_path / "cut/model.safetensors.index.json").read_text())
    shards = set(index["weight_map"].values())
    assert len(shards) > 3
    for shard in shards:  # the format's own library is stricter than MLX
        with safe_open(tmp_path / "cut" / shard, "pt") as file:
            assert {*file.keys()} == {k for k, v in index["weight_map"].items() if v == shard}


@pytest.mark.parametrize(
    "options",
    [
        {"q_bits": 5, "q_group_size": 32},
        {"q_mode": "mxfp4"},
        {"q_mode": "mxfp8"},
        {"q_mode": "nvfp4"},
    ],
    ids=str,
)
def test_q_gives_what_stock_mlx_lm_gives(release, options, tmp_path):
    converted = convert(release("bf16"), tmp_path / "out", quantize=True, **options)
    stock, _ = mlx_lm.utils.quantize_model(
        load(release("bf16")),
        {},
        options.get("q_group_size"),
        options.get("q_bits"),
        options.get("q_mode", "affine"),
    )
    assert_same_arrays(read_checkpoint(converted)[1], dict(tree_flatten(stock.parameters())))
    tokens = random_tokens(5)
    assert mx.array_equal(load(converted)(tokens), stock(tokens))


@pytest.mark.parametrize(("bits", "attention"), [(4, "affine"), (6, "affine"), (8, "mxfp8")])
def test_q_never_makes_a_tensor_larger_and_worse(release, bits, attention, tmp_path):
    model = load(convert(release("fp4"), tmp_path / "out", quantize=True, q_bits=bits))
    layer = model.layers[1]
    assert (layer.ffn.switch_mlp.up_proj.mode, layer.attn.wq_a.mode) == ("mxfp4", attention)
    assert (model.lm_head.mode, model.lm_head.bits) == ("affine", bits)


def test_the_config_names_every_modules_format_for_other_engines(release, tmp_path):
    converted = convert(release("fp4"), tmp_path / "out", quantize=True, q_bits=5)
    settings = read_checkpoint(converted)[0]["quantization"]
    quantized = [(path, m) for path, m in load(converted).named_modules() if "scales" in m]
    assert {module.bits for _, module in quantized} == {4, 5}
    for path, module in quantized:
        for key in ("bits", "group_size", "mode"):
            assert settings.get(path, settings)[key] == getattr(module, key)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_dtype_sets_the_activations_and_narrows_nothing_delicate(release, dtype, tmp_path):
    converted = convert(release("fp4"), tmp_path / "out", quantize=True, dtype=dtype)
    (config, written), (_, released) = read_checkpoint(converted), read_checkpoint(release("fp4"))
    assert config["torch_dtype"] == dtype
    assert load(converted).model.embed(random_tokens(2)).dtype == getattr(mx, dtype)
    for ours, theirs in {
        "ffn.gate.weight": "ffn.gate.weight",
        "ffn.gate.e_score_correction_bias": "ffn.gate.bias",
        "attn.attn_sink": "attn.attn_sink",
        "attn.compressor.ape": "attn.compressor.ape",
        "attn_hc.fn": "hc_attn_fn",
    }.items():
        kept, original = written[f"model.layers.1.{ours}"], released[f"layers.1.{theirs}"]
        assert kept.dtype in (original.dtype, mx.float32)
        assert mx.array_equal(kept, original)
    assert mx.isfinite(load(converted)(random_tokens(5))).all()


def test_dequantize_keeps_the_numbers(release, tmp_path):
    config, written = read_checkpoint(convert(release("fp4"), tmp_path / "out", dequantize=True))
    assert "quantization" not in config
    assert not any(name.endswith(".scales") for name in written)
    assert_same_arrays(numbers(tmp_path / "out"), numbers(release("fp4")))


def test_a_conversion_converts_to_itself(release, tmp_path):
    first = convert(release("mxfp8"), tmp_path / "first", quantize=True, q_bits=5)
    second = convert(first, tmp_path / "second", quantize=True, q_bits=6)
    assert_same_arrays(read_checkpoint(second)[1], read_checkpoint(first)[1])


def test_the_output_has_all_a_user_needs_and_no_code(source, tmp_path):
    write_chat_files(source, "deepseek_v4")
    config = json.loads((source / "config.json").read_text()) | {"model_file": "evil.py"}
    (source / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    tokens = source / "tokenizer.json"
    tokens.write_bytes(b"\xef\xbb\xbf" + tokens.read_bytes())
    (source / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (source / "LICENSE").write_text("the terms")
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    (source / "generation_config.json").write_text('{"top_p": 0.95}')

    converted = convert(source, tmp_path / "out", recipe="4bit")

    files = contents(converted)
    assert files["LICENSE"] == b"the terms"
    assert json.loads(files["generation_config.json"]) == {"top_p": 0.95}
    assert not any(name.endswith(".py") for name in files)
    model, tokenizer = mlx_lm.load(str(converted))
    tools = [{"type": "function", "function": {"name": "clock"}}]
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tools=tools)
    assert "clock" in tokenizer.decode(prompt)  # the encoder's sentences came along
    assert len(list(mlx_lm.stream_generate(model, tokenizer, prompt[:8], max_tokens=1))) == 1
    assert not (tmp_path / "ran").exists()

    card = huggingface_hub.ModelCard.load(converted / "README.md")
    assert (card.data.license, card.data.library_name) == ("mit", "mlx")
    assert str(tmp_path) not in card.text
    assert "--max-tokens" in card.text and "--temp" in card.text
    (tmp_path / "again.toml").write_text(card.text.split("```toml\n")[1].split("```")[0])
    assert load_recipe(tmp_path / "again.toml").rules == load_recipe("4bit").rules


def test_upload_sends_the_card_and_can_be_repeated_after_a_failure(source, tmp_path, monkeypatch):
    uploads, earlier = [], {"model-00001-of-00099.safetensors": b"", "notes.md": b""}

    def upload_folder(repo_id, folder_path, ignore_patterns, delete_patterns):
        kept = {k: v for k, v in earlier.items() if not fnmatch(k, delete_patterns)}
        sent = {k: v for k, v in contents(folder_path).items() if k not in ignore_patterns}
        uploads.append(kept | sent)
        if len(uploads) == 1:
            raise huggingface_hub.utils.httpx.ReadTimeout("timed out")
        assert repo_id == "me/mine"

    created = huggingface_hub.RepoUrl("https://huggingface.co/me/mine")
    monkeypatch.setattr(huggingface_hub, "create_repo", lambda *_, **__: created)
    monkeypatch.setattr(huggingface_hub, "upload_folder", upload_folder)
    with pytest.raises(InputError, match="cannot upload to me/mine"):
        convert(source, tmp_path / "out", upload_repo="mine")
    convert(source, tmp_path / "out", upload_repo="mine")
    assert uploads[1] == contents(convert(source, tmp_path / "plain")) | {"notes.md": b""}


def test_every_flag_of_mlx_lm_is_known(capsys):
    from mlx_lm.convert import configure_parser

    for action in configure_parser()._actions[1:]:
        value = [] if action.nargs == 0 else [str(next(iter(action.choices or [4])))]
        for flag in action.option_strings:
            named = [] if action.dest == "hf_path" else ["--hf-path", __file__]
            value = [__file__] if action.dest == "hf_path" else value
            assert main(["convert", *named, flag, *value]) == 1  # ours, not argparse's exit
            assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.slow
def test_convert_py_runs_from_any_folder_and_shows_plan_and_progress(release, tmp_path):
    script = Path(__file__).parents[2] / "convert.py"
    command = [sys.executable, script, "--hf-path", release("mxfp8"), "--mlx-path", "out", "-q"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Read per token" in result.stdout
    assert "kB" in result.stderr
    assert load(tmp_path / "out").lm_head.bits == 4


@pytest.mark.parametrize(("layout", "drafter"), [("fp4", "dspark"), ("mxfp8", "mtp")])
def test_a_recipe_can_leave_the_drafter_out(release, tmp_path, layout, drafter):
    (recipe := tmp_path / "recipe.toml").write_text("version = 1\ndrafter = false")
    plan = mlx_hyds.convert(release(layout, drafter), tmp_path / "out", recipe=recipe, quiet=True)
    assert "drafter = false" in (tmp_path / "out" / "README.md").read_text()
    without, whole = load(tmp_path / "out"), load(release(layout, drafter))
    assert without.drafter is None and whole.drafter and plan.drafter is None
    assert mx.array_equal(without(mx.array([[1, 2]])), whole(mx.array([[1, 2]])))
