"""The Messages API, read by Anthropic's client and validated against its types."""

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from pydantic import TypeAdapter

from mlx_hyds.tools.demo import WEATHER_TOOL
from tests.server.scripted import CACHED
from tests.server.serving import DIRECT, Verdict, call_markup, serving, user

PATH = "/v1/messages"
SCHEMA = WEATHER_TOOL["function"]["parameters"]
TOOLS = [{"name": "get_weather", "input_schema": SCHEMA}]
THINK = {"type": "enabled", "budget_tokens": 1024}
PARIS = call_markup("get_weather", city="Paris")
EVENT = TypeAdapter(RawMessageStreamEvent)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def client_for(served):
    direct = anthropic.DefaultHttpxClient(**DIRECT)
    return anthropic.Anthropic(base_url=served.root, api_key="-", max_retries=0, http_client=direct)


def ask(served, stream=False, temperature=None, **body):
    """The message that the client makes of the response."""
    body = {"model": "any", "max_tokens": 1000, "messages": user("Hi"), **body}
    messages, extra = client_for(served).messages, {"temperature": temperature}
    if not stream:
        response = messages.with_raw_response.create(**body, extra_body=extra)
        return Message.model_validate(response.http_response.json())
    with messages.stream(**body, extra_body=extra) as events:
        for event in events:
            if event.type.startswith(("message_", "content_block_")):
                EVENT.validate_python(event.to_dict())
        return events.get_final_message()


def contents(message):
    field = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [(block.type, getattr(block, field[block.type])) for block in message.content]


def test_a_stream_has_the_events_of_the_reference_in_order(served):
    served.engine.say("H</think>A", PARIS)
    body = {"messages": user("Hi"), "tools": TOOLS, "thinking": THINK}
    events = list(map(EVENT.validate_python, served.events(PATH, body)))
    steps = [(event.type, getattr(event, "index", None)) for event in events]
    blocks = [(f"content_block_{step}", i) for i in range(3) for step in ("start", "delta", "stop")]
    ends = [("message_delta", None), ("message_stop", None)]
    assert list(dict.fromkeys(steps)) == [("message_start", None), *blocks, *ends]
    assert steps.count(("content_block_delta", 2)) > 2  # arguments come as they are written


@both_ways
def test_a_reply_has_its_blocks_and_its_usage(served, stream):
    served.engine.say("Hm.</think>Look:", PARIS)
    message = ask(served, stream, tools=TOOLS, thinking=THINK)
    assert contents(message) == [
        ("thinking", "Hm."),
        ("text", "Look:"),
        ("tool_use", {"city": "Paris"}),
    ]
    assert (message.stop_reason, bool(message.content[0].signature)) == ("tool_use", True)
    total, usage = len(served.engine.request.tokens), message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (total - CACHED, CACHED)
    count = client_for(served).messages.count_tokens
    assert (
        count(model="any", messages=user("Hi"), tools=TOOLS, thinking=THINK).input_tokens == total
    )


@both_ways
def test_each_way_to_stop_is_named(served, stream):
    def stop(**body):
        message = ask(served, stream, **body)
        return message.stop_reason, message.stop_sequence

    served.engine.say("It is 7.")
    assert stop() == ("end_turn", None)
    assert stop(stop_sequences=["x", "is"]) == ("stop_sequence", "is")
    assert stop(max_tokens=1) == ("max_tokens", None)
    served.engine.say("é" * 100)
    assert stop(messages=user("é" * 2000)) == ("model_context_window_exceeded", None)


def test_a_broken_call_is_never_offered_to_run(served):
    served.engine.say(PARIS, PARIS[: PARIS.index("ris")])
    whole = ask(served, tools=TOOLS)
    assert ([block.type for block in whole.content], whole.stop_reason) == (
        ["tool_use", "text"],
        "tool_use",
    )
    assert ask(served, stream=True, tools=TOOLS).stop_reason == "end_turn"


