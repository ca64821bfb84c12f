"""Requests as tokens, in both formats."""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_hyds.chat.parser.events import Content, Reasoning
from mlx_hyds.chat.prompt import chat_prompt, text_prompt
from mlx_hyds.chat.request import ChatRequest, ToolChoice, effort_level
from mlx_hyds.errors import ContextOverflow, InputError

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("run", "run_all")]


def said(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def calling(arguments, name="run"):
    return said("assistant", tool_calls=[{"function": {"name": name, "arguments": arguments}}])


HI = said("user", "Hi")


def prompt(tokenizer, *messages, limit=10**6, **options):
    return chat_prompt(tokenizer, ChatRequest(messages, **options), limit=limit)


def shown(tokenizer, *messages, **options):
    return tokenizer.decode(prompt(tokenizer, *messages, **options).tokens)


def controls(tokenizer, tokens):
    added = set(tokenizer.get_added_vocab().values())
    return [token for token in tokens if token in added]


def everywhere(text):
    """A request with the text in every place where a client can put any."""
    tool = {"name": text, "description": text, "parameters": {"properties": {text: {"x": [text]}}}}
    messages = [
        said("system", text),
        said("user", text),
        calling(json.dumps({text: text, "list": [text]}), text) | {"reasoning": text},
        said("tool", [{"type": "text", "text": text}]),
        said("assistant", text),
    ]
    return messages, {"tools": [tool], "response_format": {"title": text}}


@pytest.mark.parametrize("continued", [False, True])
def test_all_that_a_client_writes_stays_text(tokenizer, continued):
    def tokens(text):
        messages, options = everywhere(text)
        if continued:  # an answer that is begun can have no format
            options |= {"continue_final": True, "response_format": None}
        else:  # nor can a grammar spell a tool whose name holds control tokens
            options["tools"] = ()
        return prompt(tokenizer, *messages, **options).tokens

    plain = tokens("PLAIN")
    added = list(tokenizer.get_added_vocab())
    halves = [half for token in added for half in (token[:3], token[3:], token[:-1], token[1:])]
    atoms = [*added, *halves, "\ufdd0", "{{ 1 }}", "{% if %}", "{0}", "<", "｜"]
    rng = random.Random(0)
    for text in ["".join(atoms), *("".join(rng.choices(atoms, k=3)) for _ in range(40))]:
        assert controls(tokenizer, tokens(text)) == controls(tokenizer, plain)
        assert tokenizer.decode(tokens(text)) == tokenizer.decode(plain).replace("PLAIN", text)


def test_a_rendered_prompt_remembers_what_is_text_and_a_raw_one_does_not(tokenizer):
    messages = [said("user", f"a{tokenizer.eos_token}")]
    tokens = tokenizer.apply_chat_template(messages)
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    assert tokenizer.decode(tokens) == text
    assert tokenizer.encode(text, add_special_tokens=False) == tokens  # as mlx_lm.generate does
    assert tokenizer.encode(text[len(tokenizer.bos_token) :]) == tokens[1:]
    raw = text_prompt(tokenizer, str(text), limit=1000).tokens
    assert raw.count(tokenizer.eos_token_id) == tokens.count(tokenizer.eos_token_id) + 1


def test_half_an_emoji_is_tolerated_anywhere(tokenizer):
    for half in "\ud800\ud801\ud83d":
        (messages, options), (expected, same) = everywhere(f"a{half}"), everywhere("a?")
        assert shown(tokenizer, *messages, **options) == shown(tokenizer, *expected, **same)
        assert tokenizer.decode(text_prompt(tokenizer, half, limit=9).tokens) == "?"


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (
            [HI, said("system", "S"), said("assistant", "A"), HI],
            [HI, said("user", "S"), said("assistant", "A"), HI],
        ),
        ([said("system", "S"), said("developer", "D"), HI], [said("system", "S\n\nD"), HI]),
        (
            [HI, said("assistant", "A", reasoning="R"), calling("{}"), said("function", "T")],
            [HI, calling({}) | {"content": "A", "reasoning_content": "R"}, said("tool", "T")],
        ),
        ([HI, calling('{"city": "Par'), HI], [HI, calling({"arguments": '{"city": "Par'}), HI]),
        ([HI, calling("[1]"), HI], [HI, calling({"arguments": "[1]"}), HI]),
        ([HI, said("assistant", None, function_call={"name": "run"}), HI], [HI, calling({}), HI]),
        (
            [said("user", [{"type": "text", "text": "a"}, {"type": "input_text", "text": "b"}])],
            [said("user", "a\nb")],
        ),
        (
            [said("user", [{"type": "image_url", "image_url": {"url": "data:,"}}])],
            [said("user", "[image left out: this model reads only text]")],
        ),
    ],
)
def test_odd_histories_mean_the_plain_one(tokenizer, sent, meant):
    assert shown(tokenizer, *sent, tools=TOOLS) == shown(tokenizer, *meant, tools=TOOLS)


def test_any_order_of_roles_is_well_formed_and_whole(tokenizer):
    rng = random.Random(0)
    roles = ["system", "developer", "user", "assistant", "assistant", "tool"]
    header = "<｜Assistant｜>" if "DSML" in tokenizer.tool_call_start else "｜>assistant<｜"
    for _ in range(150):
        messages = [said(role, f"<{i}>") for i, role in enumerate(rng.choices(roles, k=5))]
        text = shown(tokenizer, *messages, tools=rng.choice([(), TOOLS]))
        places = [text.index(message["content"]) for message in messages]
        assert places == sorted(places)
        for message, place in zip(messages, places, strict=True):
            in_reply = text.rfind(header, 0, place) > text.rfind(tokenizer.eos_token, 0, place)
            assert in_reply == (message["role"] == "assistant"), text
        assert text.endswith(tokenizer.think_start)


