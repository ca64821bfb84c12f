"""Whatever else is running, a request gets the reply that it would get alone and from cold."""

import random
import weakref
from dataclasses import replace
from functools import cache

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.generate import generate_step

from devtools.drafting import DRAFTERS, drafting_model, script
from devtools.engines import GREEDY, Client, count_tokens_run, run, tick
from devtools.tiny import CONFIGS, random_tokens, tiny_model
from mlx_hyds.cache import Cache
from mlx_hyds.cache.buffers import Packing
from mlx_hyds.draft.speculator import Speculator
from mlx_hyds.engine import prefill
from mlx_hyds.engine.events import Progress, PromptLogprobs, Token
from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.engine.options import Penalties, Sampling
from mlx_hyds.engine.sampling import Slot, sample
from mlx_hyds.engine.scheduler import Scheduler

TEXT = random_tokens(1200, seed=2)[0].tolist()
WARM = Sampling(temp=0.8, top_p=0.95)
both_models = pytest.mark.parametrize("model_type", CONFIGS)


@pytest.fixture(autouse=True)
def short_thresholds(monkeypatch):
    """So that prompts of a few dozen tokens take the paths of long ones."""
    for module in ("prefill", "scheduler"):
        monkeypatch.setattr(f"mlx_hyds.engine.{module}.MIN_BRANCH", 48)
    monkeypatch.setattr(prefill, "MIN_LIKELY_BRANCH", 16)
    monkeypatch.setattr(prefill, "SHORT_CHUNK", 32)
    monkeypatch.setattr(prefill, "SCORED_CHUNK", 32)


@cache
def model_of(model_type):
    model = tiny_model(model_type, num_hidden_layers=3, compress_rate_hca=16)
    model.draft_depth = 0
    return model


def scheduler_of(model, packing=None, chunk=None, **memory):
    return Scheduler(model, replace(MemoryBudget.measure(model, packing), **memory), packing, chunk)


def ask(scheduler, tokens, *args, **options):
    client = Client(scheduler, tokens, *args, **options)
    run(scheduler)
    return client


def alone(model, tokens, *args, **options):
    return ask(scheduler_of(model), tokens, *args, **options).reply


def assert_replied_as_alone(model, client, packing=None):
    """Each token must be the sampler's choice from one cold pass over the prompt and the reply."""
    generation, cache = client.generation, model.make_cache()
    request, ids = generation.request, mx.array([*generation.request.tokens, *client.reply])
    if client.statistics.finish_reason != "interrupted":
        assert len(client.reply) == request.max_tokens
    if packing is not None:
        cache[0].pack(packing)
    if positions := range(len(request.tokens), len(ids)):
        logits = model(ids[None, :-1], cache)[0, positions.start - 1 :]
        slots = [Slot(generation.sampler, position, ids[:position]) for position in positions]
        assert client.reply == sample(logits, slots).tolist()


@both_models
def test_a_greedy_reply_is_stock_mlx_lm_s(model_type):
    model = model_of(model_type)
    for length in (1, 2, 50):
        steps = generate_step(mx.array(TEXT[:length]), model, max_tokens=8)
        assert alone(model, TEXT[:length]) == [token for token, _ in steps]


@pytest.mark.parametrize(
    ("model_type", "packing"),
    [("deepseek_v4", None), ("hy_v4", None), ("deepseek_v4", Packing(32, 8))],
)
def test_requests_that_come_go_and_share_prefixes_reply_as_alone(model_type, packing):
    model, rng = model_of(model_type), random.Random(0)
    scheduler, asked, widest = scheduler_of(model, packing, chunk=48), [], 0
    while len(asked) < 14 or not scheduler.idle:
        if len(asked) < 14 and rng.random() < 0.5:
            tokens, earlier = TEXT[: rng.choice([0, 5, 70])], rng.choice([None, *asked])
            if earlier:
                tokens = (earlier[1] + earlier[0].reply)[: rng.choice([20, 60, 200])]
            tokens = tokens + rng.sample(range(320), rng.choice([1, 3, 40]))
            options = {
                "max_tokens": rng.randint(1, 12),
                "sampling": rng.choice([GREEDY, WARM]),
                "seed": rng.randrange(3),
                "penalties": Penalties(repetition_penalty=rng.choice([0, 1.5])),
            }
            asked.append((Client(scheduler, tokens, **options), tokens))
        if asked and rng.random() < 0.1:
            scheduler.cancel(rng.choice(asked)[0].generation)
        tick(scheduler)
        widest = max([widest, *(len(batch.generations) for batch in scheduler.batches)])
    assert widest > 2 and any(client.statistics.reused_tokens for client, *_ in asked)
    for client, _ in asked:
        assert_replied_as_alone(model, client, packing)


@pytest.mark.parametrize(("model_type", "kind"), DRAFTERS)
@pytest.mark.parametrize("sampling", [GREEDY, WARM])
def test_drafts_change_no_reply_and_leave_the_cache_right(model_type, kind, sampling, monkeypatch):
    monkeypatch.setattr(Speculator, "drafts_ahead", lambda _: True)  # as on a GPU
    options = {"sampling": sampling, "seed": 5, "penalties": Penalties(presence_penalty=1.0)}
    model, counts = drafting_model(model_type, kind, 0), random.Random(1)
    text = TEXT[:20] + alone(model, TEXT[:20], 24, **options)
    model.draft_depth = 4
    assert alone(model, TEXT[:20], 6, **options) == text[20:26]
    script(monkeypatch, model, text, lambda _: counts.randrange(6))
    scheduler = scheduler_of(model)
    first = ask(scheduler, TEXT[:20], 18, **options)
    second = ask(scheduler, text[:38], 6, **options)
    assert first.reply + second.reply == text[20:]
    assert first.statistics.drafts.accepted > 5 and second.statistics.reused_tokens == 37


@both_models
def test_a_retry_and_the_next_turn_run_nothing_that_they_share(model_type, monkeypatch):
    model, prompt = model_of(model_type), TEXT[:68]
    scheduler, lengths = scheduler_of(model), count_tokens_run(monkeypatch)
    first = ask(scheduler, prompt, 40)
    for tokens, passes in [(prompt, [1]), (prompt[:-1] + TEXT[300:310], [9, 1])]:
        lengths.clear()
        again = ask(scheduler, tokens, 1)
        assert (again.statistics.reused_tokens, lengths) == (67, passes)
        assert again.reply == (first.reply[:1] if tokens == prompt else alone(model, tokens, 1))


def test_reused_tokens_are_those_not_run_and_a_branch_is_run_once(monkeypatch):
    scheduler, lengths = scheduler_of(model_of("deepseek_v4")), count_tokens_run(monkeypatch)
    reused = []
    for start in (400, 500, 600):
        lengths.clear()
        client = ask(scheduler, TEXT[:60] + TEXT[start : start + 40], 1)
        reused.append(client.statistics.reused_tokens)
        assert sum(lengths) == 100 - reused[-1]
    assert reused == [0, 0, 60]
    assert client.reply == alone(scheduler.model, TEXT[:60] + TEXT[600:640], 1)


@both_models
def test_prompts_that_arrive_together_run_their_common_start_once(model_type, monkeypatch):
    scheduler, lengths = scheduler_of(model_of(model_type)), count_tokens_run(monkeypatch)
    prompts = [TEXT[:60] + TEXT[start : start + 40] for start in (400, 500, 600)]
    clients = [Client(scheduler, prompt, 4) for prompt in prompts]
    run(scheduler)
    assert [client.statistics.reused_tokens for client in clients] == [0, 60, 60]
    assert sum(lengths) < 60 + 3 * (40 + 4)
    assert_replied_as_alone(scheduler.model, clients[2])


@both_models
def test_each_follower_reuses_all_that_it_waited_for_and_waits_no_longer(model_type):
    scheduler = scheduler_of(model_of(model_type))
    leader = Client(scheduler, TEXT[:230], 1)
    followers = [Client(scheduler, TEXT[:n] + TEXT[400:405], 1) for n in (120, 60, 170)]
    while not followers[1].reply:
        tick(scheduler)
    assert not leader.reply
    run(scheduler)
    assert [each.statistics.reused_tokens for each in followers] == [120, 60, 170]
    assert_replied_as_alone(scheduler.model, followers[0])


def test_nobody_waits_for_a_place_that_the_chunk_under_way_passes():
    scheduler = scheduler_of(model_of("deepseek_v4"))
    Client(scheduler, TEXT[:120], 1)
    tick(scheduler)
    Client(scheduler, TEXT[:70] + TEXT[400:405], 1)
    scheduler.admit()
    assert len(scheduler.prefills) == 2


@pytest.mark.parametrize("question", [5, 40])
def test_the_end_of_the_system_text_outlasts_a_long_chat(question):
    scheduler = scheduler_of(model_of("deepseek_v4"))
    for end in range(40 + question, 330, 35):
        ask(scheduler, TEXT[:end], 0, branches=[40])
    new = ask(scheduler, TEXT[:40] + TEXT[400:410], 2, branches=[40])
    assert new.statistics.reused_tokens == 40
    assert_replied_as_alone(scheduler.model, new)


@pytest.mark.parametrize("end", [55, 64, 72, 80])
def test_a_prompt_may_part_a_little_before_a_branch(end):
    scheduler = scheduler_of(model_of("deepseek_v4"))
    ask(scheduler, TEXT[:end], 0, branches=[44])
    assert ask(scheduler, TEXT[:36] + TEXT[400:410], 0).statistics.reused_tokens == 36


@pytest.mark.parametrize("others", [0, 1])
def test_a_call_that_comes_back_changed_spares_the_reasoning_before_it(others, monkeypatch):
    monkeypatch.setattr("mlx_hyds.engine.generation.MAX_CALL_POINTS", 1)
    monkeypatch.setattr("mlx_hyds.engine.generation._call_tokens", lambda _: range(320))
    scheduler = scheduler_of(model_of("deepseek_v4"))
    for _ in range(others):
        Client(scheduler, TEXT[100:120], 40)
    reply = ask(scheduler, TEXT[:5], 72).reply  # its 33rd token counts as a call's first
    back = ask(scheduler, TEXT[:5] + reply[:33] + TEXT[400:410], 2)
    assert back.statistics.reused_tokens == 38
    assert_replied_as_alone(scheduler.model, back)


@both_models
def test_a_short_request_runs_between_the_layers_of_a_long_one_s_chunk(model_type):
    scheduler = scheduler_of(model_of(model_type))
    long = Client(scheduler, TEXT[:50], 3)
    tick(scheduler)
    short = Client(scheduler, TEXT[500:505], 1)
    tick(scheduler)
    assert len(short.reply) == 1 and long.events == [Progress(0, 49, 0)]
    run(scheduler)
    assert_replied_as_alone(scheduler.model, long)


@both_models
def test_a_long_chunk_reports_its_progress_by_layers(model_type, monkeypatch):
    monkeypatch.setattr(prefill, "LONG_CHUNK", 33)
    events = ask(scheduler_of(model_of(model_type)), TEXT[:37], 0).events
    assert [each.done for each in events if isinstance(each, Progress)] == [0, 0, 18, 36]


@both_models
def test_a_cancel_in_mid_chunk_keeps_the_chunks_before(model_type):
    scheduler = scheduler_of(model_of(model_type), chunk=50)
    client = Client(scheduler, TEXT[:140])
    while Progress(50, 139, 0) not in client.events:
        tick(scheduler)
    tick(scheduler)
    assert scheduler.prefills[0].chunk == 50
    scheduler.cancel(client.generation)
    assert scheduler.idle and client.statistics.finish_reason == "interrupted"
    again = ask(scheduler, TEXT[:140])
    assert again.statistics.reused_tokens == 50
    assert_replied_as_alone(scheduler.model, again)


@pytest.mark.parametrize("when", ["prefill", "decode"])
def test_a_failure_ends_only_its_own_request(when, monkeypatch):
    model = model_of("deepseek_v4")
    expected, scheduler = alone(model, TEXT[:9], 12), scheduler_of(model)
    expected_bad = alone(model, TEXT[20:33], 3)
    assert expected_bad[2] not in expected
    good, bad = Client(scheduler, TEXT[:9], 12), Client(scheduler, TEXT[20:33], 12)
    forward = type(model).forward

    def failing(self, step, *args, **options):
        ids = step.tokens.tolist()
        poisoned = [TEXT[20:32]] == ids if when == "prefill" else [expected_bad[2]] in ids
        if poisoned:
            raise RuntimeError("no such luck")
        return forward(self, step, *args, **options)

    monkeypatch.setattr(type(model), "forward", failing)
    run(scheduler)
    assert good.reply == expected
    with pytest.raises(RuntimeError, match="no such luck"):
        _ = bad.statistics


@pytest.mark.parametrize("copying", ["joined", "select"])
def test_a_failure_to_join_or_split_batches_ends_no_request(copying, monkeypatch):
    model, prompts = model_of("hy_v4"), (TEXT[:5], TEXT[10:15])
    scheduler, original = scheduler_of(model), getattr(Cache, copying)
    clients = [Client(scheduler, prompt, 6) for prompt in prompts]
    while copying == "select" and not any(len(b.generations) > 1 for b in scheduler.batches):
        tick(scheduler)

    def fail_once(*_):
        monkeypatch.undo()
        raise RuntimeError("out of memory")

    monkeypatch.setattr(Cache, copying, fail_once)
    scheduler.memory = replace(scheduler.memory, cache_budget=2**40 * (copying == "joined"))
    monkeypatch.setattr("mlx_hyds.engine.scheduler.CHECK_INTERVAL", 1)
    run(scheduler)
    assert getattr(Cache, copying) == original
    for client in clients:
        assert_replied_as_alone(model, client)


def test_the_error_of_a_failed_request_does_not_hold_its_cache(monkeypatch):
    scheduler = scheduler_of(model := model_of("hy_v4"))
    client = Client(scheduler, TEXT[:5])
    scheduler.admit()
    store = weakref.ref(scheduler.prefills[0].cache.store)
    monkeypatch.setattr(type(model), "forward", lambda *_: 1 / 0)
    run(scheduler)
    assert isinstance(client.events[-1].error, ZeroDivisionError) and store() is None


def test_a_paused_prompt_does_not_count_its_own_work_as_reused():
    scheduler = scheduler_of(model_of("hy_v4"), chunk=8)
    client = Client(scheduler, TEXT[:25], 1)
    tick(scheduler)
    scheduler._set_aside(scheduler.prefills[0], [client.generation])
    scheduler.add(client.generation)
    run(scheduler)
    progress = [event for event in client.events if isinstance(event, Progress)]
    assert progress == [Progress(done, 24, 0) for done in (0, 8, 8, 16, 24)]
    assert client.statistics.reused_tokens == 0


def test_a_stage_with_no_drafter_weighs_a_cache_as_the_one_with_it_does():
    """Or the ranks of a pipeline would evict different prompts, and fall out of step."""
    drafting = drafting_model("hy_v4", "mtp", 2)
    memory = MemoryBudget.measure(drafting)
    stages = [Scheduler(model, memory) for model in (drafting, model_of("hy_v4"))]
    for stage in stages:
        ask(stage, TEXT[:5], 1)
    assert stages[0].prefix_cache.nbytes == stages[1].prefix_cache.nbytes


@pytest.mark.slow
def test_replies_that_outgrow_memory_take_turns_and_say_the_same(monkeypatch):
    monkeypatch.setattr("mlx_hyds.engine.scheduler.HEADROOM", 4)
    monkeypatch.setattr("mlx_hyds.engine.scheduler.CHECK_INTERVAL", 2)
    model = model_of("hy_v4")
    budget = int(2.5 * MemoryBudget.measure(model).row_bytes(250))
    scheduler, paused = scheduler_of(model, cache_budget=budget), False
    prompts = [TEXT[start : start + 240] for start in (0, 300, 600)]
    clients = [Client(scheduler, prompt, 24, WARM) for prompt in prompts]
    while not scheduler.idle:
        tick(scheduler)
        running = (*scheduler.prefills, *scheduler.batches)
        held = sum(array.nbytes for each in running for array in each.cache.arrays())
        assert held + scheduler.prefix_cache.nbytes <= budget
        paused |= any(each.statistics.reply_tokens for each in scheduler.waiting)
    assert paused
    for client in clients:
        assert_replied_as_alone(model, client)


def test_short_requests_do_not_push_out_a_long_conversation_but_time_does():
    model = tiny_model("deepseek_v4", num_hidden_layers=1, dspark_target_layer_ids=[0])
    memory = MemoryBudget.measure(model)
    room = memory.row_bytes(300, 2) + 2 * memory.row_bytes(20, 1)
    scheduler = scheduler_of(model, prefix_cache_budget=room)

    def kept():
        match = scheduler.prefix_cache.find(np.array(TEXT[:299], np.uint32))
        return match is not None and match.reusable == 299

    ask(scheduler, TEXT[:300], 1)
    lasted = 0
    while kept():
        ask(scheduler, TEXT[400 + lasted : 420 + lasted], 0)
        assert scheduler.prefix_cache.nbytes <= room
        lasted += 1
    assert 10 < lasted < 100


@both_models
def test_logprobs_are_the_model_s_own_for_the_prompt_and_the_reply(model_type):
    model = model_of(model_type)
    scheduler = scheduler_of(model)
    ask(scheduler, TEXT[:40], 1)
    other = Client(scheduler, TEXT[200:205], 9)
    client = ask(scheduler, TEXT[:40], 4, WARM, top_logprobs=3, score_prompt=True)
    (prompt,) = (event.logprobs for event in client.events if isinstance(event, PromptLogprobs))
    found = prompt + [event.logprobs for event in client.events if isinstance(event, Token)]
    tokens = mx.array(TEXT[:40] + client.reply)
    expected = nn.log_softmax(model(tokens[None, :-1])[0])
    chosen = mx.take_along_axis(expected, tokens[1:, None], axis=1)[:, 0]
    assert [each.chosen for each in found] == pytest.approx(chosen.tolist(), abs=1e-3)
    assert [token for token, _ in found[-1].top] == mx.argsort(-expected[-1])[:3].tolist()
    assert all(event.logprobs is None for event in other.events if isinstance(event, Token))
    assert ask(scheduler, TEXT[:5], 0).statistics.finish_reason == "length"
