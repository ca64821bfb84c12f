"""The engine as a whole: its thread, and the files that it starts from."""

import queue
import threading
from concurrent.futures import Future

import mlx.core as mx
import mlx_lm
import pytest

from devtools.engines import GREEDY, Client, run
from devtools.stand_ins import write_babbler
from devtools.tiny import random_tokens
from mlx_hyds.chat.grammar import matcher
from mlx_hyds.engine import disk_cache, prefill
from mlx_hyds.engine.disk_folder import DiskFolder
from mlx_hyds.engine.engine import Engine
from mlx_hyds.engine.events import Done, Failed, Request, Token
from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.engine.worker import RunFunction
from mlx_hyds.errors import InputError
from mlx_hyds.plugin.cache import ForeignCache
from mlx_hyds.tools.conversation import Conversation, cache_file

TEXT = random_tokens(40, seed=3)[0].tolist()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return Engine(write_babbler(tmp_path_factory.mktemp("model"), "hy_v4", num_hidden_layers=2))


def ask(engine, tokens, **options):
    events = queue.SimpleQueue()
    engine.submit(Request(tokens, GREEDY, max_tokens=2, **options), events.put)
    while not isinstance(event := events.get(), Done | Failed):
        pass
    return event.statistics


def test_a_call_sees_the_cancellation_that_came_before_it(engine):
    """As when a reply is left early, and the conversation is saved at once."""
    running, posted, idle = threading.Event(), threading.Event(), Future()

    def hold_up(event):
        if isinstance(event, Token):
            running.set()
            posted.wait()

    ticket = engine.submit(Request(TEXT[:5], GREEDY), hold_up)
    running.wait()
    ticket.cancel()
    ticket.worker.post(RunFunction(lambda scheduler: scheduler.idle, idle))
    posted.set()
    assert idle.result()


def test_a_model_that_is_loaded_already_replies_the_same(engine):
    model, tokenizer = mlx_lm.load(str(engine.folder))
    adopted = Engine.from_model(model.train(), tokenizer)
    chats = [Conversation(each, max_tokens=6, temp=0) for each in (engine, adopted)]
    first, second = (chat.send("Hello") for chat in chats)
    assert first.reasoning + first.content == second.reasoning + second.content != ""
    assert not model.training
    with pytest.raises(InputError, match="not a model that mlx_hyds runs"):
        Engine.from_model(model.lm_head, tokenizer)


def test_caches_of_both_formats_share_a_batch(engine, tmp_path):
    prompts = TEXT[10:20], TEXT[20:30]
    for tokens in prompts:
        ask(engine, tokens)
        assert cache_file.save_cache(engine, tokens, tmp_path / f"{tokens[0]}.safetensors")
    old = tmp_path / f"{TEXT[10]}.safetensors"
    caches = cache_file.load_prompt_cache(str(old))
    caches[0].owner = "as format 1 names a model"
    about = {"model": cache_file._version_1_fingerprint(engine)}
    cache_file.save_prompt_cache(str(old), caches, about)
    engine.call(lambda scheduler: scheduler.prefix_cache.shrink(0))
    for file in tmp_path.iterdir():
        cache_file.restore_cache(engine, file)

    def together(scheduler):
        clients = [Client(scheduler, [*tokens, 5], 4) for tokens in prompts]
        run(scheduler)
        return [(each.statistics.reused_tokens, each.generation.alone) for each in clients]

    assert engine.call(together) == [(10, False)] * 2
    # Format 1 goes by the files alone, and a model that was handed over may have been changed.
    with pytest.raises(ForeignCache):
        cache_file.restore_cache(Engine.from_model(*mlx_lm.load(str(engine.folder))), old)


def test_a_model_keeps_the_memory_limit_that_it_was_loaded_with(engine, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", "1e-6")
    assert MemoryBudget.measure(engine.model).context == engine.memory.context


def test_a_grammar_is_compiled_once_and_not_on_the_engine_s_thread(engine, monkeypatch):
    threads, compile = [], matcher.LLMatcher

    def noted(*args, **options):
        threads.append(threading.current_thread())
        return compile(*args, **options)

    monkeypatch.setattr(matcher, "LLMatcher", noted)
    for _ in range(2):
        assert ask(engine, TEXT[:3], grammar='start: "ab" | "ba"').reply_tokens == 2
    assert threads == [threading.current_thread()]
    with pytest.raises(InputError, match="cannot be enforced"):
        engine.submit(Request(TEXT[:3], grammar="start: nothing"), print)


def test_the_disk_cache_is_not_shared_with_other_code_or_one_tuned_expert(tmp_path, monkeypatch):
    for module in (disk_cache, prefill):
        monkeypatch.setattr(module, "MIN_TOKENS", 16)
    folder = write_babbler(tmp_path / "model", "hy_v4", num_hidden_layers=2)

    def reused():
        disk = DiskFolder(tmp_path / "disk")
        statistics = ask(Engine(folder, disk=disk), TEXT)
        disk.close()
        return statistics.reused_tokens

    assert (reused(), reused()) == (0, 39)
    for name, other in [
        ("mlx_hyds.engine.engine.version", lambda _: "99"),
        ("mlx.core.__version__", "99"),
        ("mlx_hyds.engine.engine.kernels_in_use", lambda: "others"),
    ]:
        with monkeypatch.context() as changed:
            changed.setattr(name, other)
            assert reused() == 0
    weights = mx.load(str(folder / "model.safetensors"))
    stacked = next(weights[name] for name in sorted(weights) if "switch_mlp" in name)
    stacked[-1] += 1
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    assert reused() == 0
