"""Drafting on several ranks, whose clocks differ and which must all run the same rounds."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_hyds.cache import Cache
from mlx_hyds.draft.lookahead import Lookahead
from mlx_hyds.draft.policy import (
    NO_DRAFTS,
    DraftPlan,
    DraftPolicy,
    DraftSource,
    Offers,
    RoundPlan,
    single_step,
)
from mlx_hyds.draft.proposer import Drafts, Noise
from mlx_hyds.models.network import Network
from mlx_hyds.parallel.ranks import Group, from_first_rank

# Asking rank 0 waits for the step in flight, so its "no drafts" stands for this many tokens.
STEPS_UNASKED = 8


class FirstRankPolicy(DraftPolicy):
    """Gives every rank the plans that rank 0 chooses."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group, self._ask_from = group, 0.0

    def choose(self, offers: Sequence[Offers], context: int, fixed: bool) -> RoundPlan:
        if self.tokens < self._ask_from:
            return single_step(len(offers))
        rows = super().choose(offers, context, fixed).rows
        mine = mx.array([[row.source.value if row.source else 0, row.depth] for row in rows])
        shared: Any = from_first_rank(mine, self.group).tolist()
        plan = RoundPlan(
            [DraftPlan(DraftSource(n), depth) if depth else NO_DRAFTS for n, depth in shared]
        )
        if not plan.depth:
            self._ask_from = self.tokens + STEPS_UNASKED
        return plan


class PipelineLookahead(Lookahead):
    """A look-ahead that gives all stages the drafts of rank 0, the last, which has the drafter."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group

    def drafts_ahead(self) -> bool:
        return False  # the other stages would have to wait for them

    def run_drafter(
        self, network: Network, cache: Cache, tokens: mx.array, plan: RoundPlan, noise: Noise | None
    ) -> Drafts:
        ids = mx.zeros((len(tokens), 1 + plan.drafter_depth), mx.uint32)
        if self.group.rank() == 0:
            ids = super().run_drafter(network, cache, tokens, plan, noise).ids
        return Drafts(from_first_rank(ids, self.group))


def ranked_lookahead(group: Group, *, pipeline: bool) -> Lookahead:
    """The look-ahead for one rank of `group`."""
    lookahead = PipelineLookahead(group) if pipeline else Lookahead()
    lookahead.policy = FirstRankPolicy(group)
    return lookahead
