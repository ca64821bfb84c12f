"""Plans, runs and accounts for rounds of drafts. The engine and the look-ahead both use it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_hyds.cache import Cache
from mlx_hyds.draft.lookup import LONG_MATCH, History
from mlx_hyds.draft.policy import STEP, DraftPlan, DraftPolicy, DraftSource
from mlx_hyds.draft.proposer import Drafts, Noise, Proposer
from mlx_hyds.models.network import Network
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.settings import MAX_COPIED_DRAFTS, MAX_DRAFTS

# Decoding runs a step ahead of the GPU, so steps keep the GPU's pace only from a run's third on.
UNSTEADY_STEPS = 2
# A round begins with the GPU idle. It gets work every few blocks, while the rest is being built.
BLOCKS_PER_SUBMISSION = 4


@dataclass
class DraftStats:
    """What drafting has achieved. A round counts once it is over, so a reply's last may not."""

    steps: int = 0  # one-token passes, without drafts
    rounds: int = 0  # passes that verified drafts
    drafted: int = 0
    accepted: int = 0
    round_seconds: float = 0.0
    step_seconds: float | None = None  # of one step; a fixed depth may leave it unmeasured

    @property
    def tokens(self) -> int:
        return self.steps + self.rounds + self.accepted

    @property
    def acceptance(self) -> float:
        return self.accepted / max(self.drafted, 1)

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / max(self.steps + self.rounds, 1)

    @property
    def gain(self) -> float | None:
        """The speed, over that of steps alone."""
        if not self.rounds or not self.step_seconds:
            return None
        return self.tokens / (self.steps + self.round_seconds / self.step_seconds)

    def __str__(self) -> str:
        if not self.rounds:
            return "no drafts"
        text = f"{self.acceptance:.0%} of drafts accepted, {self.tokens_per_pass:.2f} tokens a pass"
        return text if self.gain is None else f"{text}, {self.gain:.2f}x speed"


class Speculator:
    """One model's draft policy, with the clock and the counts that it learns from."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock, self.policy, self.stats = clock, DraftPolicy(), DraftStats()
        self.proposer = Proposer()

    def take_stats(self) -> DraftStats:
        """Returns the counts since the last call of this, and starts new ones."""
        stats, self.stats = self.stats, DraftStats(step_seconds=self.stats.step_seconds)
        return stats

    def count_into(self, stats: DraftStats) -> None:
        """From now on adds to `stats`, which are one reply's."""
        stats.step_seconds, self.stats = self.stats.step_seconds, stats

    def plan(
        self,
        network: Network,
        history: History,
        context: int,
        wanted: int = MAX_COPIED_DRAFTS,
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
        deepest = min(MAX_COPIED_DRAFTS if fixed is None else fixed, room, wanted)
        if deepest <= 0:
            return STEP, []
        offers, found, usual = {}, [], min(deepest, MAX_DRAFTS)
        if (drafter := network.drafter) is not None:
            offers[DraftSource.DRAFTER] = drafter.deepest(usual)
            # A step that talks to the host reads its experts from the SSD, or from another stage.
            if drafter.has_confidence and network.replays is not None:
                offers[DraftSource.MASKED_DRAFTER] = drafter.deepest(usual)
        if (match := history.match(deepest)) is not None:
            if match.length == LONG_MATCH:
                offers[DraftSource.LONG_MATCH] = deepest
            else:
                offers[DraftSource.SHORT_MATCH] = usual
            found = match.following
        return self.policy.choose(offers, context, fixed is not None), found

    def draft(
        self,
        network: Network,
        cache: Cache,
        token: mx.array,
        plan: DraftPlan,
        found: Sequence[int] = (),
        noise: Noise | None = None,
    ) -> Drafts:
        """`token` [1, 1], which the cache lacks, and then the drafter's drafts or those `found`."""
        assert plan.source is not None
        token = network.in_vocabulary(token)
        if plan.source.is_match:
            copied = network.in_vocabulary(mx.array([found[: plan.depth]]))
            return Drafts(mx.concatenate([token, copied], axis=1))
        masked = plan.source is DraftSource.MASKED_DRAFTER
        position = cache.rows[0].length
        return self.proposer(network, cache.store, token, [position], plan.depth, noise, masked)

    def draft_ahead(
        self,
        network: Network,
        cache: Cache,
        plan: DraftPlan,
        sampled: mx.array,
        accepted: mx.array,
        noise: Noise | None,
    ) -> Drafts:
        """The next round's drafts, queued behind a round of the same plan that is still running.

        `sampled` [1 + depth] and `accepted` [1] are that round's results, on the GPU, and its rows
        are still in the cache. `noise` covers 2 x depth positions, from the second `sampled` on.
        """
        end, depth = cache.rows[0].length, plan.depth
        if noise is not None:
            noise = noise._replace(keys=noise.keys[accepted + mx.arange(depth, dtype=mx.uint32)])
        token, starts = sampled[accepted][None], range(end - depth, end + 1)
        masked = plan.source is DraftSource.MASKED_DRAFTER
        return self.proposer(network, cache.store, token, starts, depth, noise, masked, accepted)

    def verify(self, network: Network, cache: Cache, drafts: Drafts) -> mx.array:
        """Logits [1, 1 + depth, V] from one pass, which adds the token and all drafts to the cache.

        The caller trims those that it rejects.
        """
        mx.async_eval(drafts)
        with cache.advancing(drafts.ids.shape, drafts.ids) as step:
            step.live = drafts.live
            return network.forward(step, watch=_submit)

    def count_step(self) -> None:
        self.policy.tokens += 1
        self.stats.steps += 1

    def count_round(self, plan: DraftPlan, accepted: int, context: int, seconds: float) -> None:
        self.policy.tokens += 1 + accepted
        self.policy.judged(plan, accepted)
        self.policy.timed(plan, context, seconds)
        self.stats.rounds += 1
        self.stats.drafted += plan.depth
        self.stats.accepted += accepted
        self.stats.round_seconds += seconds

    def time_step(self, steps_in_a_row: int, context: int, seconds: float) -> None:
        """Learns what a single step takes, from the `seconds` since the last one was queued."""
        if steps_in_a_row > UNSTEADY_STEPS:
            self.policy.timed(STEP, context, seconds)
            self.stats.step_seconds = self.policy.seconds(STEP, context)


def _submit(block: int, streams: Streams) -> None:
    if block % BLOCKS_PER_SUBMISSION == 0:
        mx.async_eval(streams.branch)
