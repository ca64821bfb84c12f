"""The ways that drafts are made cheaply, against the drafter's plain logits."""

import copy

import mlx.core as mx
import mlx.nn as nn
import pytest

from devtools.drafting import DRAFTERS, draft_logits, drafting_model, prefilled
from devtools.tiny import random_tokens, relative_error, tiny_model
from mlx_hyds.cache import Cache
from mlx_hyds.draft import proposer
from mlx_hyds.draft.policy import DraftPlan, DraftSource, RoundPlan
from mlx_hyds.draft.proposer import Noise
from mlx_hyds.models.drafter import DRAFT_HEAD
from mlx_hyds.models.fill import fill_cache
from mlx_hyds.ops.runtime.dispatch import recording
from mlx_hyds.plugin.cache import HydsCache

TEXT = random_tokens(300, seed=8)[0].tolist()
PLAN = DraftPlan(DraftSource.DRAFTER, 3)
KEYS = mx.random.split(mx.random.key(0), 6)
every_drafter = pytest.mark.parametrize(("model_type", "kind"), DRAFTERS)


def drafts_after(model, length, plan=PLAN, noise=None):
    cache = prefilled(model, TEXT[:length])[0]
    token = mx.array([[TEXT[length]]], mx.uint32)
    return cache, model.drafting.draft(model, cache, token, RoundPlan([plan]), noise)


@every_drafter
def test_drafts_are_the_argmax_under_the_sampler_s_noise(model_type, kind, monkeypatch):
    monkeypatch.setattr(proposer, "low_bit_copy", lambda head: None)
    monkeypatch.setattr(proposer, "MARKOV_CANDIDATES", 200)
    model, noise = drafting_model(model_type, kind), Noise(KEYS[:3], mx.array(1.0))
    cache, drafts = drafts_after(model, 20, noise=noise)
    token, *made = drafts.ids[0].tolist()
    scores = draft_logits(model, [cache], token, made) + noise.values(320)
    assert made == mx.argmax(scores, axis=1).tolist()


@every_drafter
def test_drafting_draws_nothing_from_the_sampler_s_random_state(model_type, kind):
    model = drafting_model(model_type, kind)
    mx.random.seed(0)
    expected = mx.random.uniform()
    mx.random.seed(0)
    drafts_after(model, 3)
    assert mx.random.uniform() == expected
    assert model.drafting.proposer.prepare(model).head.bits == DRAFT_HEAD.bits


@every_drafter
def test_drafts_queued_ahead_are_those_made_afterwards(model_type, kind):
    model, sampled = drafting_model(model_type, kind), mx.array([TEXT[21:25]], mx.uint32)
    cache, plan = prefilled(model, TEXT[:24])[0], RoundPlan([PLAN])  # has verified 20 to 23
    for accepted in (0, 2, 3):
        outcome, noise = mx.array([accepted], mx.uint32), Noise(KEYS, mx.array(1.0))
        _, ahead = model.drafting.draft_ahead(model, cache, plan, sampled, outcome, noise)
        later = Noise(KEYS[accepted : accepted + 3], noise.temp)
        assert ahead.ids.tolist() == drafts_after(model, 21 + accepted, noise=later)[1].ids.tolist()


@every_drafter
@pytest.mark.parametrize("index_topk", [6, 512], ids=["keys-chosen", "all-keys"])
def test_each_row_of_a_batch_gets_the_drafts_that_it_gets_alone(model_type, kind, index_topk):
    """Now, and when queued behind a deeper round of which each row accepts a different part."""
    model = tiny_model(model_type, drafter=kind, index_topk=index_topk)
    lengths, accepted, temps = [37, 5, 20], [0, 4, 2], mx.array([0.7, 0, 0.2])
    keys = mx.random.split(mx.random.key(1), 3 * 7).reshape(3, 7, 2)
    alone = [
        drafts_after(model, length, noise=Noise(own[n : n + 3], temp))[1].ids[0].tolist()
        for length, n, own, temp in zip(lengths, accepted, keys, temps, strict=True)
    ]
    starts = [length - n for length, n in zip(lengths, accepted, strict=True)]
    cache = Cache.joined([prefilled(model, TEXT[: start + 4])[0] for start in starts])
    sampled = mx.array([TEXT[start : start + 5] for start in starts], mx.uint32)
    plan = RoundPlan([PLAN, DraftPlan(DraftSource.LONG_MATCH, 4), PLAN])
    noise, outcome = Noise(keys, temps[:, None, None]), mx.array(accepted, mx.uint32)
    _, ahead = model.drafting.draft_ahead(model, cache, plan, sampled, outcome, noise)
    cache.trim_rows([4 - n for n in accepted])
    now = model.drafting.run_drafter(model, cache, ahead.ids[:, :1], plan, noise.part(outcome, 3))
    assert ahead.ids.tolist() == now.ids.tolist() == alone


