import gc
import json
import random
import weakref
from typing import Annotated

import mlx.core as mx
import pytest
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache
from pydantic import BaseModel, Field

import mlx_hyds
from devtools.faults import spoil_logits
from devtools.stand_ins import write_babbler
from devtools.tiny import CONFIGS
from mlx_hyds.engine.options import Sampling
from mlx_hyds.errors import GarbageError, InputError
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


def test_a_reply_that_turns_to_garbage_is_neither_kept_nor_saved(chat, tmp_path, monkeypatch):
    with monkeypatch.context() as faulty, pytest.raises(GarbageError):
        spoil_logits(faulty, len(chat.prompt({"role": "user", "content": "Hi"})))
        chat.send("Hi")
    assert chat.last_reply.statistics.reply_tokens == 1
    chat.save(tmp_path / "chat")
    assert (len(chat.messages), len(list(tmp_path.iterdir()))) == (1, 1)
    assert chat.send().statistics.reused_tokens == 0


@pytest.mark.slow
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
        cold.engine.call(lambda scheduler: scheduler.prefix_cache.shrink(0))
        cold.system, cold.messages = chat.system, list(chat.messages)
        warm, expected = chat.send("And?"), cold.send("And?")
        assert warm.content == expected.content and not expected.statistics.reused_tokens


def test_a_stopped_prefill_is_kept_and_a_retry_reads_one_token(chat):
    assert not list(chat.stream("x" * 500, lambda done, total: done and chat.stop()))
    assert [message["role"] for message in chat.messages] == ["user"]
    assert chat.last_reply.statistics.finish_reason == "interrupted"
    assert chat.send().statistics.reused_tokens >= CHUNK
    chat.retract_reply()
    statistics = chat.send().statistics
    assert statistics.prompt_tokens - statistics.reused_tokens == 1


def test_a_stop_while_the_prompt_is_being_tokenized_is_not_lost(chat, monkeypatch):
    check = chat.engine.check
    monkeypatch.setattr(chat.engine, "check", lambda request: chat.stop() or check(request))
    chat.max_tokens = 500
    assert chat.send("Hi").statistics.finish_reason == "interrupted"


def test_an_exception_in_the_caller_ends_only_that_reply(chat):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(chat.stream("Hi", interrupt))
    assert chat.send().statistics.reply_tokens > 0


def test_refused_messages_are_not_kept(chat):
    for text, cause in [("x" * 70_000, "context holds"), (" ", "nothing"), (None, "nothing")]:
        with pytest.raises(InputError, match=cause):
            chat.send(text)
    chat.sampling = Sampling(top_k=320)
    with pytest.raises(InputError, match="top_k"):
        chat.send("Hi")
    assert chat.messages == []


def test_the_weights_stay_wired_between_replies_and_nothing_is_printed(folder, monkeypatch, capsys):
    limits, size = [], {"max_recommended_working_set_size": 2**34}
    monkeypatch.setattr(mx, "device_info", lambda: size)
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: limits.append(limit) or 0)
    gc.collect()
    limits.clear()
    chat = opened(folder)
    chat.send("Hi"), chat.send("Again")
    assert limits == [2**34]
    chat.engine.close()
    assert limits == [2**34, 0] and capsys.readouterr().out == ""
    with pytest.raises(RuntimeError, match="closed"):
        chat.send("Still there?")


def test_an_engine_that_is_dropped_frees_its_thread_and_its_model(folder):
    chat = opened(folder)
    chat.send("Hi")
    model = weakref.ref(chat.engine.model)
    del chat
    gc.collect()
    assert model() is None


