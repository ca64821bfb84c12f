"""Clients that wait, leave, stop reading or send too much, on every API."""

import copy
import logging
import queue
import re
import socket
from unittest import mock

import pytest

from mlx_hyds.errors import InputError
from mlx_hyds.server import app, exchange
from mlx_hyds.server.wire import MAX_MESSAGES
from tests.server.scripted import WAIT
from tests.server.serving import PATIENCE, serving, user

CHAT = "/v1/chat/completions"
BODIES = {
    CHAT: {"messages": user("Hi")},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": user("Hi")},
}
every_api = pytest.mark.parametrize("path", BODIES)


@every_api
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_request(served, path, stream):
    served.engine.say(WAIT)
    with served.unread(path, {**BODIES[path], "stream": stream}):
        ticket = served.engine.tickets.get(timeout=PATIENCE)
        assert not ticket.cancelled.is_set()
    assert ticket.cancelled.wait(PATIENCE)


def test_a_client_that_stops_reading_holds_up_nobody(served):
    served.engine.say("</think>", "é" * 500, "STOP", WAIT)
    long = {"stream": True, "model": "m" * 1000, "stop": "STOP"}  # 500 events of 1 KB each
    with serving("x", engine=served.engine) as narrow:
        narrow.server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with narrow.unread(CHAT, {**BODIES[CHAT], **long}):
            assert served.engine.tickets.get(timeout=PATIENCE).ended.wait(PATIENCE)
            served.engine.say("Hello.")
            assert narrow.post(CHAT, BODIES[CHAT]).status_code == 200


@pytest.mark.parametrize(
    ("path", "sign"),
    [
        (CHAT, ": keep-alive"),
        ("/v1/responses", "event: response.in_progress"),
        ("/v1/messages", "event: ping"),
    ],
)
def test_a_stream_that_waits_is_never_silent(served, path, sign, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.002)
    served.engine.say(WAIT, "Hello.")
    with served.http.stream("POST", path, json={**BODIES[path], "stream": True}) as response:
        lines = response.iter_lines()
        for _ in range(3):
            assert sign in lines
        served.engine.tickets.get().resume.set()
        assert any("Hello" in line for line in lines)


@every_api
def test_a_failure_ends_its_own_request_with_an_error(served, path):
    served.engine.say("Hm", InputError("no room"))
    whole = served.post(path, BODIES[path])
    assert (whole.status_code, whole.json()["error"]["message"]) == (400, "no room")
    last = served.events(path, BODIES[path])[-1]
    assert last.get("response", last)["error"]["message"] == "no room"


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
def test_too_many_messages_are_refused(served, path):
    field = "input" if path == "/v1/responses" else "messages"
    many = [{"role": "user", "content": ""}] * (MAX_MESSAGES + 1)
    response = served.post(path, BODIES[path] | {field: many})
    assert response.status_code == 400 and f"at most {MAX_MESSAGES} items" in response.text


def test_a_body_past_the_limit_is_refused(served, monkeypatch):
    monkeypatch.setattr(app, "MAX_BODY_BYTES", 2**20)
    for content in (b" " * (2**20 + 1), iter([b" " * 2**19] * 3)):
        response = served.http.post("/v1/messages", content=content)
        assert (response.status_code, response.json()["error"]["type"]) == (
            413,
            "request_too_large",
        )


@every_api
def test_text_that_cannot_fit_is_refused_without_tokenizing_it(served, path):
    text = "word " * 400_000
    body = {name: user(text) if name == "messages" else text for name in BODIES[path]}
    backend = type(served.engine.tokenizer.backend_tokenizer)
    with mock.patch.object(backend, "encode_batch", side_effect=AssertionError):
        response = served.post(path, body)
    assert response.status_code == 400
    assert re.search("maximum context length is|prompt is too long", response.text)


def test_a_large_picture_costs_nothing(served):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2**22}}
    assert served.post(CHAT, {"messages": user([picture])}).status_code == 200


def test_each_request_is_in_the_log_without_its_text(served):
    lines, logger = queue.Queue(), logging.getLogger("mlx_hyds.server")
    handler = logging.Handler()
    handler.emit = lambda record: lines.put(record.getMessage())
    with (
        mock.patch.object(logger, "handlers", [handler]),
        serving("x", engine=served.engine) as alone,
    ):
        alone.post(CHAT, {"messages": user("private")})
        alone.post(CHAT, {"messages": [{"role": "private"}]})
    started, answered, refused = list(lines.queue)[-3:]
    assert re.fullmatch(r"#1 starts: prompt \d+ tokens", started)
    counts = r"#1 prompt \d+ tokens \(3 cached\) at \S+/s, reply \d+ tokens at \S+/s, stop"
    assert re.fullmatch(rf"POST {CHAT} 200 in \S+ s  {counts}", answered)
    assert re.fullmatch(rf"POST {CHAT} 400 in \S+ s  InputError", refused)


def test_when_the_engine_dies_clients_are_told_and_the_server_ends(served, capsys):
    served.engine.say(WAIT)
    engine = copy.copy(served.engine)
    with serving("x", engine=engine) as doomed, doomed.unread(CHAT, BODIES[CHAT]) as waiting:
        engine.tickets.get(timeout=PATIENCE)
        engine.failure = OSError("a peer was lost")
        assert waiting.recv(100).startswith(b"HTTP/1.1 503")
    assert doomed.status == 1
    assert "a peer was lost" in capsys.readouterr().err
