"""The Responses API, read by OpenAI's client and validated against its types."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from mlx_hyds.tools.demo import WEATHER_TOOL
from tests.server.scripted import CACHED
from tests.server.serving import call_markup, user

PATH = "/v1/responses"
WEATHER = {"type": "function", **WEATHER_TOOL["function"]}
# The kinds of tool that Codex declares.
TOOLS = [
    WEATHER,
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: HUNK"}},
    {"type": "namespace", "name": "goals", "tools": [{"type": "function", "name": "get"}]},
    {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
    {"type": "web_search"},
]
PARIS = call_markup("get_weather", city="Paris")
PATCH = call_markup("patch", input='*** "a"\n+b')
EVERY_CALL = [PARIS, PATCH, call_markup("goals__get"), call_markup("tool_search", query="q")]
EVENT = TypeAdapter(ResponseStreamEvent)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def ask(served, stream=False, **body):
    """The response. Of a stream, the events must add up to it."""
    body = {"model": "any", "input": "Hi", **body}
    if not stream:
        return Response.model_validate(served.post(PATH, body).json())
    events = list(map(EVENT.validate_python, served.events(PATH, body)))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    for index, item in enumerate(response.output):
        added, *steps, done = (
            each for each in events if getattr(each, "output_index", -1) == index
        )
        assert (added.item.id, done.item) == (item.id, item)
        assert all(step.item_id == item.id for step in steps)
        if item.type != "tool_search_call":
            assert "".join(getattr(step, "delta", "") for step in steps) == text_of(item)
    return response


def text_of(item):
    if item.type in ("reasoning", "message"):
        return item.content[0].text
    return item.input if item.type == "custom_tool_call" else item.arguments


def contents(response):
    return [(item.type, text_of(item)) for item in response.output]


@both_ways
def test_a_reply_has_an_item_of_each_kind_and_its_usage(served, stream):
    served.engine.say("Hm.</think>Look:", *EVERY_CALL)
    response = ask(served, stream, tools=TOOLS)
    assert contents(response) == [
        ("reasoning", "Hm."),
        ("message", "Look:"),
        ("function_call", '{"city": "Paris"}'),
        ("custom_tool_call", '*** "a"\n+b'),
        ("function_call", "{}"),
        ("tool_search_call", {"query": "q"}),
    ]
    assert (response.output[4].namespace, response.output[4].name) == ("goals", "get")
    assert (response.status, response.usage.input_tokens_details.cached_tokens) == (
        "completed",
        CACHED,
    )
    assert "start: HUNK" in served.engine.prompt and "web_search" not in served.engine.prompt


def test_items_sent_back_continue_the_prompt_as_the_model_wrote_it(served):
    served.engine.say("Hm.</think>Look:", PATCH)
    start = [
        {"role": "developer", "content": "Be kind."},
        *user([{"type": "input_text", "text": "Hi"}]),
    ]
    with served.openai.responses.stream(model="any", input=start, tools=TOOLS) as events:
        output = events.get_final_response().output
    written = served.engine.prompt + "Hm.</think>Look:" + PATCH
    picture = {"type": "input_image", "image_url": "data:,"}
    result = {"type": "custom_tool_call_output", "call_id": output[-1].call_id, "output": [picture]}
    served.openai.responses.create(model="any", input=[*start, *output, result], tools=TOOLS)
    assert served.engine.prompt.startswith(written)
    assert "image left out" in served.engine.prompt.removeprefix(written)


def test_a_tool_that_a_search_found_can_be_called(served):
    found = {"type": "namespace", "name": "mail", "tools": [{"type": "function", "name": "send"}]}
    search = {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "q"}}
    items = [*user("Hi"), search, {"type": "tool_search_output", "call_id": "a", "tools": [found]}]
    served.engine.say("</think>", call_markup("mail__send"))
    (call,) = ask(served, input=items, tools=TOOLS).output
    assert (call.namespace, call.name) == ("mail", "send")
    assert '<tool_result><tools>\n{"name": "mail__send"' in served.engine.prompt
    assert served.engine.prompt.count("mail__send") == 1


@both_ways
def test_a_cut_off_call_is_text_and_cannot_be_run(served, stream):
    served.engine.say("</think>", PATCH[: PATCH.index("+b")])
    assert [item.type for item in ask(served, stream, tools=TOOLS).output] == ["message"]

    cut = "</think>" + PARIS[: PARIS.index("ris")]
    served.engine.say(cut)
    limit = len(served.engine.tokenizer.encode(cut, add_special_tokens=False))
    response = ask(served, stream, tools=TOOLS, max_output_tokens=limit)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    calls = [(item.status, item.arguments) for item in response.output[:-1]]
    assert calls == ([("incomplete", '{"city": "Pa')] if stream else [])


def test_settings_reach_the_prompt(served):
    shape = {"format": {"type": "json_schema", "name": "a", "schema": {"title": "Shape"}}}
    ask(served, instructions="Be kind.", text=shape, reasoning={"effort": "none"})
    prompt = served.engine.prompt
    assert "Be kind." in prompt and '"Shape"' in prompt and prompt.endswith("</think>")
    ask(served, tools=TOOLS, tool_choice={"type": "custom", "name": "patch"})
    assert "patch" in served.engine.request.grammar


def test_a_long_prompt_fails_as_codex_expects(served):
    body = {"model": "any", "input": "é" * 3000}
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="maximum context length") as caught:
            list(served.openai.responses.create(**body, stream=stream))
        assert caught.value.code == "context_length_exceeded"
    last = served.events(PATH, body)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == (
        "response.failed",
        caught.value.code,
    )


def test_a_failure_in_a_stream_validates(served):
    served.engine.say("Hm", MemoryError())
    *_, error, failed = map(EVENT.validate_python, served.events(PATH, {"input": "Hi"}))
    assert (error.type, failed.response.error.code) == ("error", "server_error")


@pytest.mark.parametrize(
    "body", [{"previous_response_id": "resp_1"}, {"input": [{"type": "item_reference", "id": "a"}]}]
)
def test_what_needs_storage_is_refused(served, body):
    response = served.post(PATH, {"input": "Hi", **body})
    assert (response.status_code, "store" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("sample", "stream"), [("deepseek_v4", False), ("hy_v4", True)], indirect=["sample"]
)
def test_a_tool_round_with_a_sample(sample, stream):
    options = {"stream": stream, "temperature": 0, "tools": [WEATHER]}
    items = user("What is the weather in Cairo?")
    first = ask(sample, input=items, **options)
    call = ("function_call", json.dumps({"city": "Cairo"}))
    assert contents(first) == [("reasoning", "I ask the tool about Cairo."), call]
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "sunny"}
    second = ask(sample, input=[*items, *first.to_dict()["output"], result], **options)
    assert second.output_text == "It is sunny in Cairo."
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
