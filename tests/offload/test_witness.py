"""On the witness's simulated Mac, the real layers and pool keep the GPU and the disk at work."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.large_models.witness import guesses, machine
from benchmarks.large_models.witness.replay import LOOKUP_SECONDS, Replay, Work
from devtools.releases import load, small_release
from mlx_hyds.offload import ahead
from mlx_hyds.offload.variants import Variant

LAYERS, WORK = 8, Work(attention=5e-4, shared=1e-4, routed=2e-4, head=1e-3)
HELD = np.tile([0, 1], (1, LAYERS, 1))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = {"num_hidden_layers": LAYERS, "compress_ratios": [0] * 9, "n_routed_experts": 8}
    return load(small_release(tmp_path_factory.mktemp("witness"), "fp4", **config), lazy=True)


@pytest.fixture
def seconds(model, monkeypatch):
    """Of a step that needs one absent expert in each of some layers. Python takes no time."""
    monkeypatch.setattr(time, "thread_time", lambda: 0.0)
    monkeypatch.setattr(machine, "READ_LATENCY", 2e-3)

    def step(missing, variant=Variant(0, False)):  # noqa: B008
        with (replay := Replay(model, 64, machine.Machine(1e12))).simulated():
            replay.forward(HELD, WORK)
            replay.tuner = SimpleNamespace(variant=variant, timed=lambda *_: None)
            start, chosen = replay.machine.now, HELD.copy()
            chosen[0, missing, 1] = 7
            replay.forward(chosen, WORK)
        return replay.machine.now - start

    return step


def test_without_a_miss_the_gpu_has_no_gap(seconds):
    busy = LAYERS * (sum(WORK[:3]) + LOOKUP_SECONDS) + WORK.head
    ends = seconds([]) - busy
    assert 0 < ends < 1e-3  # eight waits for the host would take 1.6 ms more


def test_a_right_guess_overlaps_the_next_read(seconds, monkeypatch):
    monkeypatch.setattr(guesses, "COVERED", 1)
    monkeypatch.setattr(guesses, "WASTED", 0)
    monkeypatch.setattr(guesses, "GUESSES", 2)
    assert seconds([4, 5], Variant(2, False)) < seconds([4, 5]) - 1e-3


def test_the_clock_is_kept_only_while_a_step_waits_for_the_disk(seconds, monkeypatch):
    nudges = []
    monkeypatch.setattr(ahead, "nudge_gpu", lambda: nudges.append(1))
    seconds([], Variant(0, True))
    seconds([4])
    assert not nudges
    seconds([4], Variant(0, True))
    assert 3 <= len(nudges) <= 4


def test_early_choices_are_as_good_as_those_published():
    router, chance = guesses.EarlyRouter(), np.random.default_rng(0)
    absent, (misses, right, wrong) = np.arange(64) < 10, np.zeros(3)
    for _ in range(2000):
        chosen = chance.choice(64, 6, replace=False)
        read = {expert for expert in router.choose(chosen, absent) if absent[expert]}
        misses += absent[chosen].sum()
        right, wrong = right + len(read & {*chosen}), wrong + len(read - {*chosen})
    assert 0.42 < right / misses < 0.48 and 0.36 < wrong / right < 0.46
