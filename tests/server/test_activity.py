"""The log, the live view and /metrics say what the server does, and nothing that a user wrote."""

import io
import logging
import os
import signal
import sys
from unittest import mock

import pexpect
import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from mlx_hyds.chat.prompt import Prompt, chat_prompt
from mlx_hyds.chat.request import ChatRequest
from mlx_hyds.engine.events import Progress, Token
from mlx_hyds.engine.memory import MemoryUse
from mlx_hyds.server import activity
from mlx_hyds.server.live_view import view
from mlx_hyds.server.misses import RecentPrompts
from mlx_hyds.tools.demo import SAMPLES
from tests.server.scripted import ScriptedEngine
from tests.server.serving import PATIENCE, client_for, serving, user

CHAT = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": "Be brief."}
SAID = {"role": "assistant", "content": "Hello.", "reasoning_content": "Hm."}
HISTORY = [SYSTEM, *user("Hi"), SAID, *user("Why?")]
FIRST = {"messages": HISTORY, "tools": [{"name": "run"}], "effort": "low"}


@pytest.fixture(scope="module", params=["deepseek_v4", "hy_v4"])
def tokenizer(request):
    return ScriptedEngine(SAMPLES / request.param).tokenizer


def match_of(tokenizer, *requests):
    """Of the last request, among those before it."""
    recent = RecentPrompts()
    for number, fields in enumerate(requests, 1):
        _, match = recent.add(number, chat_prompt(tokenizer, ChatRequest(**fields), limit=10**6))
    return match


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"messages": [SYSTEM | {"content": "Be kind."}, *HISTORY[1:]]}, "the system text"),
        ({"messages": HISTORY[1:]}, "the system text"),
        ({"tools": [{"name": "run"}, {"name": "mail"}]}, "the tools"),
        ({"tools": []}, "the tools"),
        ({"messages": HISTORY[1:], "tools": []}, "the system text and the tools"),
        ({"effort": "none"}, "the effort"),
        ({"response_format": {"type": "object"}}, "the response format"),
        ({"messages": [SYSTEM, *user("Ho")]}, "message 1 (user)"),
        (
            {"messages": [*HISTORY[:2], SAID | {"content": "So"}, HISTORY[3]]},
            "message 2 (assistant)",
        ),
    ],
)
def test_a_miss_names_the_part_that_changed(tokenizer, change, part):
    match = match_of(tokenizer, FIRST, FIRST | change)
    assert match.miss(match.shared).text == f"parts from #1 at token {match.shared}, in {part}"


def test_a_chat_that_goes_on_is_a_miss_only_if_its_cache_is_gone(tokenizer):
    match = match_of(tokenizer, FIRST, FIRST | {"messages": [*HISTORY, SAID, *user("So")]})
    assert match.miss(match.shared) is None
    assert (
        match.miss(0).text == f"continues #1, but {match.shared} shared tokens are no longer cached"
    )


def test_dropped_reasoning_is_named(tokenizer):
    chat = {"messages": [*HISTORY[:3]], "effort": "low"}
    match = match_of(tokenizer, chat, chat | {"messages": HISTORY})
    assert match.miss(match.shared).cause == "reasoning"


def test_the_log_follows_a_reply_that_comes_back_changed(served, caplog):
    asked = {"messages": user("Private"), "tools": [{"name": "private"}]}
    for said in (SAID, SAID | {"content": "Hi."}):
        served.post(CHAT, asked)
        caplog.clear()
        served.post(CHAT, asked | {"messages": [*asked["messages"], said, *user("Private")]})
        assert (", in message 2 (assistant)" in caplog.text) == (said != SAID)
        assert "rivate" not in caplog.text


