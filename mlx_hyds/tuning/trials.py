"""Times the variants of each heavy kernel against each other, and picks the winners."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_hyds.ops.runtime.agreement import arrays_in
from mlx_hyds.ops.runtime.dispatch import INT8_ALLOWED, Overrides, override
from mlx_hyds.ops.runtime.launcher import PLAIN
from mlx_hyds.ops.runtime.linears import MAX_ROWS
from mlx_hyds.tuning.jobs import Job, Pass
from mlx_hyds.tuning.timer import ROUNDS, Clock, Timer, map_arrays

MARGIN = 0.05  # by which a candidate must beat the default
HOPELESS = 2.0  # a candidate that is this many times slower after two rounds runs no more


@dataclass(frozen=True)
class Outcome:
    """One trial. `times` are by variant, over the default's."""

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
    trials: list[Outcome]
    skipped: list[str]  # the trials for which no time was left
    times: list[OpTime]


def run_trials(
    jobs: Sequence[Job], clock: Clock, seconds: float, announce: Callable[[str], object]
) -> Tuning:
    """Times every job on its default, then runs trials, heaviest first, for so many `seconds`.

    Those that int8 could win run even later, since it is never a default and gains most.
    """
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

    trials = defaultdict(list)
    for job in jobs:
        name, variants = job.op.trial(job.key)
        if len(variants) > 1:
            trials[name].append(job)
    tuning, deadline = Tuning([], [], []), clock() + seconds
    for name in sorted(trials, key=lambda name: -sum(worth[x] * took[x] for x in trials[name])):
        if clock() >= deadline and not name.endswith(INT8_ALLOWED):
            tuning.skipped.append(name)
            continue
        announce(f"tuning {name}")
        outcome, times = _run_trial(name, {job: worth[job] for job in trials[name]}, clock)
        tuning.trials.append(outcome)
        took |= times
    tuning.times = _by_op(took)
    return tuning


def _run_trial(
    name: str, worth: dict[Job, float], clock: Clock
) -> tuple[Outcome, dict[Job, float]]:
    """The outcome, and the winner's time for each job."""
    first = next(iter(worth))
    with _running({}):
        default = _variant(first)
    others = [each.name for each in first.op.trial(first.key).variants if each.name != default]
    barred = {each: why for each in others if (why := _reason_to_bar(name, each, list(worth)))}
    admitted = [default, *(each for each in others if each not in barred)]

    def compare(variants: list[str]) -> tuple[dict[Job, dict[str, float]], dict[str, float]]:
        """Each job's times, and each variant's cost over the default's."""
        times = {job: _best_times(job, variants, clock) for job in worth}
        costs = {each: sum(worth[job] * times[job][each] for job in worth) for each in variants}
        return times, {each: cost / costs[default] for each, cost in costs.items()}

    times, ratios = compare(admitted)
    best = min(ratios, key=ratios.__getitem__)
    if ratios[best] <= 1 - MARGIN:  # The best of several noisy times is often just the luckiest.
        times, final = compare([default, best])
        ratios |= final
    winner = best if ratios[best] <= 1 - MARGIN else default
    void = any(job.op.doubt(job.key) for job in worth)
    outcome = Outcome(name, default, winner, ratios, barred, void)
    return outcome, {job: times[job][winner] for job in worth}


def _reason_to_bar(trial: str, candidate: str, jobs: list[Job]) -> str | None:
    """Why `candidate` may not win, if there is a reason."""
    with _running({trial: candidate}):
        for job in jobs:
            job.op(*job.calls[0].args, **job.calls[0].kwargs)  # which checks its pipelines too
            if _variant(job) != candidate:
                return "it fails the self-check"
        verifies = (job for job in jobs if 1 < job.rows <= MAX_ROWS)
        if not all(map(_rounds_rows_alike, verifies)):
            return "a row gets other bits in a verify than alone"
    return None


def _rounds_rows_alike(job: Job) -> bool:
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


def _best_times(job: Job, variants: list[str], clock: Clock) -> dict[str, float]:
    """Seconds for one call, by variant. They alternate, so a Mac that warms up favours none."""
    timer, trial = Timer(job, clock), job.op.trial(job.key).name
    best = dict.fromkeys(variants, float("inf"))
    for done in range(ROUNDS):
        for variant in variants:
            if done < 2 or best[variant] <= HOPELESS * min(best.values()):
                with _running({trial: variant}):
                    seconds = timer.seconds(job.op)
                best[variant] = min(best[variant], seconds)
    return best


def _by_op(took: dict[Job, float]) -> list[OpTime]:
    sums: dict[tuple[int, int, str], tuple[int, float]] = defaultdict(lambda: (0, 0.0))
    for job, seconds in took.items():
        for each, count in job.counts.items():
            calls, total = sums[key := (each.rows, each.context, job.op.name)]
            sums[key] = calls + count, total + count * seconds
    return [OpTime(op, rows, at, *sums[rows, at, op]) for rows, at, op in sorted(sums)]


def _variant(job: Job) -> str:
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
