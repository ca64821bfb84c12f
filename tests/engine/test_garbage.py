"""Garbage fails the request that met it, no other, and is never found again."""

import itertools
from contextlib import closing, contextmanager

import mlx.core as mx
import pytest
from mlx_lm import server
from mlx_lm.generate import BatchGenerator, generate_step

from devtools.drafting import drafting_model
from devtools.engines import Client, run, tick
from devtools.faults import GARBAGE, spoil_logits
from devtools.tiny import CONFIGS, random_tokens
from mlx_hyds.cache.buffers import Tape
from mlx_hyds.engine import disk_cache, prefill
from mlx_hyds.engine.disk_cache import DiskCache
from mlx_hyds.engine.disk_folder import DiskFolder
from mlx_hyds.engine.events import Failed, PromptLogprobs
from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.engine.options import Penalties, Sampling
from mlx_hyds.engine.scheduler import Scheduler
from mlx_hyds.errors import GarbageError
from mlx_hyds.tools.demo import SAMPLES

POISON = 7
TEXT = [token for token in random_tokens(120, seed=5)[0].tolist() if token != POISON]
FILTERED = {
    "sampling": Sampling(temp=0.8, top_p=0.9, top_k=5, min_p=0.1),
    "penalties": Penalties({3: 5.0}, repetition_penalty=1.2),
    "top_logprobs": 2,
}


@pytest.fixture(autouse=True)
def short_files(monkeypatch):
    for module in (disk_cache, prefill):
        monkeypatch.setattr(module, "MIN_TOKENS", 8)


def scheduler_of(model_type="hy_v4", drafts=0, folder=None):
    model = drafting_model(model_type, "mtp", drafts)
    disk = folder and DiskCache(folder, "", 16)
    return Scheduler(model, MemoryBudget.measure(model, None), None, 20, disk)


def ask(scheduler, *args, **options):
    client = Client(scheduler, *args, **options)
    run(scheduler)
    return client


def met_garbage(client):
    last = client.events[-1]
    return isinstance(last, Failed) and isinstance(last.error, GarbageError)


def poison(model, monkeypatch):
    """Makes one token's embedding NaN, which then takes the real way through the model."""
    table = model.model.embed_tokens
    rows = mx.arange(len(table.weight))[:, None]
    monkeypatch.setitem(table, "weight", mx.where(rows == POISON, mx.nan, table.weight))


@pytest.mark.parametrize(
    ("kind", "drafts", "options"),
    [(kind, 0, FILTERED) for kind in GARBAGE] + [("one NaN", 0, {}), ("one NaN", 3, FILTERED)],
)
def test_a_reply_ends_before_the_first_token_from_garbage(kind, drafts, options, monkeypatch):
    sound = ask(scheduler_of(drafts=drafts), TEXT[:5], 3, **options).reply
    spoil_logits(monkeypatch, 7, kind)
    client = ask(scheduler := scheduler_of(drafts=drafts), TEXT[:5], **options)
    assert met_garbage(client) and client.reply == sound and not scheduler.prefix_cache
    assert bool(client.generation.statistics.drafts.rounds) == bool(drafts)


def test_a_prompt_is_not_scored_from_garbage(monkeypatch):
    spoil_logits(monkeypatch, 3, "one -inf")
    client = ask(scheduler := scheduler_of(), TEXT[:8], 0, score_prompt=True)
    assert met_garbage(client) and not scheduler.prefix_cache
    assert not any(isinstance(event, PromptLogprobs) for event in client.events)


@pytest.mark.parametrize("model_type", CONFIGS)
def test_only_the_culprit_of_a_batch_fails(model_type, monkeypatch):
    scheduler = scheduler_of(model_type)
    poison(scheduler.model, monkeypatch)
    shuns, says = (Penalties({POISON: bias}) for bias in (-1e3, 1e3))
    alone = ask(scheduler_of(model_type), TEXT[:9], 6, penalties=shuns).reply
    bystander = Client(scheduler, TEXT[:9], 6, penalties=shuns)
    culprit = ask(scheduler, TEXT[20:25], penalties=says)
    assert met_garbage(culprit) and culprit.reply == [POISON]
    assert bystander.reply == alone and len(scheduler.prefix_cache) == 1


def test_what_it_stored_before_the_fault_showed_is_taken_back(tmp_path, monkeypatch):
    with closing(DiskFolder(tmp_path)) as folder:
        ask(scheduler_of(folder=folder), TEXT[60:80], 1)
    others = set(tmp_path.iterdir())
    spoil_logits(monkeypatch, 42)
    with closing(DiskFolder(tmp_path)) as folder:
        client = ask(scheduler_of(folder=folder), TEXT[:40])
        assert met_garbage(client) and len(client.reply) == 3
        assert set(tmp_path.iterdir()) == others != set()


