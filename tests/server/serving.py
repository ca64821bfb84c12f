"""`mlx_hyds serve` on a thread of the test's own process, and clients for it."""

import json
import queue
import socket
import threading
from contextlib import contextmanager, nullcontext
from unittest import mock

import httpx2
import openai
from pydantic import BaseModel

from mlx_hyds import cli
from mlx_hyds.chat import dsml
from mlx_hyds.cli import generating, serve

PATIENCE = 120  # seconds, for what takes milliseconds on a quiet machine
DIRECT = {"trust_env": False, "verify": False}  # no proxy, and no certificates to load


def client_for(url, api_key="none"):
    return openai.OpenAI(
        base_url=url,
        api_key=api_key,
        max_retries=0,
        timeout=PATIENCE,
        http_client=openai.DefaultHttpxClient(**DIRECT),
    )


class Verdict(BaseModel):
    """A shape that the samples have never seen."""

    ok: bool


class Served:
    def __init__(self, server):
        self.server, self.engine = server, server.service.engine
        self.root = server.url.removesuffix("/v1")
        self.http = httpx2.Client(base_url=self.root, timeout=PATIENCE, **DIRECT)
        self.openai = client_for(server.url)

    def post(self, path, body, **options):
        """Sends any Python value, even one that a client library would refuse."""
        return self.http.post(path, content=json.dumps(body), **options)

    def events(self, path, body):
        """The JSON of each event of a stream."""
        response = self.post(path, {**body, "stream": True})
        assert response.status_code == 200, response.text
        return events_in(response.text)

    @contextmanager
    def unread(self, path, body):
        """A client that sends a request, reads nothing, and leaves at the end of the block."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        with socket.create_connection(self.server.listener.getsockname(), PATIENCE) as connection:
            connection.sendall(head.encode() + data)
            yield connection


def events_in(text):
    lines = (line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: "))
    return [json.loads(line) for line in lines if line != "[DONE]"]


@contextmanager
def serving(folder, *options, engine=None):
    """Serves the model in a folder, or else the given engine. `.status` is the exit status."""
    events = queue.Queue()
    words = ["serve", "--model", str(folder), "--port", "0", "--disk-cache-gb", "0", *options]
    thread = threading.Thread(target=lambda: events.put(cli.main(words)), daemon=True)
    given = mock.patch.object(generating, "open_engine", lambda *_: engine)
    announcing = mock.patch.object(serve, "_announce", lambda server, _: events.put(server))
    with announcing, given if engine else nullcontext():
        thread.start()
        served = Served(events.get(timeout=PATIENCE))
    try:
        yield served
    finally:
        served.server.should_exit = True
        served.status = events.get(timeout=PATIENCE)


def user(text):
    return [{"role": "user", "content": text}]


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens


def call_markup(name, **arguments):
    """A call as DeepSeek writes it."""
    return dsml.write_calls([{"name": name, "arguments": arguments}])
