"""Chat and text completions, read by OpenAI's client and validated against its types."""

import json

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from mlx_hyds.engine.options import Penalties, Sampling
from mlx_hyds.tools.demo import SAMPLES, WEATHER_TOOL
from tests.server.scripted import CACHED, WAIT, ScriptedEngine
from tests.server.serving import call_markup, serving, user

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TOOLS = [WEATHER_TOOL, {"type": "function", "function": {"name": "now"}}]
PARIS, OSLO = (call_markup("get_weather", city=city) for city in ("Paris", "Oslo"))
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def ask(served, stream=False, **body):
    """The reasoning, content, calls, finish reason and usage of a reply."""
    body = {"messages": user("Hi"), "stream_options": {"include_usage": True}, **body}
    if stream:
        first, *_, last, final = chunks = list(
            map(ChatCompletionChunk.model_validate, served.events(CHAT, body))
        )
        parts = [chunk.choices[0].delta for chunk in chunks[:-1]]
        assert [part.role for part in parts if part.role] == [first.choices[0].delta.role]
        assert final.choices == []
    else:
        last = final = ChatCompletion.model_validate(served.post(CHAT, body).json())
        parts = [final.choices[0].message]
    calls = []
    for call in (call for part in parts for call in part.tool_calls or ()):
        if call.id:
            calls.append([call.function.name, ""])
        calls[call.index if stream else -1][1] += call.function.arguments
    reasoning = "".join(getattr(part, "reasoning", "") for part in parts)
    content = "".join(part.content or "" for part in parts)
    return reasoning, content, calls, last.choices[0].finish_reason, final.usage


def length(served, text):
    return len(served.engine.tokenizer.encode(text, add_special_tokens=False))


@both_ways
def test_a_reply_has_its_fields_and_its_usage(served, stream):
    served.engine.say("Hm.</think>Look:" + PARIS + OSLO)
    *reply, usage = ask(served, stream, tools=TOOLS)
    calls = [["get_weather", json.dumps({"city": city})] for city in ("Paris", "Oslo")]
    assert reply == ["Hm.", "Look:", calls, "tool_calls"]
    assert usage.prompt_tokens == len(served.engine.request.tokens)
    assert usage.completion_tokens == length(served, "Hm.</think>Look:" + PARIS + OSLO) + 1
    assert usage.completion_tokens_details.reasoning_tokens == length(served, "Hm.</think>")
    assert usage.prompt_tokens_details.cached_tokens == CACHED


@both_ways
@pytest.mark.parametrize(
    ("stop", "content"),
    [("7.5", "It is 7."), ([".\n"], "It is 7."), ("add", "It is 7."), (["", "x", " is"], "It")],
)
def test_a_stop_string_ends_the_answer_and_loses_nothing(served, stream, stop, content):
    served.engine.say("I add.</think>It is 7.")
    assert ask(served, stream, stop=stop)[:4] == ("I add.", content, [], "stop")


def test_a_stop_string_ends_generation_and_the_count(served):
    served.engine.say("</think>It is 7.", WAIT)
    assert ask(served, stop=" is")[-1].completion_tokens == length(served, "</think>It is")


@both_ways
@pytest.mark.parametrize("ends_by", ["length", "stop"])
def test_a_cut_off_call_is_shown_as_text_and_cannot_be_run(served, stream, ends_by):
    cut = PARIS[: PARIS.index("ris")]
    served.engine.say("</think>", cut)
    limit = length(served, "</think>" + cut) if ends_by == "length" else None
    _, content, calls, finish, _ = ask(served, stream, tools=TOOLS, max_tokens=limit)
    assert (content.strip(), finish) == (cut.strip(), ends_by)
    assert calls == ([["get_weather", '{"city": "Pa']] if stream else [])


@both_ways
def test_without_parallel_calls_the_first_ends_the_reply(served, stream):
    served.engine.say("</think>", PARIS, OSLO, WAIT)
    reply = ask(served, stream, tools=TOOLS, parallel_tool_calls=False)
    assert reply[1:4] == ("", [["get_weather", '{"city": "Paris"}']], "tool_calls")


