"""Decides where the next drafts come from and how many there are, by what has been measured.

There is no schedule of retries. Measurements decay toward optimistic priors, so a source or depth
that has lost is tried again after a while: the sooner, the less it lost.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from statistics import median_low
from typing import NamedTuple

import numpy as np

from mlx_hyds.settings import MAX_DRAFTS

PRIOR_ACCEPTANCE = 0.75
PRIOR_WEIGHT = 2  # in drafts
OTHERS_WEIGHT = 16  # in drafts: the most that all other replies' count for in a reply's estimate
DECAY = 0.995  # per token, of what drafts have shown
PRIOR_ROW_COST = 0.1  # of a step
TIMING_LIFE = 1024  # tokens
TIMINGS_KEPT = 5
# A verified row costs about a fifth of the time of a token, so a less likely draft does not pay.
MIN_SURVIVAL = 0.2


class DraftSource(Enum):
    """Where drafts come from, in the order that a fixed depth prefers them."""

    LONG_MATCH = 0
    DRAFTER = 1
    SHORT_MATCH = 2
    MASKED_DRAFTER = 3  # with its doubtful drafts masked, which makes a deep round cheaper

    @property
    def is_match(self) -> bool:
        return self in (DraftSource.LONG_MATCH, DraftSource.SHORT_MATCH)


class DraftPlan(NamedTuple):
    """The source and the number of one row's drafts."""

    source: DraftSource | None
    depth: int
    copied: Sequence[int] = ()  # the drafts, if they come from a match

    @property
    def uses_drafter(self) -> bool:
        return self.source is not None and not self.source.is_match


NO_DRAFTS = DraftPlan(None, 0)


class RoundPlan(NamedTuple):
    """The plans of a batch's rows. If none has drafts, it is a single step."""

    rows: Sequence[DraftPlan]

    @property
    def depth(self) -> int:
        """That of the deepest row. The others are padded to it."""
        return max(row.depth for row in self.rows)

    @property
    def drafter(self) -> DraftSource | None:
        """How the drafter runs, if it does: once, for all rows."""
        return next((row.source for row in self.rows if row.uses_drafter), None)

    @property
    def drafter_depth(self) -> int:
        return max((row.depth for row in self.rows if row.uses_drafter), default=0)


def single_step(rows: int) -> RoundPlan:
    return RoundPlan([NO_DRAFTS] * rows)


@dataclass
class Tally:
    """The drafts of one source and depth that were tried: those before them had been accepted."""

    accepted: float = 0.0
    tried: float = 0.0
    updated: float = 0.0

    def at(self, now: float) -> tuple[float, float]:
        """What is left of `accepted` and `tried`."""
        left = DECAY ** (now - self.updated)
        return self.accepted * left, self.tried * left

    def add(self, now: float, is_accepted: bool) -> None:
        accepted, tried = self.at(now)
        self.accepted, self.tried, self.updated = accepted + is_accepted, tried + 1, now


Tallies = defaultdict[tuple[DraftSource, int], Tally]


def new_tallies() -> Tallies:
    return defaultdict(Tally)


@dataclass
class Offers:
    """How many drafts each source can give a row, and how that row's drafts have fared."""

    tallies: Tallies
    depths: dict[DraftSource, int] = field(default_factory=dict)


