"""Every interface tells a call from a quote, given the model's tokens and how its reply ended."""

import json
import threading
from functools import partial
from http.server import ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import anthropic
import openai
import pytest
from mlx_lm import server as stock

from mlx_hyds.tools.conversation import Conversation, conversation
from mlx_hyds.tools.demo import SAMPLES, TITLES
from tests.chat.replies import HARM, TOOLS, by_token, cases, write, written
from tests.server.scripted import ScriptedEngine
from tests.server.serving import DIRECT, client_for, serving, user

FUNCTIONS = [tool["function"] for tool in TOOLS]


@pytest.fixture(scope="module", params=TITLES)
def served(request):
    with serving(SAMPLES / request.param, engine=ScriptedEngine(SAMPLES / request.param)) as served:
        yield served


def check(engine, ask):
    """`ask` takes a token limit, and returns the reasoning, the content and the calls."""
    for texts, cut_off, expected in cases(engine.tokenizer):
        engine.say(*texts)
        length = sum(len(engine.tokenizer.encode(text)) for text in texts)
        assert ask(length if cut_off else length + 1) == expected


def call(name, arguments):
    return {"name": name, "arguments": json.loads(arguments)}


def chat_completion(client, stream, limit, **options):
    options |= {"model": "default_model", "messages": user("?"), "tools": TOOLS, "seed": 0}
    response = client.chat.completions.create(max_tokens=limit, stream=stream, **options)
    choices = [chunk.choices[0] for chunk in (response if stream else [response])]
    parts = [choice.delta if stream else choice.message for choice in choices]
    calls = []
    for function in (each.function for part in parts for each in part.tool_calls or ()):
        calls += [[function.name, ""]] if function.name else []
        calls[-1][1] += function.arguments
    cut_off = choices[-1].finish_reason == "length"
    assert cut_off or choices[-1].finish_reason == ("tool_calls" if calls else "stop")
    return (
        "".join(getattr(part, "reasoning", "") for part in parts),
        "".join(part.content or "" for part in parts),
        [call(*each) for each in calls if not cut_off or each[1].endswith("}")],
    )


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions(served, stream):
    check(served.engine, partial(chat_completion, served.openai, stream))


@pytest.mark.parametrize("stream", [False, True])
def test_responses(served, stream):
    def ask(limit):
        tools = [{"type": "function", **function} for function in FUNCTIONS]
        body = {"input": "?", "tools": tools, "max_output_tokens": limit}
        if stream:
            events = served.events("/v1/responses", body)
            items = [e["item"] for e in events if e["type"] == "response.output_item.done"]
        else:
            items = served.post("/v1/responses", body).json()["output"]
        texts = (
            "".join(item["content"][0]["text"] for item in items if item["type"] == kind)
            for kind in ("reasoning", "message")
        )
        calls = [item for item in items if "call_id" in item and item["status"] == "completed"]
        return *texts, [call(item["name"], item["arguments"]) for item in calls]

    check(served.engine, ask)


@pytest.mark.parametrize("stream", [False, True])
def test_messages(served, stream):
    http = anthropic.DefaultHttpxClient(**DIRECT)
    messages = anthropic.Anthropic(base_url=served.root, api_key="x", http_client=http).messages
    tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS]
    options = {
        "model": "m",
        "messages": user("?"),
        "tools": tools,
        "thinking": {"type": "adaptive"},
    }

    def ask(limit):
        if stream:
            with messages.stream(max_tokens=limit, **options) as events:
                message = events.get_final_message()
        else:
            message = messages.create(max_tokens=limit, **options)
        blocks = [block.model_dump() for block in message.content]
        texts = ("".join(block.get(key, "") for block in blocks) for key in ("thinking", "text"))
        calls = [{"name": b["name"], "arguments": b["input"]} for b in blocks if "input" in b]
        return *texts, calls if message.stop_reason == "tool_use" or not stream else []

    check(served.engine, ask)


def test_an_argument_that_may_hold_the_next_call_is_text_or_fails_its_stream(served):
    tokenizer = served.engine.tokenizer
    before, after = written(tokenizer, [write("\0")]).split("\0")
    closers = tokenizer.markup.parameter_tags[1] + tokenizer.markup.call_tags[1]
    harm = written(tokenizer, [HARM]).removeprefix(tokenizer.markup.calls_start)
    text = before + "a" + closers + harm + after
    served.engine.say(tokenizer.think_end, text)
    assert chat_completion(served.openai, False, 999) == ("", text, [])
    with pytest.raises(openai.APIError, match="two ways"):
        chat_completion(served.openai, True, 999)


def test_conversation(served, monkeypatch):
    def ask(limit):
        reply = Conversation(served.engine, tools=TOOLS, max_tokens=limit).send("?")
        calls = [{key: each[key] for key in ("name", "arguments")} for each in reply.tool_calls]
        return reply.reasoning, reply.content, calls

    monkeypatch.setattr(conversation, "Engine", ScriptedEngine)
    check(served.engine, ask)


@pytest.fixture(scope="module")
def stock_client(served):
    """Stock `mlx_lm.server`, whose model says what the scripted engine would."""

    def stream_generate(*, tokenizer, max_tokens, **_):
        pieces = list(by_token(tokenizer, served.engine.script))
        for n, (text, token) in enumerate(pieces[:max_tokens], 1):
            reason = "stop" if n == len(pieces) else "length" if n == max_tokens else None
            yield SimpleNamespace(
                text=text, token=token, logprobs=stock.mx.zeros(512), finish_reason=reason
            )

    with mock.patch.object(stock, "_run_http_server") as run:
        with mock.patch("sys.argv", ["server", "--model", str(served.engine.folder)]):
            stock.main()
        generator = run.call_args.args[2]
    handler = partial(stock.APIHandler, generator, system_fingerprint="test")
    with (
        mock.patch.object(stock, "stream_generate", stream_generate),
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd,
    ):
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield client_for(f"http://127.0.0.1:{httpd.server_port}/v1")
        httpd.shutdown()
    generator.stop_and_join()


@pytest.mark.parametrize("stream", [False, True])
def test_stock_server(served, stock_client, stream):
    check(served.engine, partial(chat_completion, stock_client, stream))


def test_stock_server_still_leaves_out_a_stop_word(served, stock_client):
    served.engine.say(f"Hm.{served.engine.tokenizer.think_end}It is<7> or so")
    assert chat_completion(stock_client, False, 99, stop="<7") == ("Hm.", "It is", [])


def test_stock_server_keeps_its_own_reader_for_other_models():
    context = SimpleNamespace(tool_parser=json.loads)
    generator = mock.Mock(**{"_await_response.return_value": context})
    request = SimpleNamespace(request_type="chat")
    given, responses = stock.ResponseGenerator.generate(generator, request, None)
    assert vars(given) == {"tool_parser": json.loads} and responses.__name__ == "_inner"
