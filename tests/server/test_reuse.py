"""What agents do in mid-chat leaves the start of the prompt as it was. All the words are ours."""

from unittest import mock

import numpy as np
import pytest

from mlx_hyds.chat.grammar import Matcher
from mlx_hyds.chat.prompt import QUESTION_MARGIN
from mlx_hyds.engine.events import Request
from mlx_hyds.engine.generation import Generation
from mlx_hyds.engine.prefix_cache import shared_length
from mlx_hyds.tools.demo import SAMPLES
from tests.server.scripted import ScriptedEngine
from tests.server.serving import call_markup, serving, user

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}}
SEARCH, MAIL = ({"name": name, "input_schema": SCHEMA} for name in ("search", "mail"))
DEFERRED = MAIL | {"defer_loading": True}
FOUND = [{"type": "tool_reference", "tool_name": "mail"}]
SEARCHED = [
    *user("Hi"),
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search"}]},
    *user([{"type": "tool_result", "tool_use_id": "1", "content": FOUND}]),
]
CLIENT_SEARCH = {"type": "tool_search", "execution": "client"}
SEND = {"type": "function", "name": "mail", "parameters": SCHEMA}
LATE_SEND = SEND | {"defer_loading": True}
SEARCH_ITEMS = [
    *user("Hi"),
    {"type": "tool_search_call", "call_id": "1", "arguments": {}},
    {"type": "tool_search_output", "call_id": "1", "tools": [LATE_SEND]},
]


@pytest.fixture(scope="module", params=["deepseek_v4", "hy_v4"])
def either(request):
    folder = SAMPLES / request.param
    with serving(folder, engine=ScriptedEngine(folder)) as served:
        yield served


def prompt(served, path, **body):
    response = served.post(path, body)
    assert response.status_code == 200, response.text
    return served.engine.prompt


def assert_adds_mail(before, after):
    assert after.startswith(before) and "mail" not in before
    assert after.count('<tools>\n{"name": "mail", "description": "", "parameters": {"type"') == 1
    assert "defer_loading" not in after


@pytest.mark.parametrize("at_first", [[SEARCH], [DEFERRED, SEARCH]])
def test_a_deferred_tool_costs_only_its_own_tokens(either, at_first):
    before = prompt(either, MESSAGES, messages=SEARCHED[:1], tools=at_first)
    assert_adds_mail(before, prompt(either, MESSAGES, messages=SEARCHED, tools=[DEFERRED, SEARCH]))


@pytest.mark.parametrize("tools", [[CLIENT_SEARCH], [LATE_SEND, CLIENT_SEARCH]])
@pytest.mark.parametrize(
    "items",
    [
        SEARCH_ITEMS,
        [
            *user("Hi"),
            {"role": "assistant", "content": "So"},
            {"type": "additional_tools", "tools": [SEND]},
        ],
    ],
)
def test_so_does_one_that_an_item_brings(either, tools, items):
    before = prompt(either, RESPONSES, input=items[:1], tools=tools)
    assert_adds_mail(before, prompt(either, RESPONSES, input=items, tools=tools))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (MESSAGES, {"tools": [DEFERRED]}),
        (MESSAGES, {"tools": [SEARCH, DEFERRED], "tool_choice": {"type": "tool", "name": "mail"}}),
        (RESPONSES, {"tools": [LATE_SEND, {"type": "tool_search"}, SEND | {"name": "other"}]}),
    ],
)
def test_a_deferred_tool_that_no_search_can_find_is_listed(either, path, body):
    body = body | {"messages" if path == MESSAGES else "input": user("Hi")}
    assert '"name": "mail"' in prompt(either, path, **body)


def test_a_found_tool_is_held_to_its_schema(either):
    items = [*SEARCH_ITEMS[:2], SEARCH_ITEMS[2] | {"tools": [LATE_SEND | {"strict": True}]}]
    prompt(either, RESPONSES, input=items, tools=[CLIENT_SEARCH])
    assert "mail" in either.engine.request.grammar


