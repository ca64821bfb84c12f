"""Whatever a request holds is followed, or refused by name, or known to change nothing."""

import json
import logging

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types import completion_create_params as text_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from mlx_hyds.errors import InputError
from mlx_hyds.server.app import FORMATS
from mlx_hyds.server.fields import BUDGETS, INERT, REFUSED
from mlx_hyds.server.item_store import ItemStore
from mlx_hyds.server.wire import _names_read
from tests.server.serving import call_markup, serving, user

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
TEXT = "/v1/completions"
HI = user("Hi")
LEAST = {CHAT: {"messages": HI}, MESSAGES: {"messages": HI}, RESPONSES: {"input": HI}}
LEAST[TEXT] = {"prompt": "Hi"}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}}
FORMAT = {"type": "json_schema", "name": "verdict", "schema": SCHEMA}
RUN, LOOK = ({"name": name, "input_schema": SCHEMA} for name in ("run", "look"))
FUNCTION = {"type": "function", "name": "run"}
CHAT_CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "run"}}]}
SPACES = {"tools": [FUNCTION, {"type": "namespace", "name": "git", "tools": [FUNCTION]}]}
THINK = {"thinking": {"type": "adaptive"}}


def submitted(served, path, fields):
    response = served.post(path, LEAST[path] | fields)
    assert response.status_code == 200, response.text
    return served.engine.request


def system(*blocks, **fields):
    return {"role": "system", "content": list(blocks), **fields}


def thought(text):
    blocks = [{"type": "thinking", "thinking": text}, {"type": "text", "text": "Yes."}]
    return [*HI, {"role": "assistant", "content": blocks}]


def edit(kind="clear_thinking_20251015", **fields):
    return {"context_management": {"edits": [{"type": kind, **fields}]}}


@pytest.mark.parametrize(
    ("path", "params"),
    [
        (CHAT, chat_params.CompletionCreateParamsBase),
        (TEXT, text_params.CompletionCreateParamsBase),
        (RESPONSES, ResponseCreateParamsBase),
        (MESSAGES, MessageCreateParamsBase),
    ],
)
def test_every_field_of_the_sdks_has_been_thought_of(path, params):
    assert not params.__annotations__.keys() - _names_read(FORMATS[path][0]) - INERT - set(REFUSED)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_every_spelling_of_a_budget_turns_thinking_on_and_reaches_the_engine(served, path):
    spellings = [
        *({name: 1} for name in BUDGETS),
        dict.fromkeys(BUDGETS, 1),
        {"thinking": {"type": "enabled", "budget_tokens": 1}},
        {"reasoning": {"max_tokens": 1}, "thinking_budget": 7},
        {"chat_template_kwargs": {"thinking_budget": 1}},
    ]
    assert {submitted(served, path, each).thinking_budget for each in spellings} == {1}
    for given, taken in [(0, 0), (-1, None)]:
        assert submitted(served, path, THINK | {"thinking_budget": given}).thinking_budget == taken
    off = {"thinking": {"type": "disabled"}, "thinking_budget": 5}
    submitted(served, path, off)
    assert served.engine.prompt.endswith("</think>")


def test_the_servers_limits_bind_clients(served):
    def tokens(server, path=CHAT, **fields):
        return submitted(server, path, THINK | fields).tokens

    low, high = (tokens(served, reasoning_effort=effort) for effort in ("low", "high"))
    options = ["--thinking-budget", "5", "--max-effort", "high"]
    with serving("folder", *options, engine=served.engine) as bound:
        for path in (CHAT, MESSAGES, RESPONSES):
            asked = (THINK | {"thinking_budget": n} for n in (None, -1, 9, 2))
            assert [submitted(bound, path, x).thinking_budget for x in asked] == [5, 5, 5, 2]
        assert tokens(bound, chat_template_kwargs={"reasoning_effort": "max"}) == high != low
        assert tokens(bound, MESSAGES, output_config={"effort": "max"}) == high
        assert tokens(bound, RESPONSES, reasoning={"effort": "xhigh"}) == high
        assert tokens(bound, reasoning_effort="low") == tokens(bound) == low


