"""What to do while a decoding step waits for the disk, chosen by timing on this Mac."""

from itertools import product
from typing import NamedTuple

import mlx.core as mx
import numpy as np

# The first of each is the default. Another must beat it by `MARGIN`.
GUESSES, KEEP_CLOCK = (0, 2, 4), (False, True)
MARGIN = 0.01
# A trial gives each candidate `RUN` steps in a row, since the GPU's clock takes a while to follow.
RUN, ROUNDS = 4, 3
STEPS_BETWEEN_TRIALS = 2048
UNUSUAL_SHARE = 0.2  # of a trial's steps


class Variant(NamedTuple):
    guesses: int  # of each token's experts in the next layer, the best so many are read ahead
    keeps_clock: bool  # whether the GPU gets idle work, so that its clock does not drop


CANDIDATES = [Variant(*each) for each in product(GUESSES, KEEP_CLOCK)]


class Timing(NamedTuple):
    """Of one step."""

    variant: Variant
    rows: int
    absent: int  # the experts that it needed from the disk, whether they were guessed or not
    seconds: float


class Tuner:
    """Tries the candidates on real steps, runs the fastest for a while, and tries them again.

    Guesses gain where the disk has time to spare and lose where it has none, and only some Macs
    lower their clock in a wait. No variant changes a logit.
    """

    def __init__(self) -> None:
        self.winner = CANDIDATES[0]
        self._timings: list[Timing] = []
        self._steps_to_trial = 0

    @property
    def variant(self) -> Variant:
        """The one for the next step."""
        if self._steps_to_trial:
            return self.winner
        trial_round, number = divmod(len(self._timings) // RUN, len(CANDIDATES))
        return CANDIDATES[~number if trial_round % 2 else number]  # back and forth, against drift

    def timed(self, rows: int, absent: int, seconds: float) -> None:
        """Learns from a step that ran `variant`."""
        if self._steps_to_trial:
            self._steps_to_trial -= 1
            return
        self._timings.append(Timing(self.variant, rows, absent, seconds))
        if len(self._timings) == RUN * ROUNDS * len(CANDIDATES):
            self.winner = fastest(self._timings)
            self._timings, self._steps_to_trial = [], STEPS_BETWEEN_TRIALS


def fastest(timings: list[Timing]) -> Variant:
    """The best of each option, by a linear fit of the steps' times.

    Steps differ far more in what they must read than by their variant, so the fit allows for that.
    It leaves out the steps that lie furthest from it, such as those that compiled or traced.
    """
    seconds = np.array([each.seconds for each in timings])
    terms = np.array(
        [
            [1, rows, absent, variant.keeps_clock, *(variant.guesses == n for n in GUESSES[1:])]
            for variant, rows, absent, _ in timings
        ],
        float,
    )
    usual = np.full(len(timings), True)
    for _ in range(3):
        costs = np.linalg.lstsq(terms[usual], seconds[usual], rcond=None)[0]
        errors = abs(seconds - terms @ costs)
        usual = errors <= np.quantile(errors, 1 - UNUSUAL_SHARE)
    clock, *guesses = costs[3:] + MARGIN * np.median(seconds)
    return Variant(GUESSES[np.argmin([0, *guesses])], bool(clock < 0))


def nudge_gpu() -> None:
    """Queues a tiny product, which reads no slot and which nothing waits for."""
    ones = mx.ones((64, 64))
    mx.async_eval(ones @ ones)
