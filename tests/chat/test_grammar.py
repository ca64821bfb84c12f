"""What the masks allow must parse and validate, and they must allow what the template writes."""

import json
import random

import pytest
from jsonschema import validate

from devtools.random_schemas import DEFS, random_object, random_reply, random_schema
from mlx_hyds.chat.grammar import Matcher
from mlx_hyds.chat.parser import ReplyAssembler
from mlx_hyds.chat.prompt import chat_prompt
from mlx_hyds.chat.request import ChatRequest, ToolChoice
from mlx_hyds.errors import InputError
from tests.chat.replies import written

HI = [{"role": "user", "content": "Hi"}]
PROPERTIES = {
    "cmd": {"type": "string"},
    "mode": {"enum": ["fast", "slow"]},
    "note": {"type": ["string", "null"]},
    "sizes": {"type": "array", "items": {"type": "integer"}},
}
RUN = {"name": "run", "parameters": {"properties": PROPERTIES, "required": ["cmd"]}, "strict": True}
DONE = {"name": "done"}


def prompt(tokenizer, **options):
    return chat_prompt(tokenizer, ChatRequest(HI, **options), limit=10**6)


def required(name):
    return ToolChoice("required", [name] if name else None)


def walk(tokenizer, rng, **options):
    built = prompt(tokenizer, effort=rng.choice([None, "none"]), **options)
    text = random_reply(tokenizer, built.grammar, rng)
    if text is None:
        return None
    reply = ReplyAssembler(built.parser())
    reply.feed(text), reply.finish(cut_off=False)
    return reply.parsed()


def check_answers(tokenizer, count, seed=0):
    rng, finished = random.Random(seed), 0
    for _ in range(count):
        schema = random_schema(rng) | {"$defs": DEFS}
        if reply := walk(tokenizer, rng, response_format=schema):
            validate(json.loads(reply.content), schema)
            finished += 1
    assert finished > 0.8 * count
    return finished


def check_calls(tokenizer, count, seed=0):
    rng, finished = random.Random(seed), 0
    for _ in range(count):
        schemas = {name: random_object(rng) | {"$defs": DEFS} for name in ("f", "f_all")}
        tools = [{"name": n, "parameters": each, "strict": True} for n, each in schemas.items()]
        name, single = rng.choice(["", "f"]), rng.random() < 0.5
        options = {"tool_choice": required(name), "parallel_calls": not single}
        if reply := walk(tokenizer, rng, tools=tools, **options):
            assert reply.tool_calls and not reply.content
            assert len(reply.tool_calls) == 1 or not (single or name)
            for call in reply.tool_calls:
                assert name in ("", call["name"])
                validate(call["arguments"], schemas[call["name"]])
            finished += 1
    assert finished > 0.8 * count
    return finished


@pytest.mark.parametrize("check", [check_answers, check_calls])
def test_every_finished_walk_validates(tokenizer, check):
    check(tokenizer, 25)


@pytest.mark.parametrize("check", [check_answers, check_calls])
def test_walks_over_the_real_vocabulary(real_tokenizer, check):
    check(real_tokenizer, 4)


def allows(tokenizer, reply, **options):
    """Whether the masks lead through the reply, as the template writes it, to its end."""
    built = prompt(tokenizer, **options)
    shown = {key: options[key] for key in options.keys() & {"tools", "response_format"}}
    whole = tokenizer.apply_chat_template([*HI, {"role": "assistant", **reply}], **shown)
    matcher = Matcher(tokenizer, built.grammar)
    for token in whole[len(built.tokens) :]:
        if not matcher.allowed(len(tokenizer))[token]:
            return False
        matcher.advance(token)
    return True


def run(**arguments):
    return {"name": "run", "arguments": arguments}


