"""A thinking budget closes the reasoning, whatever else the engine is doing."""

import mlx_lm
import pytest

from devtools.engines import Client, run
from mlx_hyds.chat.parser import ReplyAssembler
from mlx_hyds.chat.prompt import chat_prompt
from mlx_hyds.chat.request import ChatRequest
from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.engine.options import Penalties, Sampling
from mlx_hyds.engine.scheduler import Scheduler
from mlx_hyds.engine.thinking import MAX_OVERRUN, ThinkingBudget
from mlx_hyds.tools.conversation import Conversation, Engine
from mlx_hyds.tools.demo import SAMPLES, WEATHER_TOOL
from tests.chat.replies import summary, written

QUESTION = "What is the weather in Cairo?"
VERDICT = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
VERDICT |= {"type": "object", "additionalProperties": False}


@pytest.fixture(scope="module", params=["deepseek_v4", "hy_v4"])
def loaded(request):
    return mlx_lm.load(str(SAMPLES / request.param))


def prompt_of(tokenizer, **options):
    request = ChatRequest([{"role": "user", "content": QUESTION}], [WEATHER_TOOL], **options)
    return chat_prompt(tokenizer, request, limit=4096)


def encoded(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.slow
@pytest.mark.parametrize("loaded", ["deepseek_v4"], indirect=True)
def test_the_reply_is_the_same_alone_and_in_a_batch_with_drafts(loaded, monkeypatch):
    model, tokenizer = loaded
    (end,) = encoded(tokenizer, tokenizer.markup.think_end)
    cases = [(0, None), (1, VERDICT), (4, None), (5, VERDICT)]

    def submit(scheduler, budget, schema):
        prompt = prompt_of(tokenizer, response_format=schema)
        options = {"tokenizer": tokenizer, "grammar": prompt.grammar, "thinking_budget": budget}
        endless = Penalties({end: -100})
        return Client(scheduler, prompt.tokens, 9, Sampling(0.5), penalties=endless, **options)

    scheduler, alone = Scheduler(model, MemoryBudget.measure(model)), []
    monkeypatch.setattr(model, "draft_depth", 0)
    for case in cases:
        alone.append(submit(scheduler, *case))
        run(scheduler)
    assert [client.reply.index(end) for client in alone] == [budget for budget, _ in cases]

    monkeypatch.setattr(model, "draft_depth", 3)
    for rows in (slice(0, None, 2), slice(1, None, 2)):  # without grammars, and with them
        scheduler = Scheduler(model, MemoryBudget.measure(model))
        together = [submit(scheduler, *case) for case in cases[rows]]
        run(scheduler)
        assert [client.reply for client in together] == [client.reply for client in alone[rows]]
        assert any(client.statistics.drafts.rounds for client in together)


@pytest.mark.slow
@pytest.mark.parametrize("loaded", ["hy_v4"], indirect=True)
def test_a_conversation_answers_after_its_budget_and_keeps_its_cache(loaded, tmp_path):
    engine = Engine.from_model(*loaded)
    chat = Conversation(engine, tools=[WEATHER_TOOL], tool_choice="required", temp=0)
    for budget in (0, 2):
        chat.messages, chat.thinking_budget, chat.max_tokens = [], budget, 80
        first = chat.send(QUESTION)
        kept = encoded(engine.tokenizer, "I ask the tool")[:budget]
        assert first.reasoning == engine.tokenizer.decode(kept)
        chat.add_tool_result(first.tool_calls[0]["id"], "sunny")
        chat.max_tokens, before = 1, first.statistics.prompt_tokens + first.statistics.reply_tokens
        assert chat.send().statistics.reused_tokens >= before - 1
    chat.save(tmp_path / "chat", with_cache=False)
    other = Conversation(engine)
    other.resume(tmp_path / "chat")
    assert other.thinking_budget == 2
    engine.close()


@pytest.mark.parametrize("effort", ["none", "low"])
def test_the_model_cannot_open_a_reasoning_of_its_own(loaded, effort):
    model, tokenizer = loaded
    start, end = encoded(tokenizer, tokenizer.markup.think_start + tokenizer.markup.think_end)
    request = ChatRequest([{"role": "user", "content": "Hi"}], effort=effort, thinking_budget=0)
    prompt = chat_prompt(tokenizer, request, limit=4096)
    scheduler = Scheduler(model, MemoryBudget.measure(model))
    options = {"tokenizer": tokenizer, "thinking_budget": prompt.thinking_budget}
    client = Client(scheduler, prompt.tokens, 2, penalties=Penalties({start: 100}), **options)
    run(scheduler)
    assert (start in client.reply, end in client.reply) == (False, effort == "low")


def test_a_character_is_finished_first_but_not_waited_for_without_end(loaded):
    tokenizer = loaded[1]
    first, *rest = encoded(tokenizer, "\U0001f9ec")
    budget = ThinkingBudget(tokenizer, 1, prompt_of(tokenizer).tokens)

    def closes_after(*drafts):
        return budget.narrowed(None, drafts, len(tokenizer.get_vocab())) is not None

    assert [closes_after(), closes_after(first), closes_after(first, *rest)] == [False, False, True]
    assert closes_after(*[first] * (1 + MAX_OVERRUN))
    assert not closes_after(budget.end, first, *rest)


@pytest.mark.parametrize("drafted", [0, 3])
@pytest.mark.parametrize(
    ("text", "binds"),
    [("Say `{}` then", True), ("`{0}` or `{0}` then", True), ("`a`{}`b`", False), ("`{}b", False)],
)
def test_a_closing_tag_ends_the_count_unless_the_parser_takes_it_as_quoted(
    loaded, text, binds, drafted
):
    tokenizer = loaded[1]
    reply = encoded(tokenizer, text.format(tokenizer.markup.think_end))
    prompt = prompt_of(tokenizer, thinking_budget=len(reply))
    budget, parsed = ThinkingBudget(tokenizer, len(reply), prompt.tokens), prompt.parser()
    for token in reply[: len(reply) - drafted]:
        budget.add(token)
    mask = budget.narrowed(None, reply[len(reply) - drafted :], len(tokenizer.get_vocab()))
    events = [event for token in reply for event in parsed.feed(tokenizer.decode([token]), token)]
    assert (mask is not None) == binds == (not summary(events + parsed.finish())[1])


def test_the_answer_begins_wherever_the_budget_cuts_the_reasoning(loaded):
    tokenizer = loaded[1]
    call = written(tokenizer, [{"name": "get_weather", "arguments": {"city": "Oslo"}}])
    reasoning = encoded(tokenizer, f"Try `a` or\n```\nb\n```\n{call}")
    for answer, content, calls in [("`b` it is", "`b` it is", 0), ("", "", 0), (call, "", 1)]:
        for budget in range(len(reasoning) + 1):
            reply = ReplyAssembler(prompt_of(tokenizer, thinking_budget=budget).parser())
            rest = encoded(tokenizer, tokenizer.markup.think_end + answer)
            for token in reasoning[:budget] + rest:
                reply.feed(tokenizer.decode([token]), token)
            reply.finish(cut_off=False)
            assert reply.text("reasoning") == tokenizer.decode(reasoning[:budget])
            assert (reply.text("content"), len(reply.calls())) == (content, calls)
