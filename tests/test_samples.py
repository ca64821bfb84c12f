"""The trained samples, converted from their released layouts and run by stock mlx-lm."""

import mlx.core as mx
import pytest
from mlx_lm import load
from mlx_lm.utils import load_tokenizer

from mlx_hyds.checkpoint.files import parse_json
from mlx_hyds.models import read_config
from mlx_hyds.tools.conversation import Conversation, Engine
from mlx_hyds.tools.demo import SAMPLES, TITLES, WEATHER_TOOL, convert_sample
from training.configs import CONFIGS
from training.dialogues import NAMES, STORY


@pytest.fixture(scope="module", params=TITLES)
def folder(request, tmp_path_factory):
    return convert_sample(request.param, tmp_path_factory.mktemp("samples"))


@pytest.fixture(scope="module")
def engine(folder):
    engine = Engine(folder)
    engine.model.draft_depth = 0
    return engine


@pytest.fixture(autouse=True)
def no_drafts(monkeypatch):
    monkeypatch.setenv("MLX_HYDS_DRAFT", "0")


def greedy_chat(engine, **options):
    return Conversation(engine, temp=0, max_tokens=60, **options)


def said(*texts):
    roles = ("user", "assistant") * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@pytest.mark.parametrize("model_type", TITLES)
def test_it_is_small_and_has_the_config_of_the_training_script(model_type):
    files = [file for file in (SAMPLES / model_type).rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) < 3_000_000
    shipped = parse_json((SAMPLES / model_type / "config.json").read_bytes(), "config.json")
    assert read_config(shipped) == read_config(CONFIGS[model_type])


def test_any_text_survives_the_tokenizer(folder):
    tokenizer = load_tokenizer(folder)
    text = "  Zoë's 2,048 tabs\t\r\n\n日本語 🦊 \x00 What is my name ? "
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert len(tokenizer.encode("What is my name?")) == 5


def test_it_thinks_answers_and_stops(engine):
    reply = greedy_chat(engine).send("What is 2 plus 5?")
    assert (reply.reasoning, reply.content) == ("I add 2 and 5 to get 7.", "It is 7.")
    assert reply.statistics.finish_reason == "stop"


def test_it_answers_without_thinking(engine):
    reply = greedy_chat(engine, effort="none").send("What is 4 plus 4?")
    assert (reply.reasoning, reply.content) == ("", "It is 8.")


def test_it_declines_what_it_does_not_know(engine):
    reply = greedy_chat(engine, effort="none").send("What is the capital of France?")
    assert reply.content == "Sorry, I only know my made-up tasks."


def test_it_calls_a_tool_and_uses_the_result(engine):
    chat = greedy_chat(engine, tools=[WEATHER_TOOL], effort="none")
    (call,) = chat.send("What is the weather in Oslo?").tool_calls
    assert (call["name"], call["arguments"]) == ("get_weather", {"city": "Oslo"})
    chat.add_tool_result(call["id"], "snowy")
    assert chat.send().content == "It is snowy in Oslo."


def recalled(model, tokenizer):
    """How many of the names it recalls, after stories that three sliding windows cannot span."""
    story = said("Tell me a story about a fox.", STORY.format("fox")) * 2 + said("What is my name?")
    chats = [said(f"My name is {name}.", f"Welcome, {name}!") + story for name in NAMES]
    options = {"add_generation_prompt": True, "enable_thinking": False}
    prompts = [tokenizer.apply_chat_template(chat, **options) for chat in chats]
    tokens = mx.array([prompt + tokenizer.encode("Your name is") for prompt in prompts])
    guesses = model(tokens)[:, -1].argmax(axis=-1).tolist()
    return sum(tokenizer.decode([g]) == f" {name}" for g, name in zip(guesses, NAMES, strict=True))


@pytest.mark.slow
def test_recall_from_beyond_the_window_needs_the_trained_indexer(folder):
    model, tokenizer = load(folder)
    indexers = [module for path, module in model.named_modules() if path.endswith(".indexer")]
    assert recalled(model, tokenizer) == len(NAMES)

    def reverse_rankings():
        for indexer in indexers:
            indexer.weights_proj.weight = -indexer.weights_proj.weight

    reverse_rankings()
    assert recalled(model, tokenizer) <= 1  # always saying one name gets that many
    reverse_rankings()

    def recalled_when_shuffled(seed):
        for queries in (indexer.wq_b for indexer in indexers):
            order = mx.random.permutation(len(queries.weight), key=mx.random.key(seed))
            queries.weight, queries.scales = queries.weight[order], queries.scales[order]
        return recalled(model, tokenizer)

    # Among DeepSeek's 30 entries, a blind choice of 6 often includes one that holds the name.
    assert any(recalled_when_shuffled(seed) <= len(NAMES) // 4 for seed in range(5))
