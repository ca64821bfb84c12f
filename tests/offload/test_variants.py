"""The tuner finds the fastest way to wait for the disk, through steps that differ far more."""

import numpy as np
import pytest

from mlx_hyds.offload import variants
from mlx_hyds.offload.variants import CANDIDATES, Tuner, Variant

TRIAL = variants.RUN * variants.ROUNDS * len(CANDIDATES)


def run(tuner, steps, saving, seed=0):
    """Steps of 40 to 140 ms, the first few of which compile."""
    chance = np.random.default_rng(seed)
    for step in range(steps):
        absent = chance.integers(0, 80)
        seconds = 0.04 + 0.0012 * absent + chance.normal(0, 0.001) + (step < 5)
        tuner.timed(1, absent, seconds - saving(tuner.variant))


@pytest.mark.parametrize(
    ("saving", "winner"),
    [
        (lambda _: 0, Variant(0, False)),
        (lambda variant: 0.002 * variant.guesses, Variant(4, False)),
        (lambda variant: 0.005 * variant.keeps_clock - 0.001 * variant.guesses, Variant(0, True)),
        (lambda variant: 0.004 * (variant.guesses == 2) - 0.003 * variant[1], Variant(2, False)),
    ],
)
def test_only_a_variant_that_gains_is_kept(saving, winner):
    for seed in range(10):
        run(tuner := Tuner(), TRIAL + 5, saving, seed)
        assert tuner.variant == winner


def test_a_winner_that_stops_paying_is_dropped():
    run(tuner := Tuner(), TRIAL, lambda variant: 0.01 * variant.keeps_clock)
    assert tuner.variant.keeps_clock
    run(tuner, variants.STEPS_BETWEEN_TRIALS + TRIAL, lambda variant: -0.01 * variant.keeps_clock)
    assert not tuner.variant.keeps_clock
