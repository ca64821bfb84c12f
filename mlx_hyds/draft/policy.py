"""Decides where the next drafts come from and how many there are, by what has been measured.

There is no schedule of retries. Measurements decay toward optimistic priors, so a source or depth
that has lost is tried again after a while: the sooner, the less it lost.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from statistics import median_low
from typing import NamedTuple

import numpy as np

from mlx_hyds.settings import MAX_DRAFTS

PRIOR_ACCEPTANCE = 0.75
PRIOR_WEIGHT = 2  # in drafts
OTHERS_WEIGHT = 16  # in drafts: what other replies count for, until a reply has as many of its own
DECAY = 0.995  # per token, of what drafts have shown
PRIOR_DRAFT_COST = 0.1  # of what a token costs in a single step
TIMING_LIFE = 1024  # tokens
TIMINGS_KEPT = 5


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
    def drafts(self) -> int:
        return sum(row.depth for row in self.rows)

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


Chances = tuple[DraftSource | None, list[float]]  # a source, and each draft's chance of acceptance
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
            rows = [_best_source(row, drafter) for row in survivals]
            most = sum(len(survival) for _, survival in rows)
            estimates = self._estimates(len(offers), drafter, most, context, step)
            for (plan, tokens), seconds in zip(_growing(rows), estimates, strict=True):
                if tokens / seconds > speed and plan.drafter is drafter and _is_usual(plan.depth):
                    best, speed = plan, tokens / seconds
        return best

    def judged(self, plan: DraftPlan, accepted: int, own: Tallies) -> None:
        """Learns from one row of a round. `own` are the tallies of that row's reply."""
        for depth in range(1, min(accepted + 1, plan.depth) + 1):
            assert plan.source is not None
            for tallies in (self._tallies, own):
                tallies[plan.source, depth].add(self.tokens, depth <= accepted)

    def timed(self, plan: RoundPlan, context: int, seconds: float) -> None:
        key = _timing_key(len(plan.rows), plan.drafter, plan.drafts, context)
        self._timings.setdefault(key, deque(maxlen=TIMINGS_KEPT)).append((self.tokens, seconds))

    def seconds(self, plan: RoundPlan, context: int) -> float | None:
        """A plan's median time, or None before its second timing: the first pays for compiling."""
        return self._median(_timing_key(len(plan.rows), plan.drafter, plan.drafts, context))

    def _median(self, key: Hashable) -> float | None:
        timings = self._timings.get(key, ())
        fresh = [seconds for when, seconds in timings if self.tokens - when < TIMING_LIFE]
        return median_low(fresh) if len(fresh) > 1 else None

    def _survival(self, row: Offers, source: DraftSource) -> list[float]:
        """The chance of each draft that `source` offers a row being accepted.

        Replies differ, as code does from prose, so a reply's own drafts soon displace the others'.
        """
        survival, reached, chance = [], 1.0, PRIOR_ACCEPTANCE
        borrowed = max(OTHERS_WEIGHT - row.tallies[source, 1].at(self.tokens)[1], 0)
        for depth in range(1, row.depths[source] + 1):
            accepted, tried = row.tallies[source, depth].at(self.tokens)
            all_accepted, all_tried = self._tallies[source, depth].at(self.tokens)
            share = borrowed / max(all_tried - tried, OTHERS_WEIGHT)
            accepted += share * (all_accepted - accepted)
            tried += share * (all_tried - tried)
            chance = (accepted + chance * PRIOR_WEIGHT) / (tried + PRIOR_WEIGHT)
            survival.append(reached := reached * chance)
        return survival

    def _estimates(
        self, rows: int, drafter: DraftSource | None, most: int, context: int, step: float
    ) -> list[float]:
        """Seconds a round of 1 to `most` drafts in all: measured, in between, or assumed."""
        if not most:
            return []
        known = {0: step}
        for drafts in range(1, max(most, MAX_DRAFTS) + 1):
            if (seconds := self._median(_timing_key(rows, drafter, drafts, context))) is not None:
                known[drafts] = seconds
        counts = np.arange(1, most + 1)
        beyond = np.maximum(counts - max(known), 0) * PRIOR_DRAFT_COST * step / rows
        return (np.interp(counts, list(known), list(known.values())) + beyond).tolist()


def _preferred(depths: Mapping[DraftSource, int]) -> DraftPlan:
    return next(
        (DraftPlan(each, depths[each]) for each in DraftSource if each in depths), NO_DRAFTS
    )


def _best_source(
    survivals: Mapping[DraftSource, list[float]], drafter: DraftSource | None
) -> Chances:
    """The likelier of a row's match and its drafts from `drafter`, as far as it has them."""
    usable = [
        (source, x) for source, x in survivals.items() if source.is_match or source is drafter
    ]
    if not usable:
        return None, []
    depth = min(len(survival) for _, survival in usable)
    return max(usable, key=lambda each: sum(each[1][:depth]))


def _growing(rows: Sequence[Chances]) -> Iterator[tuple[RoundPlan, float]]:
    """Plans of 1, 2, 3 ... drafts in all, the likeliest first, and the tokens to expect of each."""
    drafts = [(chance, row) for row, (_, survival) in enumerate(rows) for chance in survival]
    plans, tokens = [NO_DRAFTS] * len(rows), float(len(rows))
    for chance, row in sorted(drafts, reverse=True):
        plans[row], tokens = DraftPlan(rows[row][0], plans[row].depth + 1), tokens + chance
        yield RoundPlan(plans.copy()), tokens


def _is_usual(depth: int) -> bool:
    """Each depth needs its own traces, so long copies come in few lengths."""
    return depth <= MAX_DRAFTS or (depth + 1) % 4 == 0


def _timing_key(rows: int, drafter: DraftSource | None, drafts: int, context: int) -> Hashable:
    """The key of comparable timings: of contexts within a factor of two, or under 4,096 tokens.

    It counts the `drafts` of all rows but no padding, since most of a draft's cost is its experts.
    """
    return (context >> 12).bit_length(), rows, drafter, drafts