def test_a_quantized_cache_is_smaller_and_resumes(chat, folder, tmp_path):
    small = opened(folder, kv_bits=4)
    chat.send("Hi"), small.send("Hi")
    small.save(tmp_path / "chat"), chat.save(tmp_path / "large")
    sizes = [(tmp_path / f"{name}.cache.safetensors").stat().st_size for name in ("chat", "large")]
    assert sizes[0] < sizes[1] and "another model" in chat.resume(tmp_path / "chat")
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

    def test_the_text_outlives_its_cache(self, chat, saved, folder, tmp_path):
        prompt, cache = chat.prompt(), saved.with_name("chat.json.cache.safetensors")
        other = opened(write_babbler(tmp_path / "other", chat.engine.config.model_type, seed=1))
        assert "another model" in other.resume(saved)
        whole = cache.read_bytes()
        start = 8 + int.from_bytes(whole[:8], "little")
        for place in random.Random(0).sample(range(start, len(whole)), 8):
            cache.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
            assert chat.resume(saved) is not None
        cache.write_bytes(cache.read_bytes()[:-100])
        assert "cannot be read" in chat.resume(saved)
        cache.unlink()
        assert "no cache" in other.resume(saved)
        assert other.prompt() == prompt

    def test_a_damaged_file_is_named_and_changes_nothing(self, chat, saved):
        stored, before = json.loads(saved.read_text()), list(chat.messages)
        for change, cause in [
            ({"mlx_hyds_conversation": 3}, "format 3"),
            ({"messages": [{"content": "?"}]}, "needs a role"),
            ({"sampling": {"temp": "hot"}}, "temp must be"),
            ({"sampling": None}, "sampling"),
            ({"effort": []}, "effort must be"),
            ({"sampling": {"temperature": 0}}, "must be temp, .* not 'temperature'"),
            ({"max_tokens": -1}, "max_tokens"),
            ({"tools": [{"type": "web_search"}]}, "function name"),
        ]:
            saved.write_text(json.dumps(stored | change))
            with pytest.raises(InputError, match=cause):
                chat.resume(saved)
        assert chat.messages == before

    def test_settings_that_mean_none_open_again(self, chat, tmp_path):
        chat.system, chat.max_tokens, chat.tools = None, 0.0, ()
        chat.messages = [{"role": "user", "content": "Hi"}]
        before = chat.prompt()
        chat.save(tmp_path / "chat")
        chat.resume(tmp_path / "chat")
        assert (chat.max_tokens, chat.prompt()) == (0, before)

    def test_what_was_taken_back_is_not_saved(self, chat, saved):
        cache = saved.with_name("chat.json.cache.safetensors")
        chat.send("A secret")
        chat.undo()
        chat.save(saved)
        assert chat.resume(saved) is None
        text = chat.engine.tokenizer.decode(load_prompt_cache(str(cache))[0].tokens().tolist())
        assert "Hi" in text and "secret" not in text
        chat.messages = []
        chat.save(saved)
        assert not cache.exists()

    def test_no_other_file_is_overwritten(self, chat, tmp_path):
        (tmp_path / "notes").write_text("mine")
        with pytest.raises(InputError, match="another name"):
            chat.save(tmp_path / "notes")
        assert (tmp_path / "notes").read_text() == "mine"
        chat.send("Hi")
        for messages in (chat.messages, []):  # which would replace it, and delete it
            chat.messages = messages
            save_prompt_cache(
                str(theirs := tmp_path / "a.cache.safetensors"), chat.engine.model.make_cache()
            )
            before = theirs.read_bytes()
            with pytest.raises(InputError, match="another name"):
                chat.save(tmp_path / "a")
            assert theirs.read_bytes() == before and not (tmp_path / "a").exists()

    def test_saves_are_private_and_go_through_a_symlink(self, chat, saved, tmp_path):
        (link := tmp_path / "link").symlink_to(saved)
        chat.send("More")
        chat.save(link)
        assert link.is_symlink() and "More" in saved.read_text()
        assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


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
    assert second.statistics.reused_tokens >= before.prompt_tokens + before.reply_tokens - 1


@pytest.mark.slow
@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_schema_and_a_required_tool_are_enforced_with_drafts_too(model_type, tmp_path):
    schema = {
        "type": "object",
        "properties": {"sum": {"enum": [7, 8]}},
        "required": ["sum"],
        "additionalProperties": False,
    }
    chat = Conversation(SAMPLES / model_type, response_format=schema, temp=0, max_tokens=500)
    chat.engine.model.draft_depth, chat.effort = 3, "none"
    reply = chat.send("What is 3 plus 4?")
    assert json.loads(reply.content)["sum"] in (7, 8) and reply.statistics.drafts.rounds
    chat.save(tmp_path / "chat")
    chat.response_format = None
    chat.resume(tmp_path / "chat")
    assert chat.response_format == schema

    chat = Conversation(chat.engine, tools=[WEATHER_TOOL], tool_choice="get_weather", temp=0)
    reply = chat.send("What is the weather in Lima?")
    assert reply.reasoning and reply.tool_calls[0]["arguments"] == {"city": "Lima"}


def test_a_pydantic_class_is_enforced_and_saved_as_its_schema(chat, tmp_path):
    class Verdict(BaseModel, extra="forbid"):
        sure: bool
        marks: Annotated[set[bool], Field(max_length=2)]

    chat.response_format, chat.effort, chat.max_tokens = Verdict, "none", 900
    chat.tools = [{"type": "function", "function": {"name": "judge", "parameters": Verdict}}]
    chat.tool_choice = "none"
    Verdict.model_validate_json(chat.send("Well?").content)
    chat.save(tmp_path / "chat", with_cache=False)
    resumed = Conversation(chat.engine)
    resumed.resume(tmp_path / "chat")
    assert chat.response_format is Verdict and resumed.prompt() == chat.prompt()
    assert resumed.response_format["required"] == ["sure", "marks"]
    chat.response_format = list[Verdict]
    chat.save(tmp_path / "chat", with_cache=False)
    resumed.resume(tmp_path / "chat")
    assert resumed.response_format["type"] == "array" and resumed.prompt() == chat.prompt()
    chat.response_format = Conversation
    with pytest.raises(InputError, match="Conversation has no JSON schema"):
        chat.send("And?")