@pytest.fixture
def busy(caplog):
    """Requests in each phase, after a prefill of 1,000 tokens a second has run for 25."""
    caplog.set_level(logging.INFO, "mlx_hyds.server")
    with mock.patch.object(activity, "time") as clock:
        clock.monotonic.return_value = 0
        work = activity.Activity()
        _, long, short = (
            work.begin(Prompt([n] * length)) for n, length in enumerate([7, 90_501, 3])
        )
        short.receive(Progress(0, 2, 0))
        for second in range(26):
            clock.monotonic.return_value = second
            long.receive(Progress(1000 * second, 90_000, 500))
            short.receive(Token(5, "a"))
    return work


def test_a_long_prefill_is_logged_every_ten_seconds(busy, caplog):
    assert [each.message for each in caplog.get_records("setup") if "prefill" in each.message] == [
        "#2 prefill: 10,000 of 90,000 tokens at 1,000/s, 0:01:20 left",
        "#2 prefill: 20,000 of 90,000 tokens at 1,000/s, 0:01:10 left",
    ]


def test_the_live_view_fits_80_columns(busy):
    console = Console(file=io.StringIO(), width=80)
    with mock.patch("time.monotonic", lambda: 25):
        console.print(view(busy, MemoryUse(3 * 2**30, 8 * 2**30, 2**29), loaded=True))
    assert [" ".join(line.split()) for line in console.file.getvalue().strip().splitlines()] == [
        "#2 prefill ━━━ 25,000 of 90,000 tokens at 1,000/s, 0:01:05 left",
        "#3 decode 26 tokens at 1.0/s",
        "#1 waiting for 0:00:25, with 7 tokens",
        "2 running, 1 waiting; tokens: 25,000 prefilled, 500 cached, 26 replied",
        "memory: 3.0 of 8.0 GiB, 0.50 of it for earlier prompts",
    ]


def scraped(served, **options):
    families = text_string_to_metric_families(served.http.get("/metrics", **options).text)
    samples = (sample for family in families for sample in family.samples)
    return {(s.name.removeprefix("mlx_hyds_"), *s.labels.values()): s.value for s in samples}


@pytest.mark.parametrize("sample", ["hy_v4"], indirect=True)
def test_the_metrics_add_up_to_what_clients_were_told(sample):
    usages = [
        sample.post(CHAT, {"messages": user(text), "max_tokens": 3}).json()["usage"]
        for text in ("Private", "Private too")
    ]
    sample.http.get("/private")
    values = scraped(sample)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert values["tokens_total", "cached"] == cached > 0
    run = sum(usage["prompt_tokens"] - 1 for usage in usages)  # decoding runs the last
    assert values["tokens_total", "prefilled"] == run - cached
    assert values["tokens_total", "reply"] == 6
    assert values["responses_total", CHAT, "200"] == values["first_token_seconds_count",] == 2
    assert values["cache_misses_total", "message"] == values["responses_total", "other", "404"] == 1
    assert values["memory_bytes", "prefix_cache"] > 0 and values["requests", "decode"] == 0
    assert "rivate" not in str(values)


def test_the_metrics_are_for_those_who_may_use_the_server(served):
    assert served.http.get("/metrics", headers={"host": "example.com"}).status_code == 403
    with serving("x", "--api-key", "key", engine=served.engine) as locked:
        assert locked.http.get("/metrics").status_code == 401
        assert scraped(locked, headers={"x-api-key": "key"})["memory_bytes", "used"] == 3 * 2**30


@pytest.mark.slow
def test_a_terminal_gets_the_live_view_and_its_cursor_back():
    words = ["serve", "--model", str(SAMPLES / "hy_v4"), "--port", "0", "--disk-cache-gb", "0"]
    environment = os.environ | {"TERM": "xterm"}
    with pexpect.spawn(
        sys.executable, ["-m", "mlx_hyds", *words], env=environment, timeout=PATIENCE
    ) as server:
        server.expect(r"Serving at (\S+) ")
        client_for(server.match[1].decode()).chat.completions.create(
            model="any", messages=user("Hi"), max_tokens=2
        )
        server.expect("starts: prompt")
        server.expect("0 running, 0 waiting; tokens: [^\n]* 2 replied")
        server.kill(signal.SIGTERM)
        server.expect_exact("\x1b[?25h")
