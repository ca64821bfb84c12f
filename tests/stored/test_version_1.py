"""What the first release stored still opens, and the programs of its manual still run.

`version_1/` was written by commit ab8792d: each sample converted, a conversation of one turn, and
a prompt cache of all but the last token of `QUESTION`.
"""

import os
import shutil
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.models.cache import load_prompt_cache

import mlx_hyds
from devtools.tiny import CONFIGS
from mlx_hyds import Conversation
from mlx_hyds.errors import InputError
from mlx_hyds.tools.compare import compare
from mlx_hyds.tools.conversation import Engine
from mlx_hyds.tools.demo import SAMPLES, WEATHER_TOOL
from mlx_hyds.tools.inspection import inspect

STORED = Path(__file__).with_name("version_1")
QUESTION = [{"role": "user", "content": "What is 3 plus 4?"}]


@pytest.fixture(scope="module", params=CONFIGS)
def stored(request, tmp_path_factory):
    """A conversation's cache names the times of its model's files, which git does not keep."""
    folder = shutil.copytree(STORED / request.param, tmp_path_factory.mktemp("v1") / request.param)
    for file in (folder / "model").iterdir():
        os.utime(file, ns=(0, 0))
    return folder


@pytest.fixture(scope="module")
def engine(stored):
    return Engine(stored / "model", adapter_path=None, kv_bits=None)


def test_a_checkpoint_and_a_prompt_cache_under_stock_mlx_lm(stored):
    model, tokenizer = mlx_lm.load(str(stored / "model"))
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    cache = load_prompt_cache(str(stored / "prompt.safetensors"))
    assert mlx_lm.generate(model, tokenizer, prompt[-1:], prompt_cache=cache).endswith("It is 7.")
    stats = model.drafting.take_stats()
    assert 0 <= stats.acceptance <= 1 <= stats.tokens_per_pass

    model.replays = None
    seen = inspect(model, mx.array([prompt]))
    assert seen.hidden_states[2].shape[:2] == seen.layers[2].router_logits.shape[:2]

    model.model.norm.weight = model.model.norm.weight + 1  # all that format 1 knows a model by
    with pytest.raises(InputError, match="another model"):
        model(mx.array([prompt[-1:]]), load_prompt_cache(str(stored / "prompt.safetensors")))


def test_a_conversation_resumes_with_its_cache_and_can_be_saved_over(stored, engine):
    chat = Conversation(engine)
    assert chat.resume(stored / "chat.json") is None
    assert chat.messages[-1]["content"] == "Welcome, Ada!"
    reply = chat.send("What is my name?")
    assert reply.content == "Your name is Ada." and reply.statistics.reused_tokens >= 8
    chat.save(stored / "chat.json")
    assert chat.resume(stored / "chat.json") is None and len(chat.messages) == 4


def test_the_manual_s_chat(engine):
    chat = Conversation(engine, tools=[WEATHER_TOOL], effort="low", temp=0)
    reply = chat.send("What is the weather in Oslo?")
    while reply.tool_calls:
        for call in reply.tool_calls:
            weather = {"get_weather": lambda city: "windy"}[call["name"]](**call["arguments"])
            chat.add_tool_result(call["id"], str(weather))
        reply = chat.send()
    assert reply.content == "It is windy in Oslo." and reply.statistics.finish_reason == "stop"
    assert chat.undo() == "What is the weather in Oslo?"
    pieces = list(chat.stream("What is 2 plus 2?"))
    assert "".join(text for kind, text in pieces if kind == "content") == "It is 4."


def test_the_manual_s_convert_and_compare(tmp_path):
    mlx_hyds.convert(SAMPLES / "hy_v4", tmp_path / "out", fit=128)
    (tmp_path / "text").write_text("What is 3 plus 4? It is 7. My name is Ada. " * 60)
    source, text = SAMPLES / "hy_v4", tmp_path / "text"
    assert compare(source, STORED / "hy_v4" / "model", text, tokens=256).all.kl.value < 1e-6