def test_a_conversation_gives_the_prompt_of_its_chat_completion(served):
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    call = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [picture]}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    reminder = {"role": "system", "content": "Be brief."}
    messages = [
        *user("Hi"),
        reminder,
        {"role": "assistant", "content": [thought, {"type": "text", "text": "Look:"}, call]},
        *user([result, {"type": "text", "text": "Well?", "cache_control": {"type": "ephemeral"}}]),
    ]
    ask(served, system="Be kind.", messages=messages, tools=TOOLS, thinking={"type": "adaptive"})
    prompt = served.engine.prompt

    calls = [{"id": "a", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}]
    messages = [
        {"role": "system", "content": "Be kind."},
        *user("Hi"),
        reminder,
        {"role": "assistant", "reasoning": "Hm.", "content": "Look:", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url"}]},
        *user("Well?"),
    ]
    tools = [{"function": {"name": "get_weather", "description": "", "parameters": SCHEMA}}]
    served.openai.chat.completions.create(model="any", messages=messages, tools=tools)
    assert prompt == served.engine.prompt


def test_claude_codes_changing_first_line_does_not_reach_the_prompt(served):
    ask(served, system="Be kind.")
    plain = served.engine.prompt
    line = "x-anthropic-billing-header: cc_version=2.1.177.01c; cc_entrypoint=cli; cch=36ee5;"
    for system in (f"{line}\nBe kind.", [{"type": "text", "text": t} for t in (line, "Be kind.")]):
        served.post(f"{PATH}?beta=true", {"system": system, "messages": user("Hi")})
        assert served.engine.prompt == plain


def test_a_last_assistant_message_is_continued(served):
    served.engine.say(" 7.")
    message = ask(served, messages=[*user("Hi"), {"role": "assistant", "content": "It is"}])
    assert (contents(message), served.engine.prompt[-13:]) == ([("text", " 7.")], "</think>It is")


def test_thinking_is_off_unless_the_request_or_the_server_asks(served):
    def thinks(server, **body):
        ask(server, **body)
        return served.engine.prompt.endswith("<think>")

    assert not thinks(served)
    assert not thinks(served, output_config={"effort": "high"})
    with serving("x", "--effort", "high", engine=served.engine) as eager:
        assert thinks(eager)
        assert not thinks(eager, thinking={"type": "disabled"})


def test_a_named_tool_is_called_once(served):
    served.engine.say(PARIS, PARIS)
    choice = {"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True}
    assert contents(ask(served, tools=TOOLS, tool_choice=choice)) == [
        ("tool_use", {"city": "Paris"})
    ]
    assert "get_weather" in served.engine.request.grammar


@both_ways
def test_errors_have_anthropics_shape_and_words(served, stream):
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4096 max"
    ) as long:
        ask(served, stream, messages=user("é" * 3000))
    assert ErrorResponse.model_validate(long.value.body).error.type == "invalid_request_error"
    with pytest.raises(anthropic.BadRequestError, match="built-in tools"):
        ask(served, stream, tools=[{"type": "web_search_20250305", "name": "web_search"}])
    served.engine.say("Hm", MemoryError())
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        ask(served, stream)


def test_the_model_is_listed(served):
    (model,) = client_for(served).models.list()
    assert ModelInfo.model_validate(model.to_dict()).max_input_tokens == 4096


@pytest.mark.parametrize(
    ("sample", "stream"), [("hy_v4", False), ("deepseek_v4", True)], indirect=["sample"]
)
def test_a_tool_round_with_a_sample(sample, stream):
    options = {"stream": stream, "temperature": 0, "tools": TOOLS, "thinking": THINK}
    messages = user("What is the weather in Lima?")
    first = ask(sample, messages=messages, **options)
    assert contents(first) == [
        ("thinking", "I ask the tool about Lima."),
        ("tool_use", {"city": "Lima"}),
    ]
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": "windy"}
    messages += [{"role": "assistant", "content": first.content}, *user([result])]
    second = ask(sample, messages=messages, **options)
    assert (second.content[-1].text, second.stop_reason) == ("It is windy in Lima.", "end_turn")
    usage = first.usage
    before = usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens
    assert second.usage.cache_read_input_tokens >= before - 1


@pytest.mark.parametrize("sample", ["deepseek_v4"], indirect=True)
def test_a_sample_answers_in_the_shape_that_is_asked(sample):
    options = {"model": "any", "max_tokens": 300, "extra_body": {"temperature": 0}}
    reply = client_for(sample).messages.parse(messages=user("Hi"), output_format=Verdict, **options)
    assert isinstance(reply.parsed_output, Verdict)
