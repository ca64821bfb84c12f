"""Drafting on several ranks, whose clocks differ and which must all run the same rounds."""

from collections.abc import Mapping, Sequence

import mlx.core as mx

from mlx_hyds.cache import Cache
from mlx_hyds.draft.lookahead import Lookahead
from mlx_hyds.draft.policy import STEP, DraftPlan, DraftPolicy, DraftSource
from mlx_hyds.draft.proposer import Drafts, Noise
from mlx_hyds.models.network import Network
from mlx_hyds.parallel.ranks import Group, from_first_rank

# Asking rank 0 waits for the step in flight, so its "no drafts" stands for this many tokens.
STEPS_UNASKED = 8


class FirstRankPolicy(DraftPolicy):
    """Gives every rank the plans that rank 0 chooses."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group, self._ask_from = group, 0

    def choose(self, offers: Mapping[DraftSource, int], context: int, fixed: bool) -> DraftPlan:
        if self.tokens < self._ask_from:
            return STEP
        source, depth = super().choose(offers, context, fixed)
        mine = mx.array([0 if source is None else source.value, depth])
        number, depth = (int(value) for value in from_first_rank(mine, self.group))
        if not depth:
            self._ask_from = self.tokens + STEPS_UNASKED
        return DraftPlan(DraftSource(number), depth) if depth else STEP


class PipelineLookahead(Lookahead):
    """A look-ahead whose drafts all come from rank 0, the last stage, which has the drafter."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group

    def draft(
        self,
        network: Network,
        cache: Cache,
        token: mx.array,
        plan: DraftPlan,
        found: Sequence[int] = (),
        noise: Noise | None = None,
    ) -> Drafts:
        ids = mx.zeros((1, 1 + plan.depth), mx.uint32)
        if self.group.rank() == 0:
            ids = super().draft(network, cache, token, plan, found, noise).ids
        return Drafts(from_first_rank(ids, self.group))


def ranked_lookahead(group: Group, *, pipeline: bool) -> Lookahead:
    """The look-ahead for one rank of `group`."""
    lookahead = PipelineLookahead(group) if pipeline else Lookahead()
    lookahead.policy = FirstRankPolicy(group)
    return lookahead
