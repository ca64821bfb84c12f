"""Answers one-token calls, from the logits of drafts where it can.

A round runs the given token and some drafts in one pass, moves the cache's offset back to just
after that token, and keeps the other rows of logits. Whenever the next call brings the next
draft, the offset moves on and its row is the answer. The caller does all the sampling, so the
text is what it would have been, and the cache never claims more than it was given.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_hyds import settings
from mlx_hyds.cache import Cache
from mlx_hyds.draft.lookup import LONG_MATCH, History
from mlx_hyds.draft.policy import STEP, DraftPlan, DraftPolicy, DraftSource
from mlx_hyds.draft.stats import Stats
from mlx_hyds.models.network import Network
from mlx_hyds.ops.hyper_connection import Streams

# mlx-lm runs a step ahead of the GPU, so calls keep the GPU's pace only from a run's third on.
UNSTEADY_STEPS = 2
# A round begins with the GPU idle. It gets work every few blocks, while the rest is being built.
BLOCKS_PER_SUBMISSION = 4

Proposer = Callable[[Network, Cache, mx.array, DraftPlan, Sequence[int]], mx.array]


@dataclass
class Round:
    plan: DraftPlan
    ids: mx.array  # [1, 1 + depth]: the token that began it, and the drafts
    logits: mx.array  # [1, 1 + depth, vocabulary]
    accepted: int = 0

    def expects(self, token: int) -> bool:
        ids: Any = self.ids.tolist()  # finished before the logits were, so this does not wait
        return ids[0][self.accepted + 1 : self.accepted + 2] == [token]


@dataclass
class Run:
    """Consecutive one-token calls on a cache. Any other change to the cache ends it."""

    history: History
    unread: list[mx.array] = field(default_factory=list)  # tokens that the GPU may still owe
    round: Round | None = None  # if the last pass was one
    steps: int = 0  # since the last wait for the GPU
    began: float = 0.0  # the last pass

    def read(self) -> None:
        for token in self.unread:
            self.history.append(int(token.item()))  # type: ignore[arg-type]
        self.unread.clear()


class Lookahead:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock, self.policy, self.stats = clock, DraftPolicy(), Stats()
        self.propose: Proposer = propose

    def take_stats(self) -> Stats:
        """Those since the last call of this."""
        stats, self.stats = self.stats, Stats(step_seconds=self.stats.step_seconds)
        return stats

    def __call__(self, network: Network, cache: Cache, token: mx.array) -> mx.array:
        """Logits [1, 1, vocabulary] for `token` [1, 1], which is added to the one-row `cache`."""
        run, cache.memo = cache.memo, None  # a call that is interrupted ends the run too
        if isinstance(run, Run):
            logits = self._continue(network, cache, token, run)
        else:
            # The first call is a step, which leaves the drafter the features that it starts from.
            run = Run(History(np.array(cache.tokens())), [token])
            logits = self._step(network, cache, token, run)
        cache.memo = run
        return logits

    def _continue(self, network: Network, cache: Cache, token: mx.array, run: Run) -> mx.array:
        self.policy.tokens += 1
        run.read()  # the last call's token, which the caller has waited for already
        run.unread.append(token)
        if (last := run.round) is not None:
            run.read()
            if last.expects(run.history.tokens[-1]):
                cache.rows[0].computed += 1
                last.accepted += 1
                return last.logits[:, last.accepted, None]
        self._account(run, cache.rows[0].length)

        plan, found = self._plan(network, cache, run)
        if plan.depth and run.unread:
            run.read()  # a round has to wait for the token, which may end the match
            hoped, run.steps = plan, 0
            plan, found = self._plan(network, cache, run)
            if not plan.depth:
                self.policy.judged(hoped, accepted=0)
        if not plan.depth:
            return self._step(network, cache, token, run)
        run.began, run.steps = self.clock(), 0
        run.round = speculate(network, cache, token, plan, found, self.propose)
        return run.round.logits[:, :1]

    def _account(self, run: Run, context: int) -> None:
        seconds = self.clock() - run.began
        if (last := run.round) is not None:
            self.policy.judged(last.plan, last.accepted)
            self.policy.timed(last.plan, context, seconds)
            self.stats.rounds += 1
            self.stats.drafted += last.plan.depth
            self.stats.accepted += last.accepted
            self.stats.round_seconds += seconds
        elif run.steps > UNSTEADY_STEPS:
            self.policy.timed(STEP, context, seconds)
            self.stats.step_seconds = self.policy.seconds(STEP, context)

    def _plan(self, network: Network, cache: Cache, run: Run) -> tuple[DraftPlan, list[int]]:
        """The plan, and the drafts that the context offers."""
        fixed, context = network.draft_depth, cache.rows[0].length
        room = network.config.max_position_embeddings - context - 1
        deepest = min(settings.MAX_DRAFTS if fixed is None else fixed, room)
        offers, found = {}, []
        if (drafter := network.drafter) is not None:
            offers[DraftSource.DRAFTER] = drafter.deepest(deepest)
        if (match := run.history.match(deepest)) is not None:
            source = (
                DraftSource.LONG_MATCH if match.length == LONG_MATCH else DraftSource.SHORT_MATCH
            )
            offers[source], found = deepest, match.following
        return self.policy.choose(offers, context, fixed is not None), found

    def _step(self, network: Network, cache: Cache, token: mx.array, run: Run) -> mx.array:
        run.began, run.round = self.clock(), None
        run.steps += 1
        self.stats.steps += 1
        return Network.__call__(network, network.in_vocabulary(token), cache)


def propose(
    network: Network, cache: Cache, token: mx.array, plan: DraftPlan, found: Sequence[int]
) -> mx.array:
    """[1, 1 + depth]: `token`, and the drafts."""
    token = network.in_vocabulary(token)
    if plan.source is DraftSource.DRAFTER:
        assert network.drafter is not None
        drafts = network.drafter.propose(token, cache.rows[0].length, cache.store, plan.depth)
    else:
        drafts = [network.in_vocabulary(mx.array([found[: plan.depth]]))]
    return mx.concatenate([token, *drafts], axis=1)


def speculate(
    network: Network,
    cache: Cache,
    token: mx.array,
    plan: DraftPlan,
    found: Sequence[int] = (),
    proposer: Proposer = propose,
) -> Round:
    """Proposes, verifies and rewinds: `cache` gains `token` alone."""
    ids = proposer(network, cache, token, plan, found)
    mx.async_eval(ids)
    logits = cache.advance(lambda step: network.forward(step, watch=_submit), ids.shape, ids)
    cache.trim(plan.depth)
    mx.async_eval(logits)  # the next call may come from another thread
    return Round(plan, ids, logits)


def _submit(block: int, streams: Streams) -> None:
    if block % BLOCKS_PER_SUBMISSION == 0:
        mx.async_eval(streams.branch)