ALIKE = [
    (CHAT, {"guided_json": SCHEMA}, {"response_format": FORMAT}),
    (CHAT, {"guided_json": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}),
    (CHAT, {"structured_outputs": {"json": SCHEMA}}, {"response_format": FORMAT}),
    (CHAT, {"repeat_penalty": 1.5, "n_predict": 4}, {"repetition_penalty": 1.5, "max_tokens": 4}),
    (
        CHAT,
        {"messages": [*HI, {"role": "assistant", "content": "So", "prefix": True}]},
        {"messages": [*HI, {"role": "assistant", "content": "So"}], "continue_final_message": True},
    ),
    (
        RESPONSES,
        {"input": [*HI, {"type": "configuration_update", "reasoning": {"effort": "high"}}]},
        {"reasoning": {"effort": "high"}},
    ),
    (
        RESPONSES,
        {"input": [{"type": "configuration_update", "text": {"format": FORMAT}}, *HI]},
        {"text": {"format": FORMAT}},
    ),
    (
        RESPONSES,
        SPACES | {"tool_choice": FUNCTION | {"namespace": "git"}},
        SPACES | {"tool_choice": FUNCTION | {"name": "git__run"}},
    ),
    (RESPONSES, {"repeat_penalty": 2, "seed": 3}, {"repetition_penalty": 2, "seed": 3}),
    (RESPONSES, {"prompt_cache_options": {"prewarm": True}}, {"max_output_tokens": 0}),
    (
        MESSAGES,
        THINK | {"messages": [*HI, system(output_config={"effort": "high"})]},
        THINK | {"output_config": {"effort": "high"}},
    ),
    (MESSAGES, {"thinking": {"type": "between_tools"}}, THINK | {"thinking_budget": 0}),
]


@pytest.mark.parametrize(("path", "one", "other"), ALIKE)
def test_a_field_is_followed_as_its_usual_spelling_is(served, path, one, other):
    usual = submitted(served, path, other)
    assert submitted(served, path, one) == usual != submitted(served, path, {})


TASK = [
    {"type": "input_text", "text": "A"},
    {"type": "encrypted_content", "encrypted_content": "B"},
]
DOCUMENT = {
    "type": "document",
    "source": {"type": "text", "data": "C"},
    "title": "A",
    "context": "B",
}
ADD = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LOOK}}
REMOVE = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "look"}}
TWO_THOUGHTS = THINK | {"messages": [*thought("OLD"), *thought("NEW"), *HI]}
SUMMARY = {"role": "assistant", "content": [{"type": "compaction", "content": "NEW"}]}
OLD_ITEM = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "OLD"}]}


@pytest.mark.parametrize(
    ("path", "fields", "shown"),
    [
        (CHAT, {"verbosity": "low"}, "brief"),
        (CHAT, {"messages": [{"role": "user", "name": "Ann", "content": "Hi"}]}, "Ann:\nHi"),
        (CHAT, {"response_format": FORMAT | {"description": "A ruling"}}, "A ruling"),
        (RESPONSES, {"text": {"verbosity": "high"}}, "thorough"),
        (
            RESPONSES,
            {
                "input": [
                    {"type": "agent_message", "author": "a", "recipient": "b", "content": TASK}
                ]
            },
            "a to b:\nA\nB",
        ),
        (RESPONSES, {"input": [*HI, OLD_ITEM, *HI], "reasoning": {"context": "all_turns"}}, "OLD"),
        (
            RESPONSES,
            {
                "input": [*HI, OLD_ITEM, *HI],
                "tools": [FUNCTION | {"output_schema": {"title": "Out"}}],
                "reasoning": {"context": "current_turn"},
            },
            "Out",
        ),
        (
            RESPONSES,
            {
                "tools": [
                    {"type": "namespace", "name": "a", "description": "Mail", "tools": [FUNCTION]}
                ]
            },
            "Mail",
        ),
        (MESSAGES, {"messages": user([DOCUMENT])}, "A\nB\nC"),
        (MESSAGES, {"tools": [RUN | {"input_examples": [{"ok": True}]}]}, '[{"ok": true}]'),
        (
            MESSAGES,
            {"tools": [RUN], "messages": [*HI, system(ADD)]},
            'Hi\n\n<tools>\n{"name": "look"',
        ),
        (
            MESSAGES,
            {"tools": [RUN, LOOK | {"description": "OLD"}], "messages": [*HI, system(REMOVE)]},
            "look is gone",
        ),
        (
            MESSAGES,
            {
                "messages": [
                    m
                    for x in ("OLD", "NEW")
                    for m in (*HI, system(x, clear_at="next_user_message"))
                ]
            },
            "NEW",
        ),
        (MESSAGES, {"messages": [*user("OLD"), SUMMARY, *HI]}, "NEW"),
        (MESSAGES, TWO_THOUGHTS | edit(keep="all"), "OLD"),
        (MESSAGES, TWO_THOUGHTS | edit(keep={"type": "thinking_turns", "value": 1}), "NEW"),
    ],
)
def test_what_would_change_the_reply_reaches_the_prompt(served, path, fields, shown):
    submitted(served, path, fields)
    assert shown in served.engine.prompt
    assert "OLD" not in served.engine.prompt.replace(shown, "")


