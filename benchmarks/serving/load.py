"""Many clients at once, on every API, some with odd fields and some that leave.

Of the requests, 60% are greedy chats, 15% leave early, 15% have one odd field and 10% are sampled.
It passes if each greedy reply equals that of the same request sent alone to another server process;
nothing gets a 5xx or an error event; and the server's resident memory grows by less than 5% over
the second half of the run.
"""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from benchmarks.serving.servers import OURS, events, started
from devtools.odd_requests import FULL_REQUESTS, ODD_VALUES, places, spoiled
from mlx_hyds.tools.demo import WEATHER_TOOL

MIX = {"greedy": 60, "leaves": 15, "odd": 15, "sampled": 10}
MAX_GROWTH = 0.05
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
QUESTIONS = [
    *(f"What is {a} plus {b}?" for a in range(1, 6) for b in range(1, 6, 2)),
    *(f"What is the weather in {city}?" for city in ("Paris", "Tokyo", "Cairo", "Lima", "Oslo")),
    *(f"Tell me a story about a {animal}." for animal in ("fox", "cat", "dog", "bear")),
    "What is my name?",
]


def chat_request(draw):
    """A path, and a body in that API's form."""
    name, question = draw.choice(("Ada", "Ben", "Cleo")), draw.choice(QUESTIONS)
    turns = [
        ("user", f"My name is {name}."),
        ("assistant", f"Welcome, {name}!"),
        ("user", question),
    ]
    turns = turns if "name" in question or draw.random() < 0.3 else turns[-1:]
    messages = [{"role": role, "content": text} for role, text in turns]
    functions = [WEATHER_TOOL["function"]] * ("weather" in question)
    path = draw.choice((CHAT, MESSAGES, RESPONSES))
    if path == CHAT:
        body = {"messages": messages, "tools": [{"function": each} for each in functions]}
    elif path == MESSAGES:
        tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
        body = {"messages": messages, "tools": tools, "thinking": {"type": "adaptive"}}
    else:
        body = {"input": messages, "tools": [{"type": "function", **each} for each in functions]}
    return path, {**body, "temperature": 0, "stream": draw.random() < 0.5}


def make_request(draw):
    (kind,) = draw.choices(list(MIX), list(MIX.values()))
    path, body = chat_request(draw)
    if kind == "odd":
        path, full = draw.choice(list(FULL_REQUESTS.items()))
        body = spoiled(full, draw.choice(list(places(full))), draw.choice(ODD_VALUES))
    elif kind == "sampled":
        body |= {"temperature": 1, "top_p": 0.95, "seed": draw.choice((None, draw.randrange(100)))}
    elif kind == "leaves":  # after that many events, or before any answer
        body |= {"leave_after": draw.randrange(6) if body["stream"] else 0}
    return kind, path, body


def written(value):
    """What the model wrote, from a response or an event of any API: no ids, times or counts."""
    if isinstance(value, list):
        return "".join(map(written, value))
    if not isinstance(value, dict):
        return ""
    texts = (
        "content",
        "reasoning",
        "thinking",
        "text",
        "delta",
        "partial_json",
        "arguments",
        "city",
    )
    ends = ("name", "finish_reason", "stop_reason")
    return "".join(
        field if isinstance(field, str) and name in (*texts, *ends) else written(field)
        for name, field in value.items()
    )


def send(server, path, body):
    """The status, with 500 for an error event, and what the model wrote."""
    with server.post(path, body) as connection:
        if body.get("leave_after") == 0:
            return 0, ""
        response = connection.getresponse()
        if response.getheader("content-type") != "text/event-stream":
            return response.status, written(json.load(response))
        seen = []
        for event in events(response):
            seen.append(event)
            if len(seen) == body.get("leave_after"):
                break
        return 500 if any("error" in event for event in seen) else response.status, written(seen)


def measure(folder, count, clients):
    draw = random.Random(0)
    requests = [make_request(draw) for _ in range(count)]
    with started(OURS, folder) as server, ThreadPoolExecutor(clients) as pool:
        outcomes, memory = [], []
        for outcome in pool.map(lambda request: send(server, *request[1:]), requests):
            outcomes.append(outcome)
            memory.append(server.process.memory_info().rss)
    with started(OURS, folder) as server:
        alone = cache(lambda path, text: send(server, path, json.loads(text)))
        greedy = [
            bool(outcome[1]) and outcome == alone(path, json.dumps(body))
            for (kind, path, body), outcome in zip(requests, outcomes, strict=True)
            if kind == "greedy"
        ]
    statuses = Counter(status for status, _ in outcomes)
    failed = sum(number for status, number in statuses.items() if status >= 500)
    halfway, final = memory[count // 2], memory[-1]
    row = {
        "greedy replies equal": f"{sum(greedy):,} of {len(greedy):,}",
        "refused": f"{statuses[400]:,}",
        "5xx": f"{failed:,}",
        "MiB halfway": f"{halfway / 2**20:.1f}",
        "MiB at the end": f"{final / 2**20:.1f}",
    }
    return [row], all(greedy) and not failed and final < halfway * (1 + MAX_GROWTH)
