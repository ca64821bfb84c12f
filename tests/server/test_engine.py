"""The server over the real engine. tests/plugin/test_server.py has the cases that stock shares."""

import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from devtools.faults import spoil_logits
from devtools.odd_requests import COMPLETION, NUMBERS, places, spoiled
from devtools.stand_ins import write_babbler
from mlx_hyds.cli import serve
from mlx_hyds.tools.demo import SAMPLES, WEATHER_TOOL
from tests.server.serving import Verdict, cached, serving, user

WEATHER = {"model": "any", "messages": user("What is the weather in Paris?"), "temperature": 0}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's text completions
NO_EOS = {"1": -1000}


def test_the_manuals_first_example(sample):
    reply = sample.openai.chat.completions.create(
        model="any", messages=user("Hello!"), reasoning_effort="high", temperature=0
    )
    message = reply.choices[0].message
    assert (bool(message.reasoning), message.content) == (True, "Hello! I am a tiny sample model.")


@pytest.mark.parametrize(
    ("sample", "choice"),
    [("deepseek_v4", "required"), ("hy_v4", WEATHER_TOOL)],
    indirect=["sample"],
)
def test_a_forced_call_is_made(sample, choice):
    reply = sample.openai.chat.completions.create(
        **WEATHER, tools=[WEATHER_TOOL], tool_choice=choice
    )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", '{"city": "Paris"}')


@pytest.mark.parametrize("sample", ["deepseek_v4"], indirect=True)
def test_a_sample_answers_in_the_shape_that_is_asked(sample):
    client, options = sample.openai, {"model": "any", "temperature": 0}
    chat = client.chat.completions.parse(
        messages=user("Hi"), response_format=Verdict, reasoning_effort="none", **options
    )
    assert isinstance(chat.choices[0].message.parsed, Verdict)
    response = client.responses.parse(
        input="Hi", text_format=Verdict, reasoning={"effort": "none"}, **options
    )
    assert isinstance(response.output_parsed, Verdict)


@pytest.mark.parametrize("sample", ["hy_v4"], indirect=True)
def test_a_reply_that_the_client_joins_from_a_stream_can_be_sent_back(sample):
    completions, options = sample.openai.chat.completions, {**WEATHER, "tools": [WEATHER_TOOL]}
    with completions.stream(**options) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.role, message.reasoning) == ("assistant", "I ask the tool about Paris.")
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rainy"}
    options["messages"] = [*WEATHER["messages"], message, result]
    assert completions.create(**options).choices[0].message.content == "It is rainy in Paris."


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    folder = write_babbler(tmp_path_factory.mktemp("model"), "hy_v4", max_position_embeddings=64)
    with serving(folder, "--prefill-step-size", "16", "--max-tokens", "4") as served:
        yield served


def complete(served, prompt="Hi", **body):
    extra = {"logit_bias": NO_EOS, **body}
    return served.openai.completions.create(model="any", prompt=prompt, extra_body=extra)


def test_a_reply_may_fill_the_context_and_no_more(babbler):
    response = complete(babbler, [7] * 60, max_tokens=10**6)
    assert (response.usage.total_tokens, response.choices[0].finish_reason) == (64, "length")
    assert cached(complete(babbler, [7] * 60)) == 59
    with pytest.raises(openai.BadRequestError, match="maximum context length is 64"):
        complete(babbler, [7] * 64)


def test_an_echo_scores_the_tokens_as_they_were_sampled(babbler):
    drawn = complete(babbler, [7, 8], logprobs=True).choices[0].logprobs.content
    prompt = [7, 8, *(token["id"] for token in drawn)]
    scores = complete(babbler, prompt, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    assert scores.token_logprobs[0] is None
    assert scores.token_logprobs[2:] == pytest.approx([each["logprob"] for each in drawn], abs=1e-3)


def test_a_seed_fixes_its_own_reply_and_no_later_one(babbler):
    def tokens(**body):
        return complete(babbler, logprobs=0, temperature=50, **body).choices[0].logprobs.tokens

    (first, after_first), (second, after_second) = [(tokens(seed=1), tokens()) for _ in range(2)]
    assert first == second
    assert after_first != after_second


def test_odd_values_fail_no_batch(babbler):
    """Each field that the engine reads, beside requests whose replies must not change."""
    full, draw = {**COMPLETION, "prompt": [7, 8]}, random.Random(0)
    usual = complete(babbler, temperature=0).choices[0].text

    def spoil(case):
        body = spoiled(full, *case)
        assert babbler.post("/v1/completions", body).status_code in (200, 400), case

    short = [place for place in places(full) if not place[0].startswith("max_")]
    cases = [(place, value) for place in short for value in draw.sample(NUMBERS, 2)]
    with ThreadPoolExecutor(8) as pool:
        odd = pool.map(spoil, cases)
        assert {complete(babbler, temperature=0).choices[0].text for _ in range(2)} == {usual}
        list(odd)
    assert babbler.http.get("/health").json() == {"status": "ok"}


SHAPED = {"response_format": {"type": "json_object"}, "reasoning_effort": "none"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": user("Hi")}),
        ("/v1/chat/completions", {"messages": user("Hi"), "logprobs": True, **SHAPED}),
        ("/v1/completions", {"prompt": [20, 21], "echo": True, "logprobs": 1, "max_tokens": 0}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": user("Hi"), "max_tokens": 9}),
    ],
)
@pytest.mark.parametrize("sample", ["hy_v4"], indirect=True)
def test_garbage_is_an_error_that_names_it(sample, path, body, monkeypatch):
    spoil_logits(monkeypatch, 0, "one NaN")
    whole = sample.post(path, body := {"model": "any", **body})
    assert whole.status_code == 500 and "computed garbage" in whole.json()["error"]["message"]
    last = sample.events(path, body)[-1]
    assert "computed garbage" in last.get("response", last)["error"]["message"]


def test_the_start_up_line_names_the_disk_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    with serving(SAMPLES / "hy_v4", "--disk-cache-gb", "0.5") as served:
        serve._announce(served.server, served.engine)
    line = capsys.readouterr().out
    assert line.startswith(f"Serving at {served.root}/v1 (context 8,192 tokens, ")
    assert f"0.5 GB of prompts kept in {tmp_path}" in line
