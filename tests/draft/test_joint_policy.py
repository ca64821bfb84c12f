"""The plans for a batch, where the clock is a formula and each row has its own acceptance."""

import itertools
import random

import pytest

from mlx_hyds.draft.policy import DraftPolicy, DraftSource, Offers, new_tallies

DRAFTER, MATCH = DraftSource.DRAFTER, DraftSource.LONG_MATCH


def seconds_of(depths, per_draft):
    """A pass reads the dense weights once, and the experts of each token and draft."""
    return 1 + 0.3 * len(depths) + per_draft * sum(depths) + 0.2 * any(depths)


def best_speed(acceptances, per_draft, deepest):
    def speed(depths):
        pairs = zip(acceptances, depths, strict=True)
        tokens = sum(p**n for p, depth in pairs for n in range(depth + 1))
        return tokens / seconds_of(depths, per_draft)

    return max(map(speed, itertools.product(range(deepest + 1), repeat=len(acceptances))))


def decode(policy, acceptances, per_draft, depths, passes=500):
    """The tokens a second, and the plans. `depths` are each row's offers."""
    rng, offers = random.Random(0), [Offers(new_tallies(), each) for each in depths]
    tokens, seconds, plans = 0, 0.0, []
    for _ in range(passes):
        plans.append(plan := policy.choose(offers, 0, fixed=False))
        cost, gained = seconds_of([row.depth for row in plan.rows], per_draft), len(offers)
        for row, offer, chance in zip(plan.rows, offers, acceptances, strict=True):
            accepted = next((n for n in range(row.depth) if rng.random() >= chance), row.depth)
            policy.judged(row, accepted, offer.tallies)
            gained += accepted
        policy.tokens += gained / len(offers)
        policy.timed(plan, 0, cost)
        tokens, seconds = tokens + gained, seconds + cost
    return tokens / seconds, plans


@pytest.mark.parametrize(
    ("acceptances", "per_draft", "deepest"),
    [
        ([0.85, 0.85], 0.2, 7),
        ([0.95, 0.3], 0.2, 7),
        ([0.9, 0.7, 0.5, 0.1], 0.2, 3),
        ([0.6] * 4, 0.25, 3),
        ([0.9, 0.4], 0.4, 7),
        ([0.2, 0.2], 0.3, 7),
        ([0.8] * 4, 0.8, 3),
    ],
)
def test_a_batch_runs_near_its_best_speed(acceptances, per_draft, deepest):
    speed, _ = decode(
        DraftPolicy(), acceptances, per_draft, [{DRAFTER: deepest}] * len(acceptances)
    )
    assert speed > 0.93 * best_speed(acceptances, per_draft, deepest)


def test_each_row_gets_its_own_source_and_depth():
    offers = [{MATCH: 4}, {DRAFTER: 4}, {DRAFTER: 4}]
    _, plans = decode(DraftPolicy(), [1, 0.75, 0], 0.15, offers, passes=200)
    copying, drafting, hopeless = zip(*(plan.rows for plan in plans[100:]), strict=True)
    assert {(row.source, row.depth) for row in copying} == {(MATCH, 4)}
    assert 1.5 < sum(row.depth for row in drafting) / 100 < 3.5
    assert sum(row.depth for row in hopeless) / 100 < 0.2


def test_what_does_not_pay_in_a_batch_is_still_tried_alone():
    policy = DraftPolicy()
    _, together = decode(policy, [0.8] * 4, 2.0, [{DRAFTER: 3}] * 4, passes=50)
    _, alone = decode(policy, [0.8], 0.1, [{DRAFTER: 3}], passes=50)
    assert not together[-1].depth and alone[-1].depth