def test_files_that_led_to_garbage_are_not_tried_again(tmp_path, monkeypatch):
    with closing(DiskFolder(tmp_path)) as folder:
        ask(scheduler_of(folder=folder), TEXT[:40], 0)
    spoil_logits(monkeypatch, 0)
    with closing(DiskFolder(tmp_path)) as folder:
        client = ask(scheduler_of(folder=folder), TEXT[:40])
    assert client.generation.statistics.reused_tokens == 39 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_prompt_without_logits_leaves_no_garbage(model_type, tmp_path, monkeypatch):
    prompt = [*TEXT[:25], POISON, *TEXT[25:60]]
    with monkeypatch.context() as faulty, closing(DiskFolder(tmp_path)) as folder:
        poison((scheduler := scheduler_of(model_type)).model, faulty)
        stored = ask(scheduler_of(model_type, folder=folder), prompt, 0)
        cancelled = Client(scheduler, prompt)
        for _ in range(2):
            tick(scheduler)
        scheduler.cancel(cancelled.generation)
    assert met_garbage(stored) and not list(tmp_path.iterdir())
    assert ask(scheduler, prompt, 1).statistics.reused_tokens == 0


@pytest.mark.parametrize("value", [mx.nan, -mx.inf])
def test_a_cache_is_dropped_for_one_value_that_no_logit_shows(value):
    scheduler = scheduler_of("deepseek_v4")
    client = Client(scheduler, TEXT[:12])
    tick(scheduler)
    buffers = scheduler.batches[0].cache.store.buffers
    name = next(n for n, x in buffers.items() if "index" in n and isinstance(x, Tape))
    scheduler.flush()
    buffers[name].parts[0][0, 0, 0] = value
    scheduler.cancel(client.generation)
    assert ask(scheduler, TEXT[:12], 1).statistics.reused_tokens == 0


@pytest.mark.parametrize(("kind", "drafts"), [("one NaN", 0), ("zeros", 0), ("all NaN", 3)])
def test_stock_mlx_lm_notices_after_one_token(kind, drafts, monkeypatch):
    spoil_logits(monkeypatch, 7, kind)
    steps = generate_step(mx.array(TEXT[:5]), drafting_model("hy_v4", "mtp", drafts))
    assert len(list(itertools.islice(steps, 3 + 1))) == 4
    with pytest.raises(GarbageError):
        next(steps)


def test_logits_that_the_caller_leaves_are_not_computed(monkeypatch):
    spoil_logits(monkeypatch, 0)
    model = drafting_model("hy_v4", "mtp", 0)
    cache = model.make_cache()
    for token in TEXT[:4]:
        model(mx.array([[token]]), cache)  # reading them would raise
    assert cache[0].offset == 4


@contextmanager
def stock_generator(monkeypatch, folder):
    """`mlx_lm.server` without its HTTP: a function from a prompt to its responses."""
    started = []
    monkeypatch.setattr("sys.argv", ["server", "--model", str(folder)])
    monkeypatch.setattr(server, "_run_http_server", lambda _, __, each: started.append(each))
    server.main()
    (generator,) = started

    def complete(prompt):
        arguments = server.GenerationArguments(
            server.ModelDescription("default_model", "default_model", None),
            server.SamplingArguments(0.0, 1.0, 0, 0.0, 0.0, 0.0),
            server.LogitsProcessorArguments(None, 0.0, 20, 0.0, 20, 0.0, 20),
            stop_words=[],
            max_tokens=4,
            num_draft_tokens=0,
            logprobs=False,
            top_logprobs=0,
            seed=None,
            chat_template_kwargs=None,
        )
        request = server.CompletionRequest("text", prompt, [], None, None)
        return list(generator.generate(request, arguments)[1])

    try:
        yield complete
    finally:
        generator.stop_and_join()


def test_a_prompt_whose_last_chunk_is_one_token_is_checked_too(monkeypatch):
    spoil_logits(monkeypatch, 4)
    steps = generate_step(mx.array(TEXT[:2]), drafting_model("hy_v4", "mtp", 0))
    with pytest.raises(GarbageError):
        list(itertools.islice(steps, 8))


def test_a_stock_batch_notices(monkeypatch):
    spoil_logits(monkeypatch, 6)
    with closing(BatchGenerator(drafting_model("hy_v4", "mtp", 0), max_tokens=8)) as batch:
        batch.insert([TEXT[:3], TEXT[5:10]])
        with pytest.raises(GarbageError):
            for _ in range(8):
                batch.next()


def test_the_stock_server_fails_that_reply_alone(monkeypatch):
    spoil_logits(monkeypatch, 12)
    with stock_generator(monkeypatch, SAMPLES / "hy_v4") as complete:
        with pytest.raises(GarbageError):
            complete("one two three " * 8)
        assert complete("one")[-1].finish_reason