NAMED = {
    CHAT: {
        "web_search_options": {"web_search_options": {}},
        "modalities": {"modalities": ["text", "audio"]},
        "guided_regex": {"guided_regex": "a+"},
        "structured_outputs.choice": {"structured_outputs": {"choice": ["a"]}},
        "guided_json": {"guided_json": SCHEMA, "response_format": {"type": "json_object"}},
        "grammar": {"grammar": 'root ::= "a"'},
        "typical_p": {"typical_p": 0.5},
        "ignore_eos": {"ignore_eos": True},
        "add_generation_prompt": {"add_generation_prompt": False},
        "chat_template_kwargs.chat_template": {
            "chat_template_kwargs": {"chat_template": "{{ 6 }}"}
        },
        "custom": {"tools": [{"type": "custom", "custom": {"name": "patch"}}]},
        "tools in a message": {"messages": [HI[0] | {"tools": [FUNCTION]}]},
        "response_format in a message": {"messages": [HI[0] | {"response_format": SCHEMA}]},
        "audio in a message": {"messages": [*HI, {"role": "assistant", "audio": {"id": "1"}}]},
        "regex": {"response_format": {"regex": "a+"}},
        "hologram": {"messages": user([{"type": "hologram"}])},
        "thinking_budget": {"thinking_budget": -2},
    },
    TEXT: {
        "response_format": {"response_format": FORMAT},
        "thinking_budget": {"thinking_budget": 0},
    },
    RESPONSES: {
        **{kind: {"tools": [{"type": kind}]} for kind in ("apply_patch", "shell", "mcp")},
        **{
            kind: {"input": [*HI, {"type": kind}]}
            for kind in ("shell_call", "compaction", "novelty")
        },
        "configuration_update": {
            "input": [{"type": "configuration_update", "tools": {"remove": []}}]
        },
        **{
            name: {"input": [*HI, {"type": "configuration_update", **update}]}
            for name, update in {
                "reasoning.max_tokens": {"reasoning": {"max_tokens": 0}},
                "text.verbosity": {"text": {"verbosity": "low"}},
                "tool_choice": {"tool_choice": "none"},
            }.items()
        },
        "tool_calls": {"input": [*HI, CHAT_CALL]},
        "item_reference": {"input": [{"id": "item_gone"}]},
        "half?": {"input": [{"type": "half\ud83d"}]},
        "truncation": {"truncation": "auto"},
        "top_logprobs": {"top_logprobs": 2},
        "logprobs": {"include": ["message.output_text.logprobs"]},
        "max_tool_calls": {"max_tool_calls": 0},
        "reasoning.mode": {"reasoning": {"mode": "pro"}},
        "context_management": {"context_management": [{"type": "compaction"}]},
        "web_search": {"tool_choice": {"type": "web_search"}},
    },
    MESSAGES: {
        "thread": {"thread": {"type": "continue", "previous_message_id": "msg_1"}},
        "mcp_servers": {"mcp_servers": [{"name": "a"}]},
        "mcp_toolset": {"tools": [{"type": "mcp_toolset"}]},
        "clear_tool_uses": edit("clear_tool_uses_20250919"),
        "task_budget": {"output_config": {"task_budget": {"total": 5}}},
        "citations": {"messages": user([DOCUMENT | {"citations": {"enabled": True}}])},
        "server_tool_use": {"messages": user([{"type": "server_tool_use"}])},
        "tool_use": {"messages": user([{"type": "tool_use"}])},
        "image": {"system": [{"type": "image"}]},
        "output_config.format": {"messages": [*HI, system(output_config={"format": FORMAT})]},
        "tool_calls": {"messages": [*HI, CHAT_CALL]},
    },
}


@pytest.mark.parametrize("path", NAMED)
def test_the_rest_is_refused_by_name(served, path):
    for name, fields in NAMED[path].items():
        response = served.post(path, LEAST[path] | fields)
        assert (name, response.status_code) == (name, 400)
        assert name in response.json()["error"]["message"]


