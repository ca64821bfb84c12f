"""Whole sessions, shaped as Claude Code 2.1, Codex 0.177 and OpenCode 1.19 sent them.

Each has tool rounds, a subagent, a compaction and a second chat. All the words are ours.
"""

import json
from unittest import mock

import numpy as np
import pytest

from mlx_hyds.engine.prefill import MIN_LIKELY_BRANCH
from mlx_hyds.engine.prefix_cache import OPENING_TOKENS, shared_length
from tests.server.serving import user

SYSTEM, NOTES = "Be brief and be kind. " * 12, "The folder is clean. " * 5
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
QUESTIONS = "Study these files for me, please.", "Now a different matter."
RESULT = "A fox ran by. " * 6
# A step is a request's body, and whether it goes on from the whole of an earlier prompt.
NEW, GOES_ON = False, True


def claude():
    def body(messages, *deferred, system=SYSTEM):
        billing = f"x-anthropic-billing-header: cc_version=2.{len(messages)};"
        tools = [{"name": name, "input_schema": SCHEMA} for name in ("Agent", *deferred, "Search")]
        return {
            "system": [{"type": "text", "text": text} for text in (billing, system)],
            "messages": messages,
            "tools": [tool | {"defer_loading": tool["name"] in deferred} for tool in tools],
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "medium"},
        }

    def opening(*texts):
        parts = [{"type": "text", "text": text} for text in texts]
        return [*user(parts), {"role": "system", "content": "It is noon."}]

    def round_(name, result=RESULT, *more):
        thought = {"type": "thinking", "thinking": "Hm.", "signature": "unsigned"}
        call = {"type": "tool_use", "id": name, "name": name, "input": {"path": "a"}}
        answer = {"type": "tool_result", "tool_use_id": name, "content": result}
        return [{"role": "assistant", "content": [thought, call]}, *user([answer, *more])]

    chat = opening(NOTES, QUESTIONS[0])
    yield body(chat, "Placeholder"), NEW
    chat += round_("Search", [{"type": "tool_reference", "tool_name": "Mail"}])
    yield body(chat, "Mail", "Placeholder"), GOES_ON
    yield body(opening(NOTES, "Look."), system="You help another."), NEW
    yield body(chat + round_("Agent"), "Mail", "Placeholder"), GOES_ON
    summing_up = round_("Agent", RESULT, {"type": "text", "text": "Sum up, with no calls."})
    yield body(chat + summing_up, "Mail", "Placeholder"), GOES_ON
    yield body(opening("So far: a fox."), "Mail", "Placeholder"), NEW
    yield body(opening(NOTES, QUESTIONS[1]), "Placeholder"), NEW


def codex():
    run, spawn = ({"type": "function", "name": name, "parameters": SCHEMA} for name in "ab")
    tools = [run, {"type": "namespace", "name": "agents", "tools": [spawn]}, {"type": "web_search"}]

    def body(items, tools=tools):
        reasoning = {"effort": "medium", "summary": "auto"}
        parallel = {"tool_choice": "auto", "parallel_tool_calls": bool(tools)}
        return {"input": items, "tools": tools, "reasoning": reasoning, "store": False, **parallel}

    def opening(*texts):
        return [{"role": "developer", "content": SYSTEM}, *(user(t)[0] for t in (NOTES, *texts))]

    def round_(name, **namespace):
        return [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} | namespace,
            {"type": "function_call_output", "call_id": name, "output": RESULT},
        ]

    chat = opening(QUESTIONS[0])
    yield body(chat), NEW
    chat += round_("a")
    yield body(chat), GOES_ON
    yield body(opening("Look."), [run]), NEW
    chat += [*round_("b", namespace="agents"), *user("The subagent has ended.")]
    yield body(chat), GOES_ON
    yield body([*chat, *user("Sum up.")], []), GOES_ON
    yield body(opening(QUESTIONS[0], "So far: a fox.")), NEW
    yield body(opening(QUESTIONS[1])), NEW


def opencode():
    tools = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in "ab"]
    tools.append({"type": "function", "function": {"name": "task", "parameters": SCHEMA}})

    def body(messages, system=SYSTEM, tools=tools):
        return {"messages": [{"role": "system", "content": system}, *messages], "tools": tools}

    def round_(name):
        call = {"id": name, "function": {"name": name, "arguments": json.dumps({"path": "a"})}}
        return [
            {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": name, "content": RESULT},
        ]

    chat = user(QUESTIONS[0])
    yield body(chat, "Give a title.", []), NEW
    yield body(chat), NEW
    chat += round_("a")
    yield body(chat), GOES_ON
    yield body(user("Look."), tools=tools[:2]), NEW
    yield body(chat + round_("b")), GOES_ON
    yield body(user(f"{QUESTIONS[0]} {RESULT}"), "Sum up.", []), NEW
    yield (
        body([*user("And so far?"), {"role": "assistant", "content": "A fox."}, *round_("b")]),
        NEW,
    )
    yield body(user(QUESTIONS[1])), NEW


@pytest.mark.parametrize("sample", ["deepseek_v4"], indirect=True)
@pytest.mark.parametrize(
    ("session", "path", "limit"),
    [
        (claude, "/v1/messages", "max_tokens"),
        (codex, "/v1/responses", "max_output_tokens"),
        (opencode, "/v1/chat/completions", "max_tokens"),
    ],
)
def test_a_session_reads_little_but_what_is_new(sample, session, path, limit):
    sample.engine.call(lambda scheduler: scheduler.prefix_cache.shrink(0))
    earlier, new, read = [], 0, 0
    for body, goes_on in session():
        with mock.patch.object(sample.engine, "submit", wraps=sample.engine.submit) as submit:
            response = sample.post(path, body | {limit: 1})
        assert response.status_code == 200, response.text
        tokens = np.array(submit.call_args.args[0].tokens)
        usage = response.json()["usage"]
        details = usage.get("input_tokens_details") or usage.get("prompt_tokens_details")
        reused = details["cached_tokens"] if details else usage["cache_read_input_tokens"]
        shared = max((shared_length(tokens, each) for each in earlier), default=0)
        assert shared - reused < MIN_LIKELY_BRANCH
        if goes_on:
            ends = (len(each) - shared_length(tokens[:reused], each) for each in earlier)
            assert min(ends) <= OPENING_TOKENS
        earlier.append(tokens)
        new, read = new + len(tokens) - shared, read + len(tokens) - reused
    assert read <= 1.05 * new
