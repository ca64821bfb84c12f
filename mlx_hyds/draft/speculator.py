"""Plans, runs and accounts for rounds of drafts. The engine and the look-ahead both use it."""

import time
from collections.abc import Callable, Sequence

import mlx.core as mx

from mlx_hyds.cache import Cache
from mlx_hyds.draft.lookup import LONG_MATCH, History
from mlx_hyds.draft.policy import STEP, DraftPlan, DraftPolicy, DraftSource
from mlx_hyds.draft.stats import Stats
from mlx_hyds.models.drafter import Choose, likeliest
from mlx_hyds.models.network import Network
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.settings import MAX_DRAFTS

# Decoding runs a step ahead of the GPU, so steps keep the GPU's pace only from a run's third on.
UNSTEADY_STEPS = 2
# A round begins with the GPU idle. It gets work every few blocks, while the rest is being built.
BLOCKS_PER_SUBMISSION = 4

Proposer = Callable[[Network, Cache, mx.array, DraftPlan, Sequence[int], Choose], mx.array]


def propose(
    network: Network,
    cache: Cache,
    token: mx.array,
    plan: DraftPlan,
    found: Sequence[int],
    choose: Choose,
) -> mx.array:
    """[1, 1 + depth]: `token`, and then the drafter's drafts or those `found` in the context."""
    token = network.in_vocabulary(token)
    if plan.source is DraftSource.DRAFTER:
        assert network.drafter is not None
        position = cache.rows[0].length
        drafts = network.drafter.propose(token, position, cache.store, plan.depth, choose)
    else:
        drafts = [network.in_vocabulary(mx.array([found[: plan.depth]]))]
    return mx.concatenate([token, *drafts], axis=1)


class Speculator:
    """One model's draft policy, with the clock and the counts that it learns from."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock, self.policy, self.stats = clock, DraftPolicy(), Stats()
        self.propose: Proposer = propose

    def take_stats(self) -> Stats:
        """Returns the counts since the last call of this, and starts new ones."""
        stats, self.stats = self.stats, Stats(step_seconds=self.stats.step_seconds)
        return stats

    def plan(
        self,
        network: Network,
        history: History,
        context: int,
        wanted: int = MAX_DRAFTS,
        wait: Callable[[], None] | None = None,
    ) -> tuple[DraftPlan, list[int]]:
        """How to draft at most `wanted` tokens next, and the drafts that the context offers.

        If `history` lacks a token that the GPU is still choosing, `wait` must add it. Only a round
        waits for that token, which may then end the match.
        """
        plan, found = self._plan(network, history, context, wanted)
        if plan.depth and wait is not None:
            wait()
            hoped, (plan, found) = plan, self._plan(network, history, context, wanted)
            if not plan.depth:
                self.policy.judged(hoped, accepted=0)
        return plan, found

    def _plan(
        self, network: Network, history: History, context: int, wanted: int
    ) -> tuple[DraftPlan, list[int]]:
        fixed, room = network.draft_depth, network.config.max_position_embeddings - context - 1
        deepest = min(MAX_DRAFTS if fixed is None else fixed, room, wanted)
        if deepest <= 0:
            return STEP, []
        offers, found = {}, []
        if (drafter := network.drafter) is not None:
            offers[DraftSource.DRAFTER] = drafter.deepest(deepest)
        if (match := history.match(deepest)) is not None:
            long = match.length == LONG_MATCH
            offers[DraftSource.LONG_MATCH if long else DraftSource.SHORT_MATCH] = deepest
            found = match.following
        return self.policy.choose(offers, context, fixed is not None), found

    def verify(
        self,
        network: Network,
        cache: Cache,
        token: mx.array,
        plan: DraftPlan,
        found: Sequence[int] = (),
        choose: Choose = likeliest,
    ) -> tuple[mx.array, mx.array]:
        """Runs `token` [1, 1] and its drafts in one pass, which adds them all to the cache.

        Returns their ids [1, 1 + depth] and logits. The caller trims the drafts that it rejects.
        """
        ids = self.propose(network, cache, token, plan, found, choose)
        mx.async_eval(ids)
        with cache.advancing(ids.shape, ids) as step:
            return ids, network.forward(step, watch=_submit)

    def count_round(self, plan: DraftPlan, accepted: int, context: int, seconds: float) -> None:
        self.policy.judged(plan, accepted)
        self.policy.timed(plan, context, seconds)
        self.stats.rounds += 1
        self.stats.drafted += plan.depth
        self.stats.accepted += accepted
        self.stats.round_seconds += seconds

    def time_step(self, steps_in_a_row: int, context: int, seconds: float) -> None:
        if steps_in_a_row > UNSTEADY_STEPS:
            self.policy.timed(STEP, context, seconds)
            self.stats.step_seconds = self.policy.seconds(STEP, context)


def _submit(block: int, streams: Streams) -> None:
    if block % BLOCKS_PER_SUBMISSION == 0:
        mx.async_eval(streams.branch)