@pytest.mark.parametrize(
    ("reply", "options", "allowed"),
    [
        ({"tool_calls": [run(sizes=[1, 2], note=None, cmd='a</b>\n"'), DONE]}, {}, True),
        ({"content": "So <", "tool_calls": [run(cmd="", note="nu", mode="slow")]}, {}, True),
        ({"reasoning": "Hm <\n", "content": "No."}, {}, True),
        ({"reasoning": "Hm", "tool_calls": [DONE]}, {"tool_choice": required("done")}, True),
        ({"tool_calls": [DONE]}, {"response_format": {"type": "json_object"}}, True),
        ({"content": '{\n  "a": [1]\n}'}, {"response_format": {"type": "json_object"}}, True),
        ({"content": "[]"}, {"response_format": {"type": "json_object"}}, False),
        ({"content": "{" + " " * 200 + "}"}, {"response_format": {"type": "json_object"}}, False),
        ({"content": "No."}, {"tool_choice": required("")}, False),
        ({"tool_calls": [DONE]}, {"tool_choice": required("run")}, False),
        ({"tool_calls": [DONE, DONE]}, {"parallel_calls": False}, False),
        ({"tool_calls": [run(mode="fast")]}, {}, False),
        ({"tool_calls": [run(cmd="ls", mode="quick")]}, {}, False),
        ({"tool_calls": [run(cmd="ls", other="x")]}, {}, False),
    ],
)
def test_the_models_own_spelling_is_allowed(tokenizer, real_tokenizer, reply, options, allowed):
    for each in (tokenizer, real_tokenizer):
        assert allows(each, reply, tools=[RUN, DONE], **options) == allowed


def test_free_text_may_spell_out_any_tag(tokenizer):
    markup = tokenizer.markup
    text = markup.think_end + markup.calls_start + markup.parameter_tags[1]
    reply = {"reasoning": text, "content": text, "tool_calls": [run(cmd=text)]}
    assert allows(tokenizer, reply, tools=[RUN])


def test_a_quoted_call_can_close_its_fence(tokenizer):
    block = written(tokenizer, [run(cmd="ls")])
    matcher = Matcher(tokenizer, prompt(tokenizer, tools=[RUN], effort="none").grammar)
    tokens = tokenizer.encode(f"```\n{block}\n```\nBut:{block}{tokenizer.eos_token}")
    assert matcher.accepts(tokens) == len(tokens)


def test_a_request_without_constraints_has_no_grammar(tokenizer):
    assert prompt(tokenizer, tools=[DONE]).grammar is None


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "minLength"),
        ({"type": "string", "minLength": "1,})/ | /("}, "minLength"),
        ({"type": "text"}, "text"),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"$ref": "elsewhere.json"}, "elsewhere"),
    ],
)
def test_a_schema_that_cannot_be_compiled_says_why(tokenizer, schema, why):
    with pytest.raises(InputError, match=f"(?s)response format cannot be compiled.*{why}"):
        prompt(tokenizer, response_format=schema)
    tool = {"name": "f", "parameters": {"properties": {"k": schema}, "required": ["k"]}}
    with pytest.raises(InputError, match=f"(?s)schema of f cannot be compiled.*{why}"):
        prompt(tokenizer, tools=[tool | {"strict": True}])
    reply = walk(tokenizer, random.Random(0), tools=[tool], tool_choice=required("f"))
    assert list(reply.tool_calls[0]["arguments"]) == ["k"]


def test_drafts_can_be_checked_and_taken_back(tokenizer):
    built = prompt(tokenizer, response_format={"type": "array"}, effort="none")
    matcher, size = Matcher(tokenizer, built.grammar), len(tokenizer) + 100
    first = matcher.allowed(size)
    assert first.shape == (size,) and first.sum() == 1
    assert matcher.accepts(tokenizer.encode("[1]]")) == 3
    assert matcher.accepts([*tokenizer.encode("["), size - 1]) == 1
    for token in tokenizer.encode("[1]"):
        matcher.advance(token)
    assert matcher.allowed(size).nonzero()[0].tolist() == [tokenizer.eos_token_id]
    matcher.rollback(3)
    assert (matcher.allowed(size) == first).all()
