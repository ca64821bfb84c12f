"""The automatic depth, on a model that does no arithmetic and whose clock is its cost."""

import random

import mlx.core as mx
import pytest

from devtools.tiny import HY4
from mlx_hyds.draft import Lookahead
from mlx_hyds.draft.proposer import Drafts
from mlx_hyds.models import read_config
from mlx_hyds.plugin.model import Model


class Machine(Model):
    """A step takes one second. The text counts upward, unless it is given."""

    def __init__(self, first_row, per_row, acceptance, *, text=range(4096), has_drafter=True):
        super().__init__(read_config(HY4 | {"vocab_size": 4096, "tie_word_embeddings": True}))
        self.costs = lambda depth: 1 + (depth and first_row + per_row * (depth - 1))
        self.acceptance, self.has_drafter, self.token_at = acceptance, has_drafter, text.__getitem__
        self.now, self.chance = 0.0, random.Random(0)
        self.drafting = Lookahead(clock=lambda: self.now)
        self.drafting.proposer, self.has_confidence = self.propose, False
        self.memory = self.make_cache()[0]
        self.eval()

    @property
    def drafter(self):
        return self if self.has_drafter else None

    def __bool__(self):
        return True

    def deepest(self, wanted):
        return wanted

    def propose(self, network, store, token, positions, depth, *_):
        right = [self.chance.random() < self.acceptance for _ in range(depth)]
        drafts = [self.token_at(positions[0] + 1 + n) * ok for n, ok in enumerate(right)]
        return Drafts(mx.concatenate([token, mx.array([drafts], mx.uint32)], axis=1))

    def forward(self, step, *_, **__):
        self.now += self.costs(step.length - 1)
        return step.after_writes(mx.ones((1, step.length, 1)))

    def speed(self, tokens):
        """Over that of steps alone."""
        began, first = self.now, self.memory.offset
        for position in range(first, first + tokens):
            mx.eval(self(mx.array([[self.token_at(position)]]), [self.memory]))
        return tokens / (self.now - began)

    def best_speed(self):
        tokens = [sum(self.acceptance**n for n in range(depth + 1)) for depth in range(8)]
        return max(count / self.costs(depth) for depth, count in enumerate(tokens))


@pytest.fixture(autouse=True)
def automatic(monkeypatch):
    monkeypatch.delenv("MLX_HYDS_DRAFT", raising=False)


@pytest.mark.parametrize(
    ("first_row", "per_row", "acceptance"),
    [(0.3, 0.3, 0.0), (0.1, 0.1, 0.05), (1.2, 1.2, 0.8), (1.0, 0.3, 0.4)],
)
def test_drafts_that_cannot_pay_cost_under_two_percent(first_row, per_row, acceptance):
    machine = Machine(first_row, per_row, acceptance)
    assert machine.best_speed() == 1
    assert machine.speed(1000) > 0.98


@pytest.mark.parametrize(
    ("first_row", "per_row", "acceptance"),
    [(0.3, 0.3, 0.75), (0.1, 0.1, 0.95), (0.2, 0.2, 0.5), (1.0, 0.1, 0.9)],
    ids=["shallow", "deep", "marginal", "only-deep-pays"],
)
def test_the_depth_is_near_the_best_and_the_gain_is_reported(first_row, per_row, acceptance):
    machine = Machine(first_row, per_row, acceptance)
    speed = machine.speed(1200)
    assert speed > 0.93 * machine.best_speed()
    stats = machine.drafting.take_stats()
    assert stats.gain == pytest.approx(speed, rel=0.01)
    assert str(stats).endswith(f"{stats.gain:.2f}x speed")
    assert str(machine.drafting.stats) == "no drafts"


def test_drafting_stops_and_starts_with_the_acceptance():
    machine = Machine(0.3, 0.3, 0.9)
    assert machine.speed(300) > 1.5
    machine.acceptance = 0.0
    assert machine.speed(300) > 0.85
    assert machine.speed(200) > 0.98
    machine.acceptance = 0.9
    machine.speed(300)
    assert machine.speed(200) > 1.5


def test_a_slow_spell_does_not_end_drafting_for_good():
    machine = Machine(3.0, 3.0, 0.9)
    machine.speed(100)
    machine.costs = lambda depth: 1 + 0.2 * depth
    machine.speed(1000)
    assert machine.speed(200) > 1.8


def test_a_copy_is_drafted_from_the_context():
    machine = Machine(0.2, 0.2, 0.0, text=list(range(100)) * 5, has_drafter=False)
    assert machine.speed(100) == 1
    assert machine.speed(300) > 2.8


@pytest.mark.parametrize(("setting", "waits"), [("0", 0), ("auto", 0), ("3", 1)])
def test_only_rounds_wait_for_the_gpu_and_once_a_token(setting, waits, monkeypatch):
    """What was there before the call is finished, except for the token being sampled."""
    monkeypatch.setenv("MLX_HYDS_DRAFT", setting)
    machine, read = Machine(0.3, 0.3, 0.7, has_drafter=setting != "auto"), []
    machine.speed(1)
    for name in ("item", "tolist"):
        original = getattr(mx.array, name)
        monkeypatch.setattr(mx.array, name, lambda x, f=original: read.append(id(x)) or f(x))
    monkeypatch.setattr(mx, "eval", read.append)
    for position in range(1, 20):
        token, run = mx.array([[position]]), machine.memory.lookahead
        finished = [machine.memory.unchecked, run and run.round and run.round.ids]
        read.clear()
        machine(token, [machine.memory])
        assert [each for each in read if each not in map(id, finished)] == [id(token)] * waits