def test_tool_choice_decides_what_the_prompt_and_the_grammar_offer(served):
    def offered(choice, tools=TOOLS):
        ask(served, tools=tools, tool_choice=choice)
        prompt, grammar = served.engine.prompt, served.engine.request.grammar or ""
        shown = [name for name in both if f'"name": "{name}"' in prompt]
        return shown, [name for name in both if name in grammar]

    both = ["get_weather", "now"]
    assert offered("auto") == (both, [])
    assert offered("auto", [WEATHER_TOOL, {"name": "now", "strict": True}]) == (both, both)
    assert offered("none") == (both, [])
    assert offered({"allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}) == (both, ["now"])
    assert offered({"type": "function", "function": {"name": "now"}}) == (both, ["now"])
    assert offered("required") == (both, both)


ON = [
    {"thinking": {"type": "enabled"}},
    {"enable_thinking": True},
    {"reasoning": {"enabled": True}},
    {"reasoning": {"effort": "low"}},
    {"reasoning_effort": "low"},
    {"chat_template_kwargs": {"thinking": True}},
    {"chat_template_kwargs": {"enable_thinking": True}},
    {"chat_template_kwargs": {"reasoning_effort": "max"}, "reasoning_effort": "none"},
    {"chat_template_kwargs": {"thinking": True}, "reasoning_effort": "none"},
]
OFF = [
    {"thinking": {"type": "disabled"}},
    {"enable_thinking": False},
    {"reasoning": {"enabled": False}},
    {"reasoning": {"effort": "none"}},
    {"reasoning_effort": "none"},
    {"chat_template_kwargs": {"thinking": False}},
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"chat_template_kwargs": {"thinking_mode": "chat"}, "reasoning_effort": "high"},
    {"chat_template_kwargs": {"reasoning_effort": "no_think"}, "reasoning_effort": "high"},
]


@pytest.mark.parametrize("default", ["none", "max"])
def test_a_request_overrules_the_servers_defaults(served, default):
    def prompt(server, **body):
        ask(server, **body)
        return served.engine.prompt

    expected = prompt(served, reasoning_effort=default)
    options = ["--effort", default, "--max-tokens", "5", "--top-p", "0.5"]
    with serving("folder", *options, engine=served.engine) as other:
        assert all(prompt(other, **body).endswith("<think>") for body in ON)
        assert all(prompt(other, **body).endswith("</think>") for body in OFF)
        assert prompt(other) == expected
        assert (served.engine.request.max_tokens, served.engine.request.sampling.top_p) == (5, 0.5)
        ask(other, max_completion_tokens=9, top_p=1)
        assert (served.engine.request.max_tokens, served.engine.request.sampling.top_p) == (9, 1)


def test_fields_reach_the_engine(served):
    penalties = {"repetition_penalty": 1.1, "presence_context_size": 5, "xtc_probability": 0}
    ask(served, temperature=0.5, top_k=3, min_p=0.1, seed=7, logit_bias={"9": 2}, **penalties)
    request = served.engine.request
    assert (request.sampling, request.seed) == (Sampling(0.5, 1.0, 3, 0.1), 7)
    assert request.penalties == Penalties({9: 2}, **penalties)

    ask(served, top_k=-1, seed=-1, **dict.fromkeys(["temperature", "max_tokens", "stop", "tools"]))
    request = served.engine.request
    assert request.sampling == Sampling.of_checkpoint(served.engine.folder)
    assert (request.seed, request.max_tokens) == (None, None)


def test_a_picture_and_a_begun_reply_reach_the_prompt(served):
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    messages = [*user([picture]), {"role": "assistant", "content": "It is"}]
    served.engine.say(" 7.")
    assert ask(served, messages=messages, continue_final_message=True)[:2] == ("", " 7.")
    assert "image left out" in served.engine.prompt
    assert served.engine.prompt.endswith("</think>It is")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "robot"}]}, "robot"),
        ({"reasoning_effort": "huge"}, "effort must be"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [{"function": {"name": 7}}]}, "tools.0.name"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "compiled",
        ),
        ({"n": 2}, "n is not supported unless it is 1"),
        ({"stop": [7]}, "stop.0"),
        ({"top_k": True}, "top_k"),
        ({"temperature": -1}, "temperature"),
        ({"repetition_context_size": 2**63}, "repetition_context_size"),
        ({"logit_bias": {"3": None}}, "logit_bias"),
        ({"adapters": "elsewhere"}, "adapters"),
        ({"functions": [{"name": "now"}]}, "functions"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(served, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        served.openai.chat.completions.create(model="x", messages=user("Hi"), extra_body=body)


@both_ways
def test_a_long_prompt_is_refused_in_the_words_that_agents_compact_on(served, stream):
    sentence = r"maximum context length is 4096 tokens\. However, your messages resulted in \d+ tok"
    with pytest.raises(openai.BadRequestError, match=sentence) as caught:
        served.openai.chat.completions.create(model="x", messages=user("é" * 3000), stream=stream)
    assert caught.value.code == "context_length_exceeded"


@both_ways
def test_logprobs_have_every_sampled_token_and_its_bytes(served, stream):
    served.engine.say("</think>é 界")
    body = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 2}
    if stream:
        responses = map(ChatCompletionChunk.model_validate, served.events(CHAT, body))
    else:
        responses = [ChatCompletion.model_validate(served.post(CHAT, body).json())]
    scored = [each.choices[0].logprobs for each in responses]
    tokens = [token for part in scored if part for token in part.content]
    text = "</think>é 界" + served.engine.tokenizer.eos_token
    assert b"".join(bytes(token.bytes) for token in tokens) == text.encode()
    assert tokens[1].token == r"bytes:\xc3"
    assert {tuple(top.logprob for top in token.top_logprobs) for token in tokens} == {(-0.5, -9999)}


@both_ways
def test_text_completions_take_lists_and_tokens_and_echo(served, stream):
    served.engine.say(" é<think>")
    prompts = ["界 one", served.engine.tokenizer.encode("two", add_special_tokens=False)]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "stop": "nk"}
    if stream:
        parts = [event["choices"][0] for event in served.events(TEXT, body)]
    else:
        parts = Completion.model_validate(
            without_nulls(served.post(TEXT, body).json())
        ).model_dump()["choices"]
    for index, prompt in enumerate(["界 one", "two"]):
        mine = [part for part in parts if part["index"] == index]
        text = "".join(part["text"] for part in mine)
        assert (text, mine[-1]["finish_reason"]) == (prompt + " é<thi", "stop")
        tokens, offsets = (
            [each for part in mine if part["logprobs"] for each in part["logprobs"][name]]
            for name in ("tokens", "text_offset")
        )
        assert len(tokens) == length(served, prompt) + length(served, " é<think>")
        assert (tokens[-1], offsets[-1]) == ("<think>", text.index("<thi"))