@pytest.mark.parametrize(
    ("path", "body", "none"),
    [
        (CHAT, {"messages": user("Hi"), "tools": [{"name": "mail"}], "thinking": False}, "none"),
        (MESSAGES, {"messages": user("Hi"), "tools": [MAIL]}, {"type": "none"}),
        (RESPONSES, {"input": "Hi", "tools": [SEND], "reasoning": {"effort": "none"}}, "none"),
    ],
)
def test_forbidding_calls_changes_no_token_and_allows_no_call(either, path, body, none):
    assert prompt(either, path, **body) == prompt(either, path, **body, tool_choice=none)
    tokenizer = either.engine.tokenizer
    matcher = Matcher(tokenizer, either.engine.request.grammar)
    prose = tokenizer.encode("Done.\n\n<summary>", add_special_tokens=False)
    assert matcher.accepts([*prose, tokenizer.eos_token_id]) == len(prose) + 1
    call = tokenizer.encode(tokenizer.markup.calls_start, add_special_tokens=False)
    assert matcher.accepts(call) < len(call)


def test_a_summary_that_is_asked_for_without_the_tools_keeps_them_and_makes_no_call(served):
    before = prompt(served, RESPONSES, input=SEARCH_ITEMS, tools=[CLIENT_SEARCH])
    served.engine.say("</think>", call_markup("mail"))
    summarize = [*SEARCH_ITEMS, {"role": "assistant", "content": "So"}, *user("Sum up.")]
    response = served.openai.responses.create(model="any", input=summarize)
    assert served.engine.prompt.startswith(before)
    assert [item.type for item in response.output] == ["message"]
    another_chat = [*user("Hello"), *summarize[1:]]
    assert '"name": "tool_search"' not in prompt(served, RESPONSES, input=another_chat)


@pytest.mark.parametrize("sample", ["deepseek_v4"], indirect=True)
def test_a_new_chat_reads_neither_the_system_text_nor_the_agents_notes_again(sample):
    def ask(*texts):
        messages = user([{"type": "text", "text": text} for text in texts])
        body = {"system": "Be brief. " * 20, "tools": [MAIL], "messages": messages, "max_tokens": 1}
        with mock.patch.object(sample.engine, "submit", wraps=sample.engine.submit) as submit:
            usage = sample.post(MESSAGES, body).json()["usage"]
        return np.array(submit.call_args.args[0].tokens), usage["cache_read_input_tokens"]

    notes = "It is noon. " * 10
    first, _ = ask(notes, "Why? " * 12)
    for texts in ([notes, "How? " * 12], ["Zero " * 12]):
        tokens, reused = ask(*texts)
        assert reused == shared_length(first, tokens) > 200


def test_a_reply_asks_for_a_resume_point_where_its_calls_begin(either):
    tokenizer = either.engine.tokenizer
    generation = Generation(Request([5], max_tokens=999, seed=0), tokenizer, lambda _: None)
    generation.admitted = 0.0
    for text, wanted in [("So be it. " * 20, False), (tokenizer.markup.calls_start, True)]:
        for token in tokenizer.encode(text, add_special_tokens=False):
            generation.add(token)
        assert generation.wants_resume_point == wanted


@pytest.mark.parametrize("question", ["hi", "It is", " Why? "])
def test_a_question_is_not_mistaken_for_the_same_words_in_the_notes_around_it(either, question):
    notes = "It is high noon. " * 5
    parts = [{"type": "text", "text": text} for text in (notes, question)]
    messages = [*user(parts), {"role": "system", "content": notes}]
    prompt(either, MESSAGES, system=notes, messages=messages, thinking={"type": "adaptive"})
    request = either.engine.request
    start = request.branches[-1] - QUESTION_MARGIN
    before = either.engine.tokenizer.decode(request.tokens[:start])
    assert before.count(notes.strip()) == 2 and before.rstrip().endswith("noon.")
