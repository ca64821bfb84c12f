import math

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.sample_utils import make_sampler

from mlx_hyds.engine.options import Penalties, Sampling
from mlx_hyds.engine.sampling import Sampler, Slot, sample, shared_noise
from mlx_hyds.errors import InputError

LOGITS = mx.array([2.0, 1.5, 1.0, 0.0, -0.5, -1.0, -3.0, 0.7])
DRAWS = 8000


def sampler(seed=0, penalties=None, **sampling):
    return Sampler(Sampling(**sampling), penalties or Penalties(), seed, [7])


def draws(sampler, logits=LOGITS, count=DRAWS):
    slots = [Slot(sampler, position, None) for position in range(count)]
    return np.array(sample(mx.broadcast_to(logits, (count, len(logits))), slots))


def shares(tokens):
    return np.bincount(tokens, minlength=len(LOGITS)) / len(tokens)


@pytest.mark.parametrize("temp", [0.5, 1.0, 3.0])
def test_draws_follow_the_softmax(temp):
    expected = np.array(mx.softmax(LOGITS / temp))
    chi_square = DRAWS * ((shares(draws(sampler(temp=temp))) - expected) ** 2 / expected).sum()
    assert chi_square < 24.3  # one in a thousand, at 7 degrees of freedom


@pytest.mark.parametrize("filters", [{"top_p": 0.7}, {"top_k": 3}, {"min_p": 0.3}])
def test_filters_are_mlx_lm_s(filters):
    mx.random.seed(0)
    logprobs = mx.broadcast_to(LOGITS - mx.logsumexp(LOGITS), (DRAWS, len(LOGITS)))
    stock = shares(np.array(make_sampler(temp=0.8, **filters)(logprobs)))
    ours = shares(draws(sampler(temp=0.8, **filters)))
    assert ((ours > 0) == (stock > 0)).all() and np.abs(ours - stock).max() < 0.03


def test_xtc_removes_the_top_choices_as_often_as_it_is_told():
    xtc = Penalties(xtc_probability=0.5, xtc_threshold=0.12)
    first = mx.softmax(LOGITS)[0].item()
    assert shares(draws(sampler(penalties=xtc)))[0] == pytest.approx(first / 2, abs=0.02)


def test_a_draw_depends_on_the_seed_and_the_position_alone():
    samplers = [sampler(1), sampler(2), sampler(1, temp=0), sampler(1, top_k=4)]
    slots = [Slot(each, position, None) for position in range(30) for each in samplers]
    logits = mx.broadcast_to(LOGITS, (len(slots), len(LOGITS)))
    together = sample(logits, slots).tolist()
    mx.random.seed(99)
    assert together == [sample(logits[:1], [slot]).item() for slot in slots]
    assert together[0::4] != together[1::4]


def test_a_drafter_with_the_same_noise_nears_the_bound_of_rejection_sampling():
    guess = LOGITS + mx.array([0.4, -0.4, 0.3, 0, 0.5, 0, 0, -0.3])
    one = sampler()
    (noise,) = shared_noise([one], [0], 2000).values(len(guess))
    drafts = mx.argmax(guess + noise, axis=1).tolist()
    bound = mx.minimum(mx.softmax(LOGITS), mx.softmax(guess)).sum().item()
    assert bound - 0.04 < (draws(one, count=2000) == drafts).mean() <= bound + 0.02


@pytest.mark.parametrize(
    "settings", [{"temp": 1e-30}, {"top_p": 1e-60}, {"min_p": 1}, {"temp": 9e37, "top_k": 1}]
)
def test_extreme_settings_are_greedy(settings):
    assert not draws(sampler(**settings), count=50).any()


@pytest.mark.parametrize("value", [True, math.nan, math.inf, -(2**63), 2**200, "1", None])
def test_no_odd_value_passes_any_field(value):
    for kind in (Sampling, Penalties):
        for name in vars(kind()).keys() - {"logit_bias"}:
            with pytest.raises(InputError, match=name):
                kind(**{name: value})
