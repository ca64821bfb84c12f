"""Time to the first token, and tokens a second, beside stock `mlx_lm.server`.

Each client asks for greedy, streamed stories, one after another. Both servers stay loaded and
alternate, after a round that is not counted. The figures are medians over the rounds: of the median
time from connecting to the first reasoning text, and of all reply tokens over the round's time.
"""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median

from benchmarks.serving.servers import OURS, STOCK, events, started

NAMES = ("Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana")
ANIMALS = ("fox", "cat", "dog", "bear")
MIN_REQUESTS = 8  # in a round, which gives each client two at least


def story_request(name, animal):
    turns = (f"My name is {name}.", f"Welcome, {name}!", f"Tell me a story about a {animal}.")
    roles = ("user", "assistant", "user")
    return {
        "model": "default_model",
        "messages": [{"role": r, "content": text} for r, text in zip(roles, turns, strict=True)],
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def ask(server, body):
    """The seconds to the first token, and the reply's length."""
    began, first = time.perf_counter(), None
    while first is None:
        # Stock's short queue of connections overflows with many clients, which then try again.
        with (
            suppress(ConnectionResetError),
            server.post("/v1/chat/completions", body) as connection,
        ):
            for event in events(connection.getresponse()):
                deltas = (choice["delta"] for choice in event["choices"])
                if first is None and any(delta.get("reasoning") for delta in deltas):
                    first = time.perf_counter() - began
            assert first is not None
    return first, event["usage"]["completion_tokens"]


def one_round(server, clients):
    stories = itertools.cycle(itertools.product(NAMES, ANIMALS))
    bodies = [story_request(*next(stories)) for _ in range(max(MIN_REQUESTS, 2 * clients))]
    with ThreadPoolExecutor(clients) as pool:
        began = time.perf_counter()
        firsts, lengths = zip(*pool.map(lambda body: ask(server, body), bodies), strict=True)
        return median(firsts), sum(lengths) / (time.perf_counter() - began)


def measure(folder, crowds, rounds):
    rows = []
    with started(OURS, folder) as ours, started(STOCK, folder) as stock:
        for clients in crowds:
            timed = [
                [*one_round(ours, clients), *one_round(stock, clients)] for _ in range(1 + rounds)
            ]
            first, speed, stock_first, stock_speed = map(median, zip(*timed[1:], strict=True))
            rows.append(
                {
                    "clients": str(clients),
                    "first token, ms": f"{first * 1000:,.0f}",
                    "stock, ms": f"{stock_first * 1000:,.0f}",
                    "tokens/s": f"{speed:,.0f}",
                    "stock, tokens/s": f"{stock_speed:,.0f}",
                }
            )
    return rows
