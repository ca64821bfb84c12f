"""Decides where the next drafts come from and how many there are, by what has been measured.

There is no schedule of retries. Measurements decay toward optimistic priors, so a source or depth
that has lost is tried again after a while: the sooner, the less it lost.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum
from statistics import median_low
from typing import NamedTuple

import numpy as np

from mlx_hyds.settings import MAX_DRAFTS

PRIOR_ACCEPTANCE = 0.75
PRIOR_WEIGHT = 2  # in drafts
DECAY = 0.995  # per token, of what drafts have shown
PRIOR_ROW_COST = 0.1  # of a step
TIMING_LIFE = 1024  # tokens
TIMINGS_KEPT = 5


class DraftSource(Enum):
    """Where drafts come from, in the order that a fixed depth prefers them."""

    LONG_MATCH = 0
    DRAFTER = 1
    SHORT_MATCH = 2
    MASKED_DRAFTER = 3  # with its doubtful rows masked, which makes a deep round cheaper

    @property
    def is_match(self) -> bool:
        return self in (DraftSource.LONG_MATCH, DraftSource.SHORT_MATCH)


class DraftPlan(NamedTuple):
    """The source and the number of a round's drafts."""

    source: DraftSource | None
    depth: int


STEP = DraftPlan(None, 0)


@dataclass
class AcceptanceEstimate:
    """The chance of a draft at one depth being accepted, given that those before it were."""

    accepted: float = 0.0
    tried: float = 0.0
    updated: int = 0

    def chance(self, now: int, prior: float) -> float:
        left = DECAY ** (now - self.updated)
        return (self.accepted * left + prior * PRIOR_WEIGHT) / (self.tried * left + PRIOR_WEIGHT)

    def add(self, now: int, accepted: bool) -> None:
        left = DECAY ** (now - self.updated)
        self.accepted, self.tried = self.accepted * left + accepted, self.tried * left + 1
        self.updated = now


class DraftPolicy:
    """Picks the plan with the most tokens a second, from acceptance rates and timings."""

    def __init__(self) -> None:
        self.tokens = 0  # decoded so far, which is the age that measurements fade by
        self._acceptance: dict[tuple[DraftSource, int], AcceptanceEstimate] = defaultdict(
            AcceptanceEstimate
        )
        self._timings: dict[Hashable, deque[tuple[int, float]]] = {}

    def choose(self, offers: Mapping[DraftSource, int], context: int, fixed: bool) -> DraftPlan:
        """The best plan, where `offers` says how many drafts each source can give.

        This is the only decision that depends on the clock, so it is all that ranks must share.
        """
        if fixed:
            return next(
                (DraftPlan(each, offers[each]) for each in DraftSource if each in offers), STEP
            )
        if not offers or (step := self.seconds(STEP, context)) is None:
            return STEP
        speeds = {STEP: 1 / step}
        for source, deepest in offers.items():
            tokens, reached, chance = 1.0, 1.0, PRIOR_ACCEPTANCE
            for depth, seconds in enumerate(self._estimates(source, deepest, context, step), 1):
                chance = self._acceptance[source, depth].chance(self.tokens, prior=chance)
                reached *= chance
                tokens += reached
                if depth <= MAX_DRAFTS or (depth + 1) % 4 == 0:  # each depth needs its own traces
                    speeds[DraftPlan(source, depth)] = tokens / seconds
        return max(speeds, key=speeds.__getitem__)

    def judged(self, plan: DraftPlan, accepted: int) -> None:
        assert plan.source is not None
        for depth in range(1, min(accepted + 1, plan.depth) + 1):
            self._acceptance[plan.source, depth].add(self.tokens, depth <= accepted)

    def timed(self, plan: DraftPlan, context: int, seconds: float) -> None:
        timings = self._timings.setdefault(_timing_key(plan, context), deque(maxlen=TIMINGS_KEPT))
        timings.append((self.tokens, seconds))

    def seconds(self, plan: DraftPlan, context: int) -> float | None:
        """A plan's median time, or None before its second timing: the first pays for compiling."""
        timings = self._timings.get(_timing_key(plan, context), ())
        fresh = [seconds for when, seconds in timings if self.tokens - when < TIMING_LIFE]
        return median_low(fresh) if len(fresh) > 1 else None

    def _estimates(
        self, source: DraftSource, deepest: int, context: int, step: float
    ) -> list[float]:
        """Seconds a round at each depth from 1 on: measured, in between, or assumed."""
        known = {0: step}
        for depth in range(1, max(deepest, MAX_DRAFTS) + 1):
            if (seconds := self.seconds(DraftPlan(source, depth), context)) is not None:
                known[depth] = seconds
        depths = np.arange(1, deepest + 1)
        beyond = np.maximum(depths - max(known), 0) * PRIOR_ROW_COST * step
        return (np.interp(depths, list(known), list(known.values())) + beyond).tolist()


def _timing_key(plan: DraftPlan, context: int) -> Hashable:
    """The key of comparable timings: of contexts within a factor of two, or under 4,096 tokens."""
    drafter = None if plan.source is None or plan.source.is_match else plan.source
    return (context >> 12).bit_length(), drafter, plan.depth
