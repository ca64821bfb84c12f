"""Stock `mlx_lm.server` and `mlx_hyds serve`, with an OpenAI client and the samples' replies."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from mlx_lm.utils import load_tokenizer

from mlx_hyds.tools.demo import SAMPLES, WEATHER_TOOL
from tests.server.serving import cached, client_for, serving, user

WEATHER = user("What is the weather in Paris?")
SERVERS = [
    pytest.param((model, server), marks=marks)
    for model in ("deepseek_v4", "hy_v4")
    for server, marks in (("stock", pytest.mark.slow), ("serve", ()))
]


@contextmanager
def stock_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlx_lm", "server", "--model", folder, "--port", str(port)]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    with process, ThreadPoolExecutor(1) as pool:
        try:
            assert any("Starting httpd" in line for line in process.stderr)
            pool.submit(process.stderr.read)  # or a full pipe would stall it
            yield SimpleNamespace(openai=client_for(f"http://127.0.0.1:{port}/v1"))
        finally:
            process.terminate()


class Chat:
    def __init__(self, client, folder):
        self.client, self.tokenizer = client, load_tokenizer(folder)

    def __call__(self, messages, **options):
        return self.client.chat.completions.create(
            model="default_model", messages=messages, temperature=0, max_tokens=100, **options
        )

    def whole(self, messages, **options):
        (choice,) = self(messages, **options).choices
        return fields_of([choice.message], choice.finish_reason)

    def streamed(self, messages, **options):
        choices = [chunk.choices[0] for chunk in self(messages, stream=True, **options)]
        return fields_of([choice.delta for choice in choices], choices[-1].finish_reason)

    def prompt(self, messages, **options):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)


def fields_of(parts, finish_reason):
    calls = []
    for call in (call.function for part in parts for call in part.tool_calls or ()):
        calls += [[call.name, ""]] if call.name else []
        calls[-1][1] += call.arguments
    return (
        "".join(getattr(part, "reasoning", "") for part in parts),
        "".join(part.content or "" for part in parts),
        [(name, json.loads(arguments)) for name, arguments in calls],
        finish_reason,
    )


@pytest.fixture(scope="module", params=SERVERS, ids="-".join)
def chat(request):
    model_type, kind = request.param
    with {"stock": stock_server, "serve": serving}[kind](SAMPLES / model_type) as served:
        yield Chat(served.openai, SAMPLES / model_type)


def test_concurrent_requests_each_get_their_own_fields(chat):
    no_thinking = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    call = ("I ask the tool about Paris.", "", [("get_weather", {"city": "Paris"})], "tool_calls")
    cases = [
        (chat.whole, user("What is 3 plus 4?"), {}, ("I add 3 and 4 to get 7.", "It is 7.")),
        (chat.streamed, user("What is 1 plus 2?"), {}, ("I add 1 and 2 to get 3.", "It is 3.")),
        (chat.streamed, user("What is 2 plus 2?"), no_thinking, ("", "It is 4.")),
        (chat.whole, WEATHER, {"tools": [WEATHER_TOOL]}, call),
        (chat.streamed, WEATHER, {"tools": [WEATHER_TOOL]}, call),
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        replies = list(pool.map(lambda case: case[0](case[1], **case[2]), cases))
    assert replies == [(*expected, [], "stop")[:4] for *_, expected in cases]


def test_a_second_turn_and_a_regenerated_reply_prefill_only_what_changed(chat):
    first = user("My name is Ada.")
    reply = chat(first).choices[0].message.model_dump()
    second = [*first, reply, *user("What is my name?")]
    response = chat(second)
    assert response.choices[0].message.content == "Your name is Ada."
    # The old reasoning is dropped, so the prompts part where it began.
    assert cached(response) >= len(chat.prompt(first)) - 1

    again = chat(second)
    assert cached(again) == again.usage.prompt_tokens - 1
    assert again.choices[0].message == response.choices[0].message


def test_a_tool_round_prefills_only_the_result(chat):
    asked = user("What is the weather in Oslo?")
    first = chat(asked, tools=[WEATHER_TOOL])
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "snowy"}
    second = chat([*asked, message.model_dump(), result], tools=[WEATHER_TOOL])
    assert second.choices[0].message.content == "It is snowy in Oslo."
    assert cached(second) >= first.usage.total_tokens - 1  # the last token may not have run
