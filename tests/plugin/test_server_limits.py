"""What `serve` adds to mlx-lm's server, on models whose replies mean nothing."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mlx.core as mx
import openai
import pytest

from devtools.stand_ins import write_babbler
from devtools.tiny import HY4
from mlx_hyds import cli, settings
from mlx_hyds.models import read_config
from mlx_hyds.plugin.model import Model
from mlx_hyds.plugin.room import Room
from mlx_hyds.plugin.server.caches import Admission
from mlx_hyds.plugin.server.client import Client
from mlx_hyds.plugin.server.generator import Generator
from tests.plugin.serving import cached, serving, user, wait_until_idle

CHUNK = 16
TOOLS = [{"type": "function", "function": {"name": "now"}}]
NO_EOS = {"1": -1000}


class TestOneServer:
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("model")
        write_babbler(folder, "deepseek_v4", max_position_embeddings=256)
        (folder / "generation_config.json").write_text('{"temperature": 0.9, "top_k": -1}')
        with serving(folder, "--", f"--prefill-step-size={CHUNK}") as pair:
            yield pair

    @pytest.fixture
    def ask(self, served):
        def ask(text="Hi", **body):
            body = {"max_tokens": 1, **body}
            return served[1].chat.completions.create(
                model="x", messages=user(text), extra_body=body
            )

        return ask

    def test_defaults_are_the_checkpoints_and_this_machine_only(self, served):
        server, client = served
        args = server.generator.cli_args
        assert (args.temp, args.top_k, server.server_address[0]) == (0.9, 0, "127.0.0.1")
        listing = client.models.with_raw_response.list(extra_headers={"Origin": "http://a.test"})
        assert "access-control-allow-origin" not in listing.headers
        assert [model.max_model_len for model in listing.parse().data] == [256]

    def test_a_reply_may_fill_the_context_and_no_more(self, ask):
        for max_tokens in (None, 10**6):
            response = ask("a" * 245, max_tokens=max_tokens, logit_bias=NO_EOS, top_k=-1, seed=-1)
            assert (response.usage.total_tokens, response.choices[0].finish_reason) == (
                256,
                "length",
            )

    def test_any_name_gets_the_one_model(self, served, ask):
        before = served[0].generator.model_provider.model
        assert ask(model="gpt-5", draft_model="another").model == "gpt-5"
        assert served[0].generator.model_provider.model is before

    def test_fields_that_mlx_lm_ignores_reach_the_prompt(self, ask):
        def grows_by(**body):
            return ask(**body).usage.prompt_tokens - ask().usage.prompt_tokens

        assert grows_by(reasoning_effort="high") == len("Think well. ")
        schema = {"type": "json_schema", "json_schema": {"schema": {"a": 1}}}
        assert grows_by(response_format=schema) == len('\n\nShape: {"a": 1}')
        assert grows_by(tools=TOOLS, tool_choice="none") == 0 < grows_by(tools=TOOLS)

    @pytest.mark.parametrize(
        ("body", "cause"),
        [
            ({"messages": user("a" * 300)}, "maximum context length is 256"),
            ({"messages": []}, "no messages"),
            ({"messages": [{"role": "robot"}]}, "robot"),
            ({"messages": user([{"type": "image_url", "image_url": "data:,"}])}, "only text"),
            ({"reasoning_effort": "huge"}, "effort must be"),
            ({"tool_choice": "required"}, "tool_choice"),
            ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
            (
                {"response_format": {"type": "json_schema", "json_schema": {"strict": True}}},
                "strict",
            ),
            ({"n": 2}, "n must be 1"),
            ({"stop": [7]}, "stop must be"),
            ({"seed": -2}, "seed must be"),
            ({"top_k": 320}, "top_k"),
            ({"logit_bias": {"320": 1}}, "outside the vocabulary"),
            ({"logit_bias": {"3": None}}, "logit_bias"),
            ({"adapters": "elsewhere"}, "adapters"),
        ],
    )
    def test_a_bad_request_is_refused_and_the_server_lives(self, served, ask, body, cause):
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(**body)
        assert served[0].generator.is_healthy

    def test_half_a_character_to_stop_at_is_refused(self, served):
        body = json.dumps({"messages": user("Hi"), "stop": ["\ud83d"]}).encode()
        with pytest.raises(openai.BadRequestError, match="whole characters"):
            served[1].post("/chat/completions", content=body, cast_to=object)

    @pytest.mark.parametrize(
        ("stop", "content", "finish_reason"),
        [(None, "<think>" * 3, "length"), ("nk", "<thi", "stop"), (["x", "><"], "<think", "stop")],
    )
    def test_an_answer_keeps_its_think_tags_and_stops_within_a_token(
        self, served, ask, stop, content, finish_reason
    ):
        only_the_tag = {str(served[0].generator.model_provider.tokenizer.think_start_id): 1000}
        options = {"reasoning_effort": "none", "logit_bias": only_the_tag, "max_tokens": 3}
        (choice,) = ask(stop=stop, **options).choices
        assert (choice.message.content, choice.finish_reason) == (content, finish_reason)

    def test_a_prompt_equal_to_a_kept_cache(self, served):
        def complete(prompt):
            body = {"prompt": prompt, "max_tokens": 1, "logit_bias": {letter: 1000}}
            return served[1].post("/completions", body=body, cast_to=openai.types.Completion)

        (letter,) = map(str, served[0].generator.model_provider.tokenizer.encode_text("z"))
        assert complete("xy").choices[0].text == "z"
        assert cached(complete("xyz")) == 2
        with pytest.raises(openai.BadRequestError, match="empty"):
            complete("")

    @pytest.mark.parametrize("options", [{"stream": True}, {"stream": False}, {"seed": 1}])
    def test_a_cancelled_prefill_stops_and_is_kept(self, served, ask, options, monkeypatch):
        server, text = served[0], json.dumps(options) * 20
        generator, forward, keep = server.generator, Model.__call__, Generator.keep
        contexts, gone, kept, chunks = [], threading.Event(), threading.Event(), []

        def third_chunk_waits_for_the_handler(*args, **kwargs):
            chunks.append(len(chunks))
            if len(chunks) == 2:
                connection.shutdown(socket.SHUT_RDWR)
            elif len(chunks) == 3:
                assert gone.wait(300)
            return forward(*args, **kwargs)

        def note_context(client, *args, generate=Client.generate, **kwargs):
            context, responses = generate(client, *args, **kwargs)
            context.stop = lambda stop=context.stop: (stop(), gone.set())
            contexts.append(context)
            return context, responses

        with monkeypatch.context() as patch:
            patch.setattr(Model, "__call__", third_chunk_waits_for_the_handler)
            patch.setattr(Client, "generate", note_context)
            patch.setattr(Generator, "keep", lambda *args: (keep(*args), kept.set()))
            patch.setattr(generator, "_time_budget", [None])  # one step, however fast it is
            body = json.dumps({"messages": user(text[:200]), **options}).encode()
            head = f"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
            with socket.create_connection(server.server_address) as connection:
                connection.sendall(head.encode() + body)
                assert kept.wait(300)
        assert len(chunks) <= 3
        assert cached(ask(text[:200])) == contexts[0].prompt_cache_count + len(chunks) * CHUNK


@pytest.mark.parametrize("model_type", ["deepseek_v4", "hy_v4"])
def test_twelve_questions_on_one_document_stay_within_memory(tmp_path, model_type, monkeypatch):
    document = "All work and no play. " * 12
    write_babbler(tmp_path, model_type)
    with serving(tmp_path) as (server, client):
        client.chat.completions.create(model="x", messages=user(document), max_tokens=2)
        wait_until_idle(server)
        one_cache = server.generator.prompt_cache.nbytes
    del server
    # Half of what is free goes to scratch, which leaves room for three caches.
    limit, weights = [], (tmp_path / "model.safetensors").stat().st_size

    def memory_limit():
        limit[:] = limit or [mx.get_active_memory() + weights + 7 * one_cache]
        return limit[0]

    monkeypatch.setattr(settings, "memory_limit", memory_limit)
    with serving(tmp_path) as (server, client):
        for number in range(12):
            messages = user(f"{document}{chr(ord('A') + number)}?")
            response = client.chat.completions.create(model="x", messages=messages, max_tokens=2)
            assert number == 0 or cached(response) > len(document)
            wait_until_idle(server)
            assert mx.get_active_memory() <= limit[0]
        assert 1 < len(server.generator.prompt_cache) <= 4


def test_serving_wires_memory(tmp_path, monkeypatch):
    limits = []
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 2**32})
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: limits.append(limit) or 0)
    with serving(write_babbler(tmp_path, "hy_v4")):
        assert limits == [2**32]


def test_memory_bounds_the_context(monkeypatch):
    config = read_config(HY4)
    monkeypatch.setattr(mx, "get_active_memory", lambda: 2**20)
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", str(3 / 1024))
    room = Room.measure(config)
    assert config.cache_bytes(room.context) <= 2**20 < config.cache_bytes(room.context + 1)
    with pytest.raises(ValueError, match="MLX_HYDS_MEMORY_GB"):
        room.for_reply(room.context)


def test_requests_wait_until_their_caches_fit():
    room = Room.measure(read_config(HY4))
    admission = Admission(replace(room, cache_budget=room.config.cache_bytes(200)))
    crowds, in_pairs = [], threading.Barrier(2)

    def request(_):
        with admission.admit(90, 10):
            crowds.append(len(admission._running))
            in_pairs.wait(300)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(request, range(8)))
    assert max(crowds) == 2
    with admission.admit(1000, 10):  # alone, anything that fits the context runs
        assert admission._running == [1010]


def test_failures_to_start_are_one_line(tmp_path, capsys):
    def fails(*options):
        assert cli.main(["serve", "--model", str(tmp_path), *options]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    assert "no config.json" in fails()
    write_babbler(tmp_path, "hy_v4")
    assert "top_p must be" in fails("--top-p", "2")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in fails("--port", str(taken.getsockname()[1]))
    (tmp_path / "model.safetensors").unlink()
    assert "No safetensors" in fails("--port", "0")