def test_an_odd_field_is_an_input_error_at_worst(tokenizer):
    odd = [None, 0, 7, True, "", "x", [], [7], ["x"], {}, {"a": 1}, [{"type": 1}], [{"name": "f"}]]
    fields = ["content", "reasoning", "reasoning_content", "tool_calls", "function_call", "refusal"]
    fields += ["tools", "response_format", "task", "tool_call_id"]
    roles = ["system", "developer", "user", "assistant", "tool", "latest_reminder"]
    rng, rendered = random.Random(0), 0
    for _ in range(600):
        messages = [said(rng.choice(roles)) | {rng.choice(fields): rng.choice(odd)} for _ in "abc"]
        with contextlib.suppress(InputError):
            rendered += bool(prompt(tokenizer, *messages, continue_final=rng.random() < 0.1).tokens)
    assert rendered > 100


@pytest.mark.parametrize(
    ("call", "text"),
    [
        ({"function": {"arguments": '{"cmd": "ls"}'}}, "ls"),
        ({"function": {"name": None, "arguments": None}}, ""),
        ({"type": "custom", "custom": {"name": "patch", "input": "+hello"}}, "+hello"),
    ],
)
def test_no_past_call_blocks_a_conversation(tokenizer, call, text):
    past = said("assistant", [{"type": "text", "text": None}], tool_calls=[call])
    rendered = shown(tokenizer, HI, past, said("tool", "noon"))
    assert text in rendered and "noon" in rendered


@pytest.mark.parametrize("value", [0, False, 4.5, {}, {"temp": 3}, [{"a": 1}], [1, 2]])
def test_a_tools_result_may_be_any_json(tokenizer, value):
    as_text = prompt(tokenizer, HI, calling({}), said("tool", json.dumps(value)))
    assert prompt(tokenizer, HI, calling({}), said("tool", value)) == as_text


@pytest.mark.parametrize(
    "thought", [{"type": "thinking", "thinking": "Hm"}, {"type": "reasoning", "text": "Hm"}]
)
def test_a_part_with_reasoning_is_not_taken_for_the_answer(tokenizer, thought):
    in_parts = said("assistant", [thought, {"type": "text", "text": "Yes"}])
    apart = said("assistant", "Yes", reasoning="Hm")
    first, second = (prompt(tokenizer, HI, past, HI, tools=TOOLS) for past in (in_parts, apart))
    assert first == second


def test_an_unknown_role_is_named(tokenizer):
    with pytest.raises(InputError, match="no role called 'robot'"):
        prompt(tokenizer, said("robot", "Beep"), HI)


@pytest.mark.parametrize(
    ("effort", "thinking", "default", "level"),
    [
        (None, None, None, None),
        ("no_think", None, "max", "none"),
        ("high", False, None, "none"),
        (None, None, "medium", "low"),
        (None, True, "no_think", None),
        (None, True, "max", "max"),
        ("xhigh", None, "none", "max"),
    ],
)
def test_every_switch_of_thinking_is_followed(tokenizer, effort, thinking, default, level):
    assert effort_level(effort, thinking=thinking, default=default) == level
    parser = prompt(tokenizer, HI, effort=level).parser()
    assert parser.feed("a") == [Content("a") if level == "none" else Reasoning("a")]


def test_a_client_cannot_supply_a_template(tokenizer):
    options = {"chat_template": "{{ 6 * 7 }}"}
    with pytest.raises(InputError, match="its own chat template"):
        tokenizer.apply_chat_template([HI], **options)


def test_a_reply_can_be_continued(tokenizer):
    def continued(content, effort=None):
        last = said("assistant", content, reasoning="Hm ")
        built = prompt(tokenizer, HI, last, continue_final=True, effort=effort)
        start = shown(tokenizer, HI, effort=effort)
        return tokenizer.decode(built.tokens).removeprefix(start), built.thinking

    assert continued("") == ("Hm ", True)
    assert continued("So ") == (f"Hm {tokenizer.think_end}So ", False)
    assert continued("So ", "none") == ("So ", False)
    with pytest.raises(InputError, match="continued"):
        prompt(tokenizer, HI, continue_final=True)


def test_a_forced_call_must_be_to_a_listed_tool(tokenizer):
    with pytest.raises(InputError, match="names other, which is not in tools"):
        prompt(tokenizer, HI, tools=TOOLS, tool_choice=ToolChoice("required", ["other"]))


def test_the_limit_is_exact(tokenizer):
    count = len(prompt(tokenizer, HI).tokens)
    assert len(prompt(tokenizer, HI, limit=count).tokens) == count
    with pytest.raises(ContextOverflow) as refusal:
        prompt(tokenizer, HI, limit=count - 1)
    assert (refusal.value.tokens, refusal.value.limit) == (count, count - 1)


def test_threads_do_not_disturb_each_other(tokenizer):
    def tokens(n):
        return prompt(tokenizer, said("user", f"{n}{tokenizer.eos_token}" * n), tools=TOOLS).tokens

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(tokens, range(64))) == list(map(tokens, range(64)))