@pytest.mark.slow
@every_drafter
def test_a_traced_drafter_gives_the_drafts_of_a_built_one(model_type, kind, monkeypatch):
    model, noise = drafting_model(model_type, kind), Noise(KEYS[:2], mx.array(1.0))
    plan, built, propose = DraftPlan(DraftSource.DRAFTER, 2), [], type(model.drafter).propose
    cache = prefilled(model, TEXT[:30])[0]

    def drafts():
        cache_copy = copy.deepcopy(cache)
        for length in range(30, 22, -1):
            token = mx.array([[TEXT[length]]], mx.uint32)
            yield model.drafting.draft(
                model, cache_copy, token, RoundPlan([plan]), noise
            ).ids.tolist()
            cache_copy.trim(1)

    expected = list(drafts())
    monkeypatch.setattr(type(model.drafter), "propose", lambda *a: built.append(1) or propose(*a))
    monkeypatch.setattr(proposer, "kernel_choice", lambda: "any")
    assert list(drafts()) == expected and len(built) <= 5


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_the_head_for_drafts_has_four_bits_and_is_no_parameter(bits):
    model = tiny_model("hy_v4", drafter="mtp")
    if bits:
        model.lm_head = nn.QuantizedLinear.from_linear(model.lm_head, 64, bits)
    identity, hidden = model.signer().identity, mx.random.normal((1, 4, 64), key=KEYS[0])
    weights = model.drafting.proposer.prepare(model)
    assert weights.head.bits == 4 and (weights.head is model.lm_head) == (bits == 4)
    assert relative_error(weights.logits(hidden), model.logits(hidden)) < 0.15
    assert model.signer().identity == identity


def test_masked_rows_read_no_experts_are_never_accepted_and_change_no_row_before(monkeypatch):
    model, plan = drafting_model("deepseek_v4", "dspark"), DraftPlan(DraftSource.MASKED_DRAFTER, 5)
    cache, drafts = drafts_after(model, 20, plan)
    live = drafts.live[0].tolist()
    count = sum(live)
    assert 1 < count < 6 and live == [True] * count + [False] * (6 - count)
    assert [token < 320 for token in drafts.acceptable[0].tolist()] == live
    expected = model.drafting.verify(model, copy.deepcopy(cache), drafts._replace(live=None))
    with recording() as calls:
        logits = model.drafting.verify(model, cache, drafts)
    assert relative_error(logits[:, :count], expected[:, :count]) < 1e-5
    routed = [call.result[0][0] for call in calls if call.op.name == "route"]
    assert routed and all((experts[:, 0] >= 0).tolist() == live for experts in routed)


@every_drafter
def test_filling_the_cache_skips_what_the_drafter_does_not_keep(model_type, kind):
    model, ids = drafting_model(model_type, kind), mx.array([TEXT[:230]])
    whole, filled = HydsCache(96), HydsCache(96)
    model(ids, [whole])
    with recording() as calls, filled.advancing(ids.shape, ids) as step:
        list(fill_cache(model, step))
    routed = [call.args[0].shape[1] for call in calls if call.op.name == "route"]
    if model_type == "deepseek_v4":  # the last block runs in pieces, and every other is unread
        assert routed[len(model.layers) - 1 :] == [56, 40, 56, 78]
    for trim in (0, 30, 130):
        caches = [copy.deepcopy(each) for each in (filled, whole)]
        for cache in caches:
            cache.trim(trim)
        assert relative_error(*(draft_logits(model, [each], 7, [8, 9]) for each in caches)) < 2e-5
        assert relative_error(*(model(ids[:, :2], [each]) for each in caches)) < 2e-5
