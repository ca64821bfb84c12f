"""Races the variants of each heavy kernel, and picks the winners."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_hyds.ops.runtime.agreement import arrays_in
from mlx_hyds.ops.runtime.dispatch import Overrides, override
from mlx_hyds.ops.runtime.launcher import PLAIN
from mlx_hyds.ops.runtime.linears import MAX_ROWS
from mlx_hyds.tuning.jobs import Pass, TimedCall
from mlx_hyds.tuning.laps import Clock, Lap, map_arrays

MARGIN = 0.05  # by which a rival must beat the default
ROUNDS = 5  # the best counts, so the first may spend its time compiling
HOPELESS = 2.0  # a rival that is this many times slower after two rounds runs no more
RESOLUTION = 1e-6  # seconds: no launch is quicker, so less than this is noise


@dataclass(frozen=True)
class Outcome:
    """One race. `times` are by variant, over the default's."""

    name: str
    default: str
    winner: str
    times: dict[str, float]
    barred: dict[str, str]  # the reason, by variant
    void: bool = False  # a variant could not be checked, so this says nothing of other runs


class OpTime(NamedTuple):
    """What all calls of one op take in one pass through the whole model, on the winners."""

    op: str
    rows: int
    context: int
    calls: int
    seconds: float


@dataclass
class Tuning:
    races: list[Outcome]
    skipped: list[str]  # the races for which no time was left
    times: list[OpTime]


def race_all(
    jobs: Sequence[TimedCall], clock: Clock, seconds: float, announce: Callable[[str], object]
) -> Tuning:
    """Times every job on its default, then holds races, heaviest first, for so many `seconds`."""
    announce("timing the kernels")
    with _running({}):
        took = {job: _best_times(job, [_variant(job)], clock)[_variant(job)] for job in jobs}
    totals: Counter[Pass] = Counter()
    for job in jobs:
        totals.update({each: count * took[job] for each, count in job.counts.items()})
    # A second saved in a job is worth the shares of the passes that it would save.
    worth = {
        job: sum(each.weight * count / totals[each] for each, count in job.counts.items())
        for job in jobs
    }

    races = defaultdict(list)
    for job in jobs:
        name, variants = job.op.trial(job.key)
        if len(variants) > 1:
            races[name].append(job)
    tuning, deadline = Tuning([], [], []), clock() + seconds
    for name in sorted(races, key=lambda name: -sum(worth[x] * took[x] for x in races[name])):
        if clock() >= deadline:
            tuning.skipped.append(name)
            continue
        announce(f"racing {name}")
        outcome, times = _race(name, {job: worth[job] for job in races[name]}, clock)
        tuning.races.append(outcome)
        took |= times
    tuning.times = _by_op(took)
    return tuning


def _race(
    name: str, worth: dict[TimedCall, float], clock: Clock
) -> tuple[Outcome, dict[TimedCall, float]]:
    """The outcome, and the winner's time for each job."""
    first = next(iter(worth))
    with _running({}):
        default = _variant(first)
    rivals = [each.name for each in first.op.trial(first.key).variants if each.name != default]
    barred = {rival: why for rival in rivals if (why := _objection(name, rival, list(worth)))}
    runners = [default, *(rival for rival in rivals if rival not in barred)]

    def heat(variants: list[str]) -> tuple[dict[TimedCall, dict[str, float]], dict[str, float]]:
        """Each job's times, and each variant's cost over the default's."""
        times = {job: _best_times(job, variants, clock) for job in worth}
        costs = {each: sum(worth[job] * times[job][each] for job in worth) for each in variants}
        return times, {each: cost / costs[default] for each, cost in costs.items()}

    times, ratios = heat(runners)
    best = min(ratios, key=ratios.__getitem__)
    if ratios[best] <= 1 - MARGIN:  # The best of several noisy times is often just the luckiest.
        times, final = heat([default, best])
        ratios |= final
    winner = best if ratios[best] <= 1 - MARGIN else default
    void = any(job.op.doubt(job.key) for job in worth)
    outcome = Outcome(name, default, winner, ratios, barred, void)
    return outcome, {job: times[job][winner] for job in worth}


def _objection(race: str, rival: str, jobs: list[TimedCall]) -> str | None:
    """Why `rival` may not win, if there is a reason."""
    with _running({race: rival}):
        for job in jobs:
            job.op(*job.calls[0].args, **job.calls[0].kwargs)  # which checks its pipelines too
            if _variant(job) != rival:
                return "it fails the self-check"
        if any(job.rows == 1 for job in jobs):
            verifies = (job for job in jobs if 1 < job.rows <= MAX_ROWS)
            if not all(map(_rounds_rows_alike, verifies)):
                return "a row gets other bits in a verify than alone"
    return None


def _rounds_rows_alike(job: TimedCall) -> bool:
    """Whether the first and last rows of a verify get the bits that they would get alone."""
    call = job.calls[0]
    together = job.op(*call.args, **call.kwargs)
    for row in (0, job.rows - 1):
        args, kwargs = _row((call.args, call.kwargs), row, job.rows)
        alone = job.op(*args, **kwargs)
        pairs = zip(arrays_in(alone), arrays_in(_row(together, row, job.rows)), strict=True)
        if not all(mx.array_equal(*pair, equal_nan=True) for pair in pairs):
            return False
    return True


def _row(value: Any, row: int, rows: int) -> Any:
    """`value` with each array [1, `rows`, ...] in it cut down to one row."""
    return map_arrays(value, lambda x: x[:, row : row + 1] if x.shape[:2] == (1, rows) else x)


def _best_times(job: TimedCall, variants: list[str], clock: Clock) -> dict[str, float]:
    """Seconds for one call, by variant. They take turns, so that a Mac that warms up is fair."""
    lap, race = Lap(job, clock), job.op.trial(job.key).name
    overhead = min(lap.overhead() for _ in range(ROUNDS))
    best = dict.fromkeys(variants, float("inf"))
    for done in range(ROUNDS):
        for variant in variants:
            if done < 2 or best[variant] <= HOPELESS * min(best.values()):
                with _running({race: variant}):
                    seconds = max(lap.seconds(job.op) - overhead, RESOLUTION)
                best[variant] = min(best[variant], seconds)
    return best


def _by_op(took: dict[TimedCall, float]) -> list[OpTime]:
    sums: dict[tuple[int, int, str], tuple[int, float]] = defaultdict(lambda: (0, 0.0))
    for job, seconds in took.items():
        for each, count in job.counts.items():
            calls, total = sums[key := (each.rows, each.context, job.op.name)]
            sums[key] = calls + count, total + count * seconds
    return [OpTime(op, rows, at, *sums[rows, at, op]) for rows, at, op in sorted(sums)]


def _variant(job: TimedCall) -> str:
    """The name of the variant that runs the job now."""
    launcher = job.op.choose(job.key, "auto")
    return (PLAIN if launcher is None else launcher.variant).name


@contextmanager
def _running(winners: dict[str, str]) -> Iterator[None]:
    """Makes these the only winners, so that a candidate runs just as it would once stored."""
    before = override(Overrides(winners=winners))
    try:
        yield
    finally:
        override(before)
