"""`mlx_hyds serve` on a thread of the test's own process, where its caches can be seen."""

import queue
import threading
from contextlib import contextmanager
from unittest import mock

import openai

from mlx_hyds import cli
from mlx_hyds.cli import serve


def client_for(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct)


@contextmanager
def serving(folder, *options):
    """Yields the server and an OpenAI client for it. Only one can run at a time."""
    events = queue.Queue()
    words = ["serve", "--model", str(folder), "--port", "0", *options]
    thread = threading.Thread(target=lambda: events.put(cli.main(words)), daemon=True)
    with mock.patch.object(serve, "_announce", events.put):
        thread.start()
        server = events.get(timeout=300)
    try:
        yield server, client_for(server.url)
    finally:
        server.shutdown()
        thread.join()


def wait_until_idle(server):
    """The client has its reply a moment before the server has put the cache away."""
    idle, next_request = threading.Event(), server.generator._next_request

    def asks(timeout=None):
        if timeout is not None:  # it blocks only when it has nothing else to do
            idle.set()
        return next_request(timeout)

    with mock.patch.object(server.generator, "_next_request", asks):
        assert idle.wait(300)


def user(text):
    return [{"role": "user", "content": text}]


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens
