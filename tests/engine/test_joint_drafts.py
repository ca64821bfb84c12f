"""Requests that share rounds of drafts get the replies that they get alone, without drafts."""

import random
from dataclasses import replace

import mlx.core as mx
import mlx_lm
import pytest

from devtools.drafting import DRAFTERS, drafting_model, prefilled
from devtools.engines import GREEDY, Client, run, tick
from devtools.stand_ins import write_babbler
from devtools.tiny import random_tokens, tiny_model
from mlx_hyds.cache import Cache
from mlx_hyds.draft.policy import NO_DRAFTS, DraftPlan, DraftPolicy, DraftSource, RoundPlan
from mlx_hyds.draft.proposer import Drafts
from mlx_hyds.draft.speculator import Speculator
from mlx_hyds.engine.generation import Generation
from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.engine.options import Penalties, Sampling
from mlx_hyds.engine.sampling import Slot, sample
from mlx_hyds.engine.scheduler import Scheduler
from mlx_hyds.errors import GarbageError
from mlx_hyds.models.network import Network
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.runtime.linears import MAX_ROWS
from mlx_hyds.tools.bench.timing import NoText

SEED = 0
TEXT = random_tokens(200, seed=4)[0].tolist()
# The hotter, the more the shared noise decides, so even a random drafter is often right.
SAMPLINGS = [GREEDY, Sampling(temp=1.5, top_p=0.98), Sampling(temp=6)]
GRAMMAR = 'start: ("abc" /[d-e]/)+'
every_drafter = pytest.mark.parametrize(("model_type", "kind"), DRAFTERS)
one_of_each_model = pytest.mark.parametrize(("model_type", "kind"), DRAFTERS[1:])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = write_babbler(tmp_path_factory.mktemp("model"), "hy_v4", num_hidden_layers=1)
    return mlx_lm.load(str(folder))[1]


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(Speculator, "drafts_ahead", lambda _: True)
    monkeypatch.setattr("mlx_hyds.engine.scheduler.CHECK_INTERVAL", 1)


class AnyPlan(DraftPolicy):
    """Takes what is offered at random: a clock could make a policy choose any of it."""

    def __init__(self, seed):
        super().__init__()
        self.rng = random.Random(seed)

    def choose(self, offers, context, fixed):
        drafter = self.rng.choice([DraftSource.DRAFTER, DraftSource.MASKED_DRAFTER])
        if not any(drafter in row.depths for row in offers):
            drafter = DraftSource.DRAFTER
        chance = self.rng.choice([0, 0.7, 1, 1, 1])
        return RoundPlan([self.any_of(row.depths, drafter, chance) for row in offers])

    def any_of(self, depths, drafter, chance):
        sources = [each for each in depths if each.is_match or each is drafter]
        if not sources or self.rng.random() >= chance:
            return NO_DRAFTS
        source = self.rng.choice([*sources, sources[-1]])
        return DraftPlan(source, min(self.rng.randint(1, 2 * depths[source]), depths[source]))


def scheduler_of(model):
    return Scheduler(model, MemoryBudget.measure(model))


def assert_replied_as_alone(model, client, tokenizer=None):
    """Each token must be the sampler's choice from one cold pass over the prompt and the reply."""
    request, reply = client.generation.request, client.reply
    assert client.statistics.finish_reason == "interrupted" or len(reply) == request.max_tokens
    fresh, ids = Generation(request, tokenizer or NoText(), print), mx.array(request.tokens + reply)
    with plain():
        logits = model(ids[None, :-1])[0, len(request.tokens) - 1 :]
    masks = enumerate(fresh.allowed(logits.shape[1], reply[:-1]), len(request.tokens))
    slots = [Slot(fresh.sampler, position, ids[:position], mask) for position, mask in masks]
    assert reply == sample(logits, slots).tolist()


def draw_request(rng, tokenizer, number, longest):
    start = rng.randrange(150)
    request = {
        "tokens": TEXT[start : start + rng.choice([1, 6, 15, 30])],
        "max_tokens": rng.randint(longest // 2, longest),
        "sampling": SAMPLINGS[-1 - number % 3],
        "seed": number,
        "penalties": Penalties(presence_penalty=rng.choice([0, 0.5])),
        "top_logprobs": rng.choice([None, 2]),
    }
    if number % 2:  # its prompt gives matches, and its replies end only at their limit
        request["tokens"] = tokenizer.encode("abcdabce" * 2, add_special_tokens=False)
        request["penalties"] = replace(request["penalties"], logit_bias={1: -100})
        request |= {"grammar": GRAMMAR, "tokenizer": tokenizer}
    return request


def record_rounds(monkeypatch):
    """Returns a list that receives the rows' plans and accepted counts of each joint round."""
    rounds, count_round = [], Speculator.count_round

    def recorded(self, replies, plan, accepted, *rest):
        assert len(replies) * (1 + plan.depth) <= MAX_ROWS
        assert all(count <= row.depth for row, count in zip(plan.rows, accepted, strict=True))
        if len(replies) > 1:
            rounds.append((plan.rows, accepted))
        count_round(self, replies, plan, accepted, *rest)

    monkeypatch.setattr(Speculator, "count_round", recorded)
    return rounds


def run_together(model, requests, seed):
    """While some of the requests share a batch, memory runs out. Later one is cancelled."""
    model.draft_depth, model.drafting.policy = None, AnyPlan(seed)
    scheduler, rng, clients = scheduler_of(model), random.Random(seed), []
    memory, joint_ticks, paused = scheduler.memory, 0, False
    while len(clients) < len(requests) or not scheduler.idle:
        if len(clients) < len(requests) and (len(clients) < 3 or rng.random() < 0.4):
            clients.append(Client(scheduler, **requests[len(clients)]))
        shared = next((x.generations for x in scheduler.batches if len(x.generations) > 1), [])
        joint_ticks += bool(shared)
        if shared and joint_ticks == 3:
            scheduler.memory = replace(memory, cache_budget=0)
        if shared and joint_ticks == 6:
            scheduler.cancel(rng.choice(shared))
        tick(scheduler)
        scheduler.memory = memory
        paused |= any(each.statistics.reply_tokens for each in scheduler.waiting)
    assert paused and any(each.statistics.finish_reason == "interrupted" for each in clients)
    return clients


@every_drafter
def test_any_mix_of_drafts_grammars_pauses_and_cancellations(
    model_type, kind, tokenizer, monkeypatch
):
    model, rng = drafting_model(model_type, kind), random.Random(SEED)
    requests = [draw_request(rng, tokenizer, number, 28) for number in range(5)]
    rounds = record_rounds(monkeypatch)
    for client in run_together(model, requests, SEED):
        assert_replied_as_alone(model, client, tokenizer)

    assert max(len(rows) * (1 + RoundPlan(rows).depth) for rows, _ in rounds) >= MAX_ROWS - 1
    assert any(len({row.depth for row in rows}) > 1 for rows, _ in rounds)
    assert any(len(set(accepted) - {0}) > 1 for _, accepted in rounds)
    kept = [{x.uses_drafter for x, n in zip(*each, strict=True) if n} for each in rounds]
    assert {True, False} in kept  # the drafter's and copied drafts, in one round


@pytest.mark.slow
@one_of_each_model
def test_on_the_kernels(model_type, kind, tokenizer, monkeypatch, metal):
    model, rng = drafting_model(model_type, kind), random.Random(SEED)
    requests = [draw_request(rng, tokenizer, number, 24) for number in range(3)]
    rounds = record_rounds(monkeypatch)
    for client in run_together(model, requests, SEED):
        assert_replied_as_alone(model, client, tokenizer)
    assert any(len(set(accepted)) > 1 for _, accepted in rounds)


@pytest.mark.slow
@one_of_each_model
def test_on_the_kernels_a_joint_round_has_the_bits_of_single_steps(model_type, kind, metal):
    """The rows close different numbers of groups, and only the longer one chooses its keys."""
    model, starts, depths = drafting_model(model_type, kind), [30, 5], [2, 1]
    with plain():
        caches = [prefilled(model, TEXT[:start])[0] for start in starts]
    ids = mx.array([TEXT[start : start + 6] for start in starts], mx.uint32)
    drafts = Drafts(ids, mx.arange(6) <= mx.array(depths)[:, None])
    together = model.drafting.verify(model, Cache.joined(caches), drafts)
    for row, (cache, depth) in enumerate(zip(caches, depths, strict=True)):
        for n in range(1 + depth):
            alone = Network.__call__(model, ids[row : row + 1, n : n + 1], cache)
            assert mx.array_equal(together[row, n], alone[0, 0])


@pytest.mark.slow
def test_joint_rounds_are_replayed_from_traces(monkeypatch):
    for module in ("models.network", "draft.proposer"):
        monkeypatch.setattr(f"mlx_hyds.{module}.kernel_choice", lambda: "any")
    monkeypatch.setattr("mlx_hyds.models.tracing.BUILDS_BEFORE_TRACING", 1)
    model = tiny_model("deepseek_v4", drafter="dspark")
    model.draft_depth, rounds, builds, build = 3, record_rounds(monkeypatch), [], Network._pass
    monkeypatch.setattr(Network, "_pass", lambda *args: builds.append(args) or build(*args))
    scheduler = scheduler_of(model)
    clients = [Client(scheduler, TEXT[:n], 40, SAMPLINGS[-1], seed=n) for n in (7, 18)]
    run(scheduler)
    assert 0 < sum(step.batch == 2 and step.length > 1 for _, step, *_ in builds) < len(rounds) - 3
    for client in clients:
        assert_replied_as_alone(model, client)


@every_drafter
def test_garbage_in_one_row_of_a_round_fails_only_that_request(model_type, kind, monkeypatch):
    """Nor does it reach the other row's padding, which stays in that row's buffers."""
    model, rounds = drafting_model(model_type, kind, 1), record_rounds(monkeypatch)
    scheduler = scheduler_of(model)
    culprit, other = Client(scheduler, TEXT[20:25], 99), Client(scheduler, TEXT[:9], 8)
    for _ in range(3):
        tick(scheduler)
    scheduler.flush()
    (batch,) = scheduler.batches
    for buffer in batch.cache.store.buffers.values():
        if mx.issubdtype(buffer.parts[0].dtype, mx.floating):
            buffer.parts[0][0] = mx.nan
    plan = RoundPlan([DraftPlan(DraftSource.DRAFTER, 5), DraftPlan(DraftSource.DRAFTER, 1)])
    with monkeypatch.context() as once:
        once.setattr(Speculator, "plan", lambda *_: plan)
        tick(scheduler)
    assert rounds[-1][0] == plan.rows and isinstance(culprit.events[-1].error, GarbageError)
    run(scheduler)
    assert_replied_as_alone(model, other)
    again = Client(scheduler, TEXT[:9] + other.reply, 1)
    run(scheduler)
    assert again.statistics.reused_tokens == 16