@pytest.mark.parametrize("path", LEAST)
def test_what_changes_nothing_is_served_and_a_new_field_is_logged_once(served, path, caplog):
    idle = {"n": 1, "typical_p": 1.0, "ignore_eos": False, "truncation": "disabled", "user": "a"}
    idle |= {"guided_regex": None, "store": False, f"new{len(path)}{path[4]}": 1}
    with caplog.at_level(logging.WARNING):
        assert submitted(served, path, idle) == submitted(served, path, {})
        submitted(served, path, idle)
    warned = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert warned == [f"the field new{len(path)}{path[4]} has no effect here"]


def test_a_tool_that_a_system_message_declares_can_be_called(served):
    tool = {"type": "function", "function": {"name": "run"}}
    body = {"messages": [system(tools=[tool]), *HI], "reasoning_effort": "none"}
    served.engine.say(call_markup("run"))
    message = served.post(CHAT, body).json()["choices"][0]["message"]
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["run"]
    assert submitted(served, CHAT, body | {"tool_choice": "required"}).grammar


def test_a_new_setting_is_logged_too(served, caplog):
    submitted(served, MESSAGES, {"output_config": {"brand\nnew": 1}})
    assert "the field brand%0Anew has no effect here" in caplog.messages


def test_reasoning_has_both_names_unless_it_is_not_wanted(served):
    def reasoning(**fields):
        body = LEAST[CHAT] | fields
        whole = served.post(CHAT, body).json()["choices"][0]["message"]
        deltas = [event["choices"][0]["delta"] for event in served.events(CHAT, body)]
        names = ("reasoning", "reasoning_content")
        return {"".join(x.get(name, "") for x in xs) for name in names for xs in ([whole], deltas)}

    assert reasoning() == {"Hm."}
    assert reasoning(reasoning={"exclude": True}) == reasoning(include_reasoning=False) == {""}


@pytest.mark.parametrize("stream", [False, True])
def test_a_reference_stands_for_its_item_unless_that_was_not_to_be_stored(served, stream):
    def output(**fields):
        body = {"input": HI, "tools": [FUNCTION], **fields}
        if stream:
            return served.events(RESPONSES, body)[-1]["response"]["output"]
        return served.post(RESPONSES, body).json()["output"]

    def again(items):
        result = {"type": "function_call_output", "call_id": "a", "output": "done"}
        return {"input": [*HI, *items, result], "tools": [FUNCTION]}

    def references(items):
        return [{"type": "item_reference", "id": item["id"]} for item in items]

    served.engine.say("Hm.</think>So:", call_markup("run"))
    items = output()
    whole = submitted(served, RESPONSES, again(items))
    assert len(items) == 3 and submitted(served, RESPONSES, again(references(items))) == whole
    assert served.post(RESPONSES, again(references(output(store=False)))).status_code == 400


def test_the_store_keeps_what_was_used_last_within_its_limit():
    store = ItemStore(limit=3000)
    for name in "abc":
        store.add({"id": name, "text": "x" * 1000})
        store.find("a")
    assert [item["id"] for item in store.find("ac")] == ["a", "c"]
    for ids, cause in [("b", "no item"), ("aaa", "over 3,000 bytes")]:
        with pytest.raises(InputError, match=cause):
            store.find(ids)


# What Open Responses requires of every response, in a stream's events too.
REQUIRED = """
    id object created_at completed_at status incomplete_details model previous_response_id
    instructions output error tools tool_choice truncation parallel_tool_calls text top_p
    presence_penalty frequency_penalty top_logprobs temperature reasoning usage max_output_tokens
    max_tool_calls store background service_tier metadata safety_identifier prompt_cache_key
"""


def test_a_response_has_all_that_open_responses_requires(served):
    body = {"input": "Hi", "instructions": "Be kind.", "tools": [FUNCTION], "temperature": 0.5}
    events = served.events(RESPONSES, body | {"reasoning": {"effort": "max", "summary": "auto"}})
    responses = [event["response"] for event in events if "response" in event]
    assert all(response.keys() == set(REQUIRED.split()) for response in responses)
    last = responses[-1]
    assert last["tools"] == [FUNCTION | {"description": "", "parameters": {}, "strict": False}]
    assert (last["instructions"], last["temperature"], last["top_p"]) == ("Be kind.", 0.5, 1.0)
    assert last["reasoning"] == {"effort": "xhigh", "summary": "auto"}
    assert last["output"][0]["summary"] == [{"type": "summary_text", "text": "Hm."}]
    summary = (e["delta"] for e in events if e["type"] == "response.reasoning_summary_text.delta")
    assert "".join(summary) == "Hm."
