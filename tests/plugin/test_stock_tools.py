"""Every stock mlx-lm command, in a process of its own that never imports our package."""

import json
import math
import os
import re
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_map, tree_unflatten
from mlx_lm import generate, load
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_hyds
from devtools.releases import LAYOUTS, read_checkpoint, small_release
from devtools.stand_ins import write_chat_files
from devtools.tiny import random_tokens, relative_error

GREEDY = ["--max-tokens", "12", "--temp", "0"]
PROMPT = "The quick brown fox jumps over the lazy dog"
pytestmark = pytest.mark.slow
# For commands that only call the model, as `generate` does for both.
one_model = pytest.mark.parametrize("release", ["fp4"], indirect=True)


def stock(tool, *args, typed=None):
    command = [sys.executable, "-m", "mlx_lm", tool, *map(str, args)]
    # On a CPU, mx.compile spends most of a minute in the C++ compiler for one training step.
    env = os.environ | {"MLX_DISABLE_COMPILE": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, input=typed, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def reply(folder, prompt=PROMPT, **options):
    """What the Python interface says to a prompt without a template, as the command prints it."""
    return generate(*load(str(folder), **options), prompt, max_tokens=12) + "\n"


def loss(folder, **options):
    model, tokenizer = load(str(folder), **options)
    tokens = mx.array([tokenizer.encode(PROMPT + " and runs away")])
    return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).mean().item()


def stock_reply(folder, *args, prompt=PROMPT):
    plain = ["--ignore-chat-template", "--verbose", "false"]
    return stock("generate", "--model", folder, "--prompt", prompt, *plain, *GREEDY, *args)


def write_release(folder, layout, **changes):
    write_chat_files(small_release(folder, layout, drafter="mtp", **changes), LAYOUTS[layout])
    return folder


@pytest.fixture(scope="module", params=["fp4", "mxfp8"])
def release(request, tmp_path_factory):
    return write_release(tmp_path_factory.mktemp("release"), request.param)


@pytest.fixture(scope="module")
def folder(release, tmp_path_factory):
    converted = tmp_path_factory.mktemp("converted") / "model"
    mlx_hyds.convert(release, converted, dtype="float32", quiet=True)
    return converted


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for split in ("train", "valid"):
        lines = [json.dumps({"text": PROMPT + " and runs away" * n}) for n in range(1, 5)]
        (folder / f"{split}.jsonl").write_text("\n".join(lines))
    return folder


def test_generate_with_a_draft_model(folder):
    assert stock_reply(folder, "--draft-model", folder) == reply(folder)


def test_cache_prompt_then_generate(folder, tmp_path):
    cache, start = tmp_path / "cache.safetensors", PROMPT[:30]
    stock("cache_prompt", "--model", folder, "--prompt", start, "--prompt-cache-file", cache)
    model, tokenizer = load(str(folder))
    whole = tokenizer.apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True
    )
    resumed = stock(
        "generate", "--prompt-cache-file", cache, "--prompt", PROMPT[30:], "--verbose=f", *GREEDY
    )
    assert resumed == generate(model, tokenizer, whole, max_tokens=12) + "\n"


def test_generate_with_kv_bits(folder):
    packed = ["--kv-bits", 2, "--kv-group-size", 32, "--quantized-kv-start", 0]
    assert stock_reply(folder, *packed) not in ("\n", reply(folder))


@one_model
def test_chat(folder):
    model, tokenizer = load(str(folder))
    first = tokenizer.apply_chat_template(
        [{"role": "user", "content": "hello"}], add_generation_prompt=True
    )
    printed = stock("chat", "--model", folder, *GREEDY, typed="hello\nagain\nq\n")
    assert generate(model, tokenizer, first, max_tokens=12).strip()[:4] in printed


@one_model
def test_benchmark(folder):
    printed = stock("benchmark", "--model", folder, "-p", 40, "-g", 4, "-b", 2, "-n", 1)
    assert float(re.findall(r"generation_tps=([\d.]+)", printed)[-1]) > 0


@one_model
def test_perplexity(folder, data):
    sizes = ["--sequence-length", 32, "--num-samples", 4]
    printed = stock("perplexity", "--model", folder, "--data-path", data, *sizes)
    perplexity = float(re.search(r"Perplexity: ([\d.]+)", printed)[1])
    assert math.log(perplexity) == pytest.approx(loss(folder), abs=0.4)  # on much the same text


@pytest.fixture(scope="module")
def adapter(folder, data, tmp_path_factory):
    path = tmp_path_factory.mktemp("adapter")
    stock(
        "lora",
        *("--model", folder, "--data", data, "--adapter-path", path, "--train"),
        *("--iters", 5, "--num-layers", 3, "--batch-size", 1, "--learning-rate", 2e-3),
        *("--val-batches", 1, "--grad-checkpoint"),
    )
    return str(path)


def test_lora_lowers_the_loss(folder, adapter):
    assert loss(folder, adapter_path=adapter) < 0.9 * loss(folder)


def test_the_training_step_can_be_traced(folder):
    model = load(str(folder))[0]
    model.freeze()
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    step = mx.compile(nn.value_and_grad(model.train(), lambda tokens: model(tokens).mean()))
    _, gradients = step(random_tokens(20))
    assert tree_map(lambda x: x.shape, gradients) == tree_map(
        lambda x: x.shape, model.trainable_parameters()
    )


def test_an_adapter_changes_generation_on_the_kernels_too(folder, adapter, request):
    tuned = reply(folder, adapter_path=adapter)
    assert tuned != reply(folder)
    metal = request.getfixturevalue("metal")
    assert reply(folder, adapter_path=adapter) == tuned
    assert metal.launches


@pytest.mark.parametrize("flags", [[], ["--dequantize"]])
def test_fuse(folder, adapter, flags, tmp_path):
    fused, tokens = tmp_path / "fused", random_tokens(10)
    stock("fuse", "--model", folder, "--adapter-path", adapter, "--save-path", fused, *flags)
    # mlx-lm rounds as it fuses, so the expected model is fused too, but never saved or loaded.
    model = load(str(folder), adapter_path=adapter)[0]
    layers = [
        (name, m.fuse(bool(flags))) for name, m in model.named_modules() if hasattr(m, "fuse")
    ]
    model.update_modules(tree_unflatten(layers))
    assert relative_error(load(str(fused))[0](tokens), model(tokens)) < 1e-4
    assert loss(fused) < 0.95 * loss(folder)


@pytest.mark.parametrize("layout", ["fp4", "mxfp8"])
def test_convert(layout, tmp_path):
    """Every expert is chosen, or a choice that the rounding flips would decide."""
    release = write_release(tmp_path / "release", layout, num_experts_per_tok=8)
    converted = tmp_path / "converted"
    stock("convert", "--hf-path", release, "--mlx-path", converted, "-q", "--q-bits", 8)
    _, weights = read_checkpoint(converted)
    assert "lm_head.scales" in weights
    routers = [name for name in weights if name.endswith("e_score_correction_bias")]
    assert {weights[name].dtype for name in routers} == {mx.float32}
    tokens = random_tokens(1)
    assert relative_error(load(str(converted))[0](tokens), load(str(release))[0](tokens)) < 0.1
