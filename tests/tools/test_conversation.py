import json
import os
import random

import mlx.core as mx
import pytest

import mlx_hyds
from devtools.stand_ins import write_babbler
from devtools.tiny import CONFIGS
from mlx_hyds.engine.options import Sampling
from mlx_hyds.errors import InputError
from mlx_hyds.tools.conversation import Conversation, Engine
from mlx_hyds.tools.demo import SAMPLES, WEATHER_TOOL

CHUNK = 32


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    changes = {"kv_lora_rank": 96} if request.param == "hy_v4" else {}  # whole groups of 64
    return write_babbler(tmp_path_factory.mktemp("model"), request.param, **changes)


def opened(folder, **options):
    engine = Engine(folder, prefill_step_size=CHUNK, **options)
    return Conversation(engine, temp=0, max_tokens=3, effort="none")


@pytest.fixture
def chat(folder):
    return opened(folder)


def test_it_is_public():
    assert mlx_hyds.Conversation is Conversation


def test_whatever_is_done_the_next_reply_is_that_of_a_cold_start(chat, folder, tmp_path):
    def leave_early():
        pieces = chat.stream("Go on")
        next(pieces, None)
        pieces.close()

    def stop_in_prefill():
        list(chat.stream("x" * 2 * CHUNK, lambda done, total: done and chat.stop()))

    def save_and_resume():
        chat.save(tmp_path / "chat.json")
        chat.send("To be forgotten")
        assert chat.resume(tmp_path / "chat.json") is None

    def change_system():
        chat.system += "!"

    actions = [leave_early, stop_in_prefill, save_and_resume, change_system, chat.undo]
    random.Random(0).shuffle(actions)
    cold = opened(folder)
    chat.send("Hi")
    for action in [chat.retract_reply, *actions]:
        action()
        assert chat.engine.tokens == chat.engine.cache[0].tokens().tolist()
        cold.engine.forget()
        cold.system, cold.messages = chat.system, list(chat.messages)
        chat.send("And?"), cold.send("And?")
        assert chat.engine.tokens == cold.engine.tokens


def test_a_stopped_prefill_is_kept_and_a_retry_reads_one_token(chat):
    assert not list(chat.stream("x" * 100, lambda done, total: done and chat.stop()))
    assert [message["role"] for message in chat.messages] == ["user"]
    assert chat.send().statistics.reused_tokens == CHUNK
    chat.retract_reply()
    statistics = chat.send().statistics
    assert statistics.prompt_tokens - statistics.reused_tokens == 1


def test_an_exception_in_mid_step_costs_only_the_cache(chat, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(chat.stream("Hi", interrupt))
    assert chat.send().statistics.reply_tokens > 0


def test_refused_messages_are_not_kept(chat):
    for text, cause in [("x" * 70_000, "context length"), (" ", "nothing"), (None, "nothing")]:
        with pytest.raises(InputError, match=cause):
            chat.send(text)
    chat.sampling = Sampling(top_k=320)
    with pytest.raises(InputError, match="top_k"):
        chat.send("Hi")
    assert chat.messages == []


def test_generating_wires_memory(chat, monkeypatch):
    limits = []
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 2**30})
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: limits.append(limit) or 0)
    chat.send("Hi")
    assert limits == [2**30, 0]


def test_weights_that_fill_metals_limit_print_nothing(chat, monkeypatch, capsys):
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 1})
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: 0)
    chat.send("Hi")
    assert capsys.readouterr().out == ""


def test_a_quantized_cache_is_smaller_and_resumes(chat, folder, tmp_path):
    small = opened(folder, kv_bits=4)
    chat.send("Hi"), small.send("Hi")
    assert small.engine.cache[0].nbytes < chat.engine.cache[0].nbytes
    small.save(tmp_path / "chat")
    assert small.resume(tmp_path / "chat") is None
    assert small.send("More").statistics.reused_tokens > 0


class TestSaved:
    @pytest.fixture
    def saved(self, chat, tmp_path):
        chat.system = "Sé breve"
        chat.send("Hi")
        chat.save(tmp_path / "chat.json")
        return tmp_path / "chat.json"

    def test_another_process_continues_from_the_cache(self, chat, saved, folder):
        saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))
        later = Conversation(folder)
        assert later.resume(saved) is None
        assert (later.sampling, later.prompt()) == (chat.sampling, chat.prompt())
        reply = later.send("More")
        assert reply.statistics.reused_tokens > len("Sé breve")
        assert reply.content == chat.send("More").content

    def test_the_text_outlives_its_cache(self, chat, saved, folder):
        prompt, cache = chat.prompt(), saved.with_name("chat.json.cache.safetensors")
        os.utime(folder / "model.safetensors", ns=(0, cache.stat().st_mtime_ns))
        other = opened(folder)
        assert "another model" in other.resume(saved)
        cache.write_bytes(cache.read_bytes()[:-100])
        assert "cannot be read" in chat.resume(saved)
        cache.unlink()
        assert "no cache" in other.resume(saved)
        assert other.prompt() == prompt

    def test_a_damaged_file_is_named_and_changes_nothing(self, chat, saved):
        stored, before = json.loads(saved.read_text()), list(chat.messages)
        for change, cause in [
            ({"mlx_hyds_conversation": 2}, "format 2"),
            ({"messages": [{"content": "?"}]}, "needs a role"),
            ({"sampling": {"temp": "hot"}}, "temp must be"),
            ({"sampling": None}, "sampling"),
            ({"effort": []}, "effort must be"),
            ({"max_tokens": 0}, "max_tokens"),
        ]:
            saved.write_text(json.dumps(stored | change))
            with pytest.raises(InputError, match=cause):
                chat.resume(saved)
        assert chat.messages == before

    def test_what_was_taken_back_is_not_saved(self, chat, saved):
        cache = saved.with_name("chat.json.cache.safetensors")
        chat.send("A secret")
        chat.undo()
        chat.save(saved)
        assert chat.resume(saved) is None
        for ids in (chat.engine.tokens, chat.engine.cache[0].tokens().tolist()):
            text = chat.engine.tokenizer.decode(ids)
            assert "Hi" in text and "secret" not in text
        chat.messages = []
        chat.save(saved)
        assert not cache.exists()

    def test_no_other_file_is_overwritten(self, chat, tmp_path):
        (tmp_path / "notes").write_text("mine")
        with pytest.raises(InputError, match="another name"):
            chat.save(tmp_path / "notes")
        assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_sample_thinks_calls_a_tool_and_reads_only_the_result(model_type):
    chat = Conversation(SAMPLES / model_type, tools=[WEATHER_TOOL], temp=0, max_tokens=100)
    first = chat.send("What is the weather in Lima?")
    (call,) = first.tool_calls
    assert (call["name"], call["arguments"]) == ("get_weather", {"city": "Lima"})
    chat.add_tool_result(call["id"], "windy")
    second = chat.send()
    assert (second.reasoning, second.content) == ("The tool says windy.", "It is windy in Lima.")
    before = first.statistics
    assert second.statistics.reused_tokens == before.prompt_tokens + before.reply_tokens