def without_nulls(response):
    """A prompt's first token has null for a logprob, as at OpenAI, whose types forbid it."""
    for choice in response["choices"]:
        for name in ("token_logprobs", "top_logprobs"):
            assert choice["logprobs"][name].pop(0) is None
    return response


def test_one_bad_prompt_ends_the_others(served):
    served.engine.say(WAIT)
    assert served.post(TEXT, {"prompt": ["one", []]}).status_code == 400
    assert served.engine.tickets.get_nowait().cancelled.is_set()


def test_the_model_is_listed_by_name_and_answers_to_any(served):
    (model,) = map(Model.model_validate, served.http.get("/v1/models").json()["data"])
    assert (model.id, model.max_model_len) == ("deepseek_v4", 4096)
    assert served.openai.models.retrieve("any/name").id == "deepseek_v4"
    assert (
        served.post("/chat/completions", {"messages": user("Hi"), "model": "gpt"}).json()["model"]
        == "gpt"
    )


def test_a_client_cannot_supply_a_template():
    folder, template = SAMPLES / "hy_v4", {"chat_template": "{{ 6 * 7 }}"}
    with serving(folder, engine=ScriptedEngine(folder)) as hy4:
        for fields in (template, {"chat_template_kwargs": template}):
            assert hy4.post(CHAT, {"messages": user("Hi"), **fields}).status_code == 400