class DraftPolicy:
    """Picks the plan with the most tokens a second, from acceptance rates and timings."""

    def __init__(self) -> None:
        self.tokens = 0.0  # decoded so far by a batch's mean row: the age that measurements fade by
        self._tallies = new_tallies()  # of all replies
        self._timings: dict[Hashable, deque[tuple[float, float]]] = {}

    def choose(self, offers: Sequence[Offers], context: int, fixed: bool) -> RoundPlan:
        """The best plan for the rows of a batch, the longest of which has `context` tokens.

        This is the only decision that depends on the clock, so it is all that ranks must share.
        """
        if fixed:
            return RoundPlan([_preferred(row.depths) for row in offers])
        best = single_step(len(offers))
        sources = {source: None for row in offers for source in row.depths}
        if not sources or (step := self.seconds(best, context)) is None:
            return best
        speed = len(offers) / step
        survivals = [{each: self._survival(row, each) for each in row.depths} for row in offers]
        for drafter in (None, *(each for each in sources if not each.is_match)):
            usable = [
                {s: x for s, x in row.items() if s.is_match or s is drafter} for row in survivals
            ]
            deepest = max((len(x) for row in usable for x in row.values()), default=0)
            estimates = self._estimates(len(offers), drafter, deepest, context, step)
            for depth, seconds in enumerate(estimates, 1):
                if depth <= MAX_DRAFTS or (depth + 1) % 4 == 0:  # each depth needs its own traces
                    plan, tokens = _filled(usable, depth)
                    if tokens / seconds > speed and (plan.drafter, plan.depth) == (drafter, depth):
                        best, speed = plan, tokens / seconds
        return best

    def judged(self, plan: DraftPlan, accepted: int, own: Tallies) -> None:
        """Learns from one row of a round. `own` are the tallies of that row's reply."""
        for depth in range(1, min(accepted + 1, plan.depth) + 1):
            assert plan.source is not None
            for tallies in (self._tallies, own):
                tallies[plan.source, depth].add(self.tokens, depth <= accepted)

    def timed(self, plan: RoundPlan, context: int, seconds: float) -> None:
        key = _timing_key(len(plan.rows), plan.drafter, plan.depth, context)
        self._timings.setdefault(key, deque(maxlen=TIMINGS_KEPT)).append((self.tokens, seconds))

    def seconds(self, plan: RoundPlan, context: int) -> float | None:
        """A plan's median time, or None before its second timing: the first pays for compiling."""
        return self._median(_timing_key(len(plan.rows), plan.drafter, plan.depth, context))

    def _median(self, key: Hashable) -> float | None:
        timings = self._timings.get(key, ())
        fresh = [seconds for when, seconds in timings if self.tokens - when < TIMING_LIFE]
        return median_low(fresh) if len(fresh) > 1 else None

    def _survival(self, row: Offers, source: DraftSource) -> list[float]:
        """The chance of each draft that `source` offers a row being accepted.

        Replies differ, as code does from prose, so a reply's own drafts soon outweigh all others.
        """
        survival, reached, chance = [], 1.0, PRIOR_ACCEPTANCE
        for depth in range(1, row.depths[source] + 1):
            accepted, tried = row.tallies[source, depth].at(self.tokens)
            all_accepted, all_tried = self._tallies[source, depth].at(self.tokens)
            share = OTHERS_WEIGHT / max(all_tried - tried, OTHERS_WEIGHT)
            accepted += share * (all_accepted - accepted)
            tried += share * (all_tried - tried)
            chance = (accepted + chance * PRIOR_WEIGHT) / (tried + PRIOR_WEIGHT)
            survival.append(reached := reached * chance)
        return survival

    def _estimates(
        self, rows: int, drafter: DraftSource | None, deepest: int, context: int, step: float
    ) -> list[float]:
        """Seconds a round at each depth from 1 on: measured, in between, or assumed."""
        if not deepest:
            return []
        known = {0: step}
        for depth in range(1, max(deepest, MAX_DRAFTS) + 1):
            if (seconds := self._median(_timing_key(rows, drafter, depth, context))) is not None:
                known[depth] = seconds
        depths = np.arange(1, deepest + 1)
        beyond = np.maximum(depths - max(known), 0) * PRIOR_ROW_COST * step
        return (np.interp(depths, list(known), list(known.values())) + beyond).tolist()


def _preferred(depths: Mapping[DraftSource, int]) -> DraftPlan:
    return next(
        (DraftPlan(each, depths[each]) for each in DraftSource if each in depths), NO_DRAFTS
    )


def _filled(
    survivals: Sequence[Mapping[DraftSource, list[float]]], depth: int
) -> tuple[RoundPlan, float]:
    """The best round of at most `depth` drafts a row, and the tokens to expect of it.

    The clock judges the depth, which is for the sake of the most promising row. The others stop
    where their drafts no longer pay for their experts.
    """
    chances = [{source: x[:depth] for source, x in row.items()} for row in survivals]
    sources = [max(row, key=lambda source: sum(row[source]), default=None) for row in chances]
    best = [[] if x is None else row[x] for x, row in zip(sources, chances, strict=True)]
    leader = max(best, key=lambda row: (len(row), sum(row)))
    kept = [row if row is leader else [x for x in row if x >= MIN_SURVIVAL] for row in best]
    plans = [
        DraftPlan(x, len(row)) if row else NO_DRAFTS for x, row in zip(sources, kept, strict=True)
    ]
    return RoundPlan(plans), len(kept) + sum(map(sum, kept))


def _timing_key(rows: int, drafter: DraftSource | None, depth: int, context: int) -> Hashable:
    """The key of comparable timings: of contexts within a factor of two, or under 4,096 tokens."""
    return (context >> 12).bit_length(), rows, drafter, depth
