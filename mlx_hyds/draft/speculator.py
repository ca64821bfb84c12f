"""Plans, runs and accounts for rounds of drafts. The engine and the look-ahead both use it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from mlx_hyds.cache import Cache
from mlx_hyds.draft.lookup import LONG_MATCH, History
from mlx_hyds.draft.policy import (
    DraftPolicy,
    DraftSource,
    Offers,
    RoundPlan,
    Tallies,
    new_tallies,
    single_step,
)
from mlx_hyds.draft.proposer import Drafts, Noise, Proposer
from mlx_hyds.models.network import Network
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.runtime.linears import MAX_ROWS
from mlx_hyds.settings import MAX_DRAFTS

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


@dataclass
class Reply:
    """What a speculator knows of the reply in one row of a batch."""

    history: History
    stats: DraftStats = field(default_factory=DraftStats)
    tallies: Tallies = field(default_factory=new_tallies)


class Ahead(NamedTuple):
    """The drafter's drafts for a round that is not planned yet."""

    source: DraftSource
    drafts: Drafts

    def suits(self, plan: RoundPlan) -> bool:
        return self.source is plan.drafter and plan.drafter_depth < self.drafts.ids.shape[1]


class Speculator:
    """One model's draft policy, with the clock and the counts that it learns from.

    It works on a batch of B replies, which are the rows of a cache. `context` is the longest row.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock, self.policy, self.stats = clock, DraftPolicy(), DraftStats()
        self.proposer = Proposer()

    def take_stats(self) -> DraftStats:
        """Returns the counts of all replies since the last call of this, and starts new ones."""
        stats, self.stats = self.stats, DraftStats(step_seconds=self.stats.step_seconds)
        return stats

    def plan(
        self,
        network: Network,
        replies: Sequence[Reply],
        context: int,
        wanted: Sequence[int] | None = None,
        wait: Callable[[], None] | None = None,
    ) -> RoundPlan:
        """How to draft next, with at most `wanted[b]` drafts for row b.

        If the histories lack tokens that the GPU is still choosing, `wait` must add them. Only a
        round waits for those tokens, which may then end a match.
        """
        plan = self._plan(network, replies, context, wanted)
        if plan.depth and wait is not None:
            wait()
            hoped, plan = plan, self._plan(network, replies, context, wanted)
            if not plan.depth:
                for row, reply in zip(hoped.rows, replies, strict=True):
                    self.policy.judged(row, 0, reply.tallies)
        return plan

    def _plan(
        self, network: Network, replies: Sequence[Reply], context: int, wanted: Sequence[int] | None
    ) -> RoundPlan:
        fixed, room = network.draft_depth, network.config.max_position_embeddings - context - 1
        fitting = MAX_ROWS // len(replies) - 1  # a wider pass would leave the decoding kernels
        deepest = min(fitting, room, fitting if fixed is None else fixed)
        limits = [min(deepest, each) for each in wanted or [deepest] * len(replies)]
        if max(limits) <= 0:
            return single_step(len(replies))
        offers, matches = zip(*map(partial(_offers, network), replies, limits), strict=True)
        rows = self.policy.choose(offers, context, fixed is not None).rows
        return RoundPlan(
            [
                row if row.uses_drafter else row._replace(copied=following[: row.depth])
                for row, following in zip(rows, matches, strict=True)
            ]
        )

    def draft(
        self,
        network: Network,
        cache: Cache,
        tokens: mx.array,
        plan: RoundPlan,
        noise: Noise | None = None,
        ahead: Ahead | None = None,
    ) -> Drafts:
        """`tokens` [B, 1], which the cache lacks, each followed by its row's drafts.

        `noise` covers the `plan.drafter_depth` positions after them. The drafter does not run if
        the drafts that were queued `ahead` suit the plan.
        """
        tokens, proposed = network.in_vocabulary(tokens), None
        if ahead is not None and ahead.suits(plan):
            proposed = ahead.drafts.first(plan.drafter_depth)
        elif plan.drafter is not None:
            proposed = self.run_drafter(network, cache, tokens, plan, noise)
        if proposed is not None and len(plan.rows) == 1:
            return proposed
        return _combined(network, tokens, plan, proposed)

    def run_drafter(
        self, network: Network, cache: Cache, tokens: mx.array, plan: RoundPlan, noise: Noise | None
    ) -> Drafts:
        """The drafter's drafts for all rows, whichever of them want any."""
        starts, depth = [row.length for row in cache.rows], plan.drafter_depth
        masked = plan.drafter is DraftSource.MASKED_DRAFTER
        return self.proposer(network, cache.store, tokens, starts, depth, noise, masked)

    def drafts_ahead(self) -> bool:
        """Whether drafts are queued before it is known that a next round wants them.

        That pays where they fill a GPU's idle time. A CPU has none.
        """
        return mx.default_device() == mx.gpu

    def draft_ahead(
        self,
        network: Network,
        cache: Cache,
        plan: RoundPlan,
        sampled: mx.array,
        accepted: mx.array,
        noise: Noise | None,
    ) -> Ahead:
        """The next round's drafts, queued behind a round of the same plan that is still running.

        `sampled` [B, 1 + depth] and `accepted` [B] are that round's results, on the GPU, and all
        its drafts are still in the cache. `noise` covers `plan.depth + plan.drafter_depth`
        positions, from that of a row's second `sampled` on.
        """
        assert plan.drafter is not None
        depth, masked = plan.drafter_depth, plan.drafter is DraftSource.MASKED_DRAFTER
        # For each of `sampled`, where the next round starts if it is its row's last token.
        starts = [row.length + n for row in cache.rows for n in range(-plan.depth, 1)]
        outcome = accepted + mx.array([*range(0, len(starts), 1 + plan.depth)], accepted.dtype)
        tokens, noise = sampled.flatten()[outcome][:, None], noise and noise.part(accepted, depth)
        drafts = self.proposer(network, cache.store, tokens, starts, depth, noise, masked, outcome)
        mx.async_eval(drafts)
        return Ahead(plan.drafter, drafts)

    def verify(self, network: Network, cache: Cache, drafts: Drafts) -> mx.array:
        """Logits [B, 1 + depth, V] from one pass, which adds all of `drafts` to the cache.

        The caller trims those that it rejects.
        """
        mx.async_eval(drafts)
        with cache.advancing(drafts.ids.shape, drafts.ids) as step:
            step.live = drafts.live
            return network.forward(step, watch=_submit)

    def count_step(self, replies: Sequence[Reply]) -> None:
        self.policy.tokens += 1
        self.stats.steps += len(replies)
        for reply in replies:
            reply.stats.steps += 1

    def count_round(
        self,
        replies: Sequence[Reply],
        plan: RoundPlan,
        accepted: Sequence[int],
        context: int,
        seconds: float,
    ) -> None:
        self.policy.tokens += 1 + sum(accepted) / len(accepted)
        self.policy.timed(plan, context, seconds)
        step_seconds = self.policy.seconds(single_step(len(replies)), context)
        for reply, row, count in zip(replies, plan.rows, accepted, strict=True):
            self.policy.judged(row, count, reply.tallies)
            for stats in (self.stats, reply.stats):
                stats.rounds += 1
                stats.drafted += row.depth
                stats.accepted += count
                stats.round_seconds += seconds
                stats.step_seconds = step_seconds or stats.step_seconds or self.stats.step_seconds

    def time_step(self, rows: int, steps_in_a_row: int, context: int, seconds: float) -> None:
        """Learns what a single step of `rows` takes, from the `seconds` since one was queued."""
        if steps_in_a_row > UNSTEADY_STEPS:
            self.policy.timed(step := single_step(rows), context, seconds)
            self.stats.step_seconds = self.policy.seconds(step, context)


