"""What version 0.2.0 stored still opens.

`version_2/` was written by commit 4eaf6b0. The conversations and prompt caches are like version
1's, and come from its models. `trellis/` is a calibrated conversion of a random model, with its
statistics and, in its card, its recipe. `trellis_logits.npy` ends what it gave for `TOKENS`.
"""

import re
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.models.cache import load_prompt_cache

import mlx_hyds
from devtools.releases import load
from devtools.tiny import CONFIGS, relative_error
from mlx_hyds.converter.calibrate.statistics import CalibrationStatistics
from mlx_hyds.errors import InputError
from mlx_hyds.tools.conversation import Engine

MODELS, STORED = (Path(__file__).with_name(f"version_{number}") for number in (1, 2))
QUESTION = [{"role": "user", "content": "What is 3 plus 4?"}]
TOKENS = mx.arange(3, 320, 16)[None]


@pytest.mark.parametrize("folder", ["deepseek_v4", "hy_v4", "hy_v4/adapter"])
def test_a_prompt_cache_gives_the_logits_of_its_prompt(folder):
    model_type, _, adapted = folder.partition("/")
    adapter = str(STORED / folder) if adapted else None
    model, tokenizer = mlx_lm.load(str(MODELS / model_type / "model"), adapter_path=adapter)
    prompt = mx.array([tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)])

    def resumed():
        return model(prompt[:, -1:], load_prompt_cache(str(STORED / folder / "prompt.safetensors")))

    model(prompt[:, :-1], fresh := model.make_cache())
    assert relative_error(resumed(), model(prompt[:, -1:], fresh)) < 2**-7  # in bfloat16
    model.model.norm.weight += 1
    with pytest.raises(InputError, match="another model"):
        resumed()


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_conversation_resumes_with_its_cache(model_type):
    chat = mlx_hyds.Conversation(Engine(MODELS / model_type / "model"))
    assert chat.resume(STORED / model_type / "chat.json") is None
    reply = chat.send("What is my name?")
    assert reply.content == "Your name is Ada." and reply.statistics.reused_tokens >= 8


@pytest.mark.parametrize("model_type", CONFIGS)
def test_trellis_weights_give_the_logits_that_they_gave(model_type):
    logits = load(STORED / model_type / "trellis")(TOKENS)[0, -2:]
    expected = mx.array(np.load(STORED / model_type / "trellis_logits.npy"))
    assert relative_error(logits, expected) < 1e-4


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_recipe_and_statistics_make_the_same_formats_again(model_type, tmp_path):
    folder, recipe = STORED / model_type / "trellis", tmp_path / "recipe.toml"
    recipe.write_text(re.search(r"```toml(.*?)```", (folder / "README.md").read_text(), re.S)[1])
    mlx_hyds.convert(folder, tmp_path / "plain", dequantize=True, quiet=True)
    options = {"recipe": recipe, "calibration": folder, "quiet": True}
    mlx_hyds.convert(tmp_path / "plain", tmp_path / "again", **options)

    def formats(folder):
        (shard,) = folder.glob("*.safetensors")
        return {name: (x.shape, x.dtype) for name, x in mx.load(str(shard)).items()}

    assert formats(tmp_path / "again") == formats(folder)
    statistics, _ = CalibrationStatistics.load(folder / "calibration.npz")
    card = re.search("Calibrated on.*", (folder / "README.md").read_text())[0]
    assert re.findall(r"\d+", statistics.coverage()) == re.findall(r"\d+", card)
