"""Small models with drafters, and ways to see and to script their drafts."""

import copy
from functools import cache

import mlx.core as mx

from devtools.tiny import tiny_model
from mlx_hyds.cache import Cache
from mlx_hyds.draft import Lookahead
from mlx_hyds.draft.proposer import Drafts, Proposer
from mlx_hyds.models.draft_steps import Proposal
from mlx_hyds.models.drafter import Chooser
from mlx_hyds.plugin.cache import HydsCache

DRAFTERS = [("deepseek_v4", "mtp"), ("deepseek_v4", "dspark"), ("hy_v4", "mtp")]
SNAPSHOT_INTERVAL = 16
# Groups short enough for a few dozen tokens to close several, and to pass several snapshots.
CHANGES = {"deepseek_v4": {"compress_rate_hca": 8}, "hy_v4": {}}


@cache
def _shared(model_type, kind):
    model = tiny_model(model_type, drafter=kind, **CHANGES[model_type])
    model.new_cache = lambda: Cache(SNAPSHOT_INTERVAL)
    model.make_cache = lambda: [HydsCache(SNAPSHOT_INTERVAL) for _ in model.layers]
    return model


def drafting_model(model_type, kind, depth=3):
    model = _shared(model_type, kind)
    model.drafting, model.draft_depth = Lookahead(), depth
    return model


def prefilled(model, tokens):
    cache = model.make_cache()
    model(mx.array([tokens]), cache)
    return cache


def draft_logits(model, cache, token, drafts):
    """[drafts, vocabulary]: what the drafter's choices are made from, if it chooses `drafts`."""
    state, seen = copy.deepcopy(cache[0]), []
    state.recompute_pending(model.forward)

    class Scripted(Chooser):
        def pick(self, scores):
            seen.append(scores[0, 0])
            return mx.array([[drafts[len(seen) - 1]]])

    drafter, depth = model.drafter, len(drafts)
    step = Proposal([state.offset], drafter.span(depth), mx.array([[token]]), state.store)
    drafter.propose(step, depth, Scripted(model.logits))
    return mx.stack(seen)


def script(monkeypatch, model, text, accepted):
    """Makes the first `accepted(position)` drafts those of `text`, and only the next one wrong.

    Returns a list that receives each round's position and count.
    """
    rounds = []

    def drafts_at(position, depth):
        drafts = (text[position + 1 :] + [0] * depth)[:depth]
        rounds.append((position, count := min(accepted(position), depth)))
        if count < depth:
            drafts[count] = (drafts[count] + 1) % model.config.vocab_size
        return drafts

    def propose(self, network, store, tokens, positions, depth, noise, masked, outcome=None):
        starts = positions if outcome is None else [positions[n] for n in outcome.tolist()]
        drafts = [drafts_at(start, depth) for start in starts]
        return Drafts(mx.concatenate([tokens, mx.array(drafts, mx.uint32)], axis=1))

    monkeypatch.setattr(Proposer, "__call__", propose)
    monkeypatch.setattr("mlx_hyds.draft.lookup.History.match", lambda *_: None)
    return rounds