def _offers(network: Network, reply: Reply, deepest: int) -> tuple[Offers, list[int]]:
    """What each source can give a reply, and the drafts of its match if it has one."""
    offers, usual = Offers(reply.tallies), min(deepest, MAX_DRAFTS)
    if deepest <= 0:
        return offers, []
    if (drafter := network.drafter) is not None:
        offers.depths[DraftSource.DRAFTER] = drafter.deepest(usual)
        # An untraced step reads its experts in waves from the SSD, or from another stage.
        if drafter.has_confidence and network.replays is not None:
            offers.depths[DraftSource.MASKED_DRAFTER] = drafter.deepest(usual)
    if (match := reply.history.match(deepest)) is None:
        return offers, []
    if match.length == LONG_MATCH:
        offers.depths[DraftSource.LONG_MATCH] = deepest
    else:
        offers.depths[DraftSource.SHORT_MATCH] = usual
    return offers, match.following


def _combined(
    network: Network, tokens: mx.array, plan: RoundPlan, proposed: Drafts | None
) -> Drafts:
    """Gives each row its own drafts, copied or `proposed`, and pads it to the deepest.

    A batch has a `live` mask even if no row is padded, which spares it a second set of traces.
    """
    copied = [[*row.copied, *[0] * (plan.depth - len(row.copied))] for row in plan.rows]
    ids = mx.concatenate([tokens, network.in_vocabulary(mx.array(copied))], axis=1)
    if len(plan.rows) == 1:
        return Drafts(ids)
    live = mx.array([[n <= row.depth for n in range(ids.shape[1])] for row in plan.rows])
    if proposed is not None:
        padding = [(0, 0), (0, plan.depth - plan.drafter_depth)]
        uses_drafter = mx.array([[row.uses_drafter] for row in plan.rows])
        ids = mx.where(uses_drafter, mx.pad(proposed.ids, padding), ids)
        if proposed.live is not None:
            live &= ~uses_drafter | mx.pad(proposed.live, padding)
    # Padding repeats the row's token, so that it can bring no garbage that the row does not have.
    return Drafts(mx.where(live, ids, tokens), live)


def _submit(block: int, streams: Streams) -> None:
    if block % BLOCKS_PER_SUBMISSION == 0:
        mx.async_eval(streams.branch)
