import pytest

from devtools.releases import RELEASES
from mlx_hyds.models import read_config
from mlx_hyds.tuning import estimate
from mlx_hyds.tuning.chip import M3_ULTRA

FLASH = read_config(RELEASES["flash-0731"][0])


def test_the_formulas_are_near_the_cost_model_for_lossless_flash():
    assert 1 / estimate.token_seconds(FLASH, 11.4e9, M3_ULTRA) == pytest.approx(42.3, rel=0.03)
    for tokens, speed in [(2**11, 612), (2**15, 563), (2**18, 374)]:
        seconds = estimate.prompt_seconds(FLASH, 13.3e9, M3_ULTRA, tokens)
        assert tokens / seconds == pytest.approx(speed, rel=0.15)


def test_streaming_slows_with_every_expert_that_is_not_held():
    seconds = [estimate.streaming_seconds(FLASH, 2e9, held) for held in (1, 0.5, 0.1, 0)]
    assert seconds[0] == 0 and seconds == sorted(set(seconds))


@pytest.mark.parametrize(("speed", "text"), [(42, "28 to 42"), (12, "8.0 to 12.0")])
def test_a_range_has_a_decimal_only_when_slow(speed, text):
    assert estimate.speed_range(1 / speed) == text


def test_int8_gains_on_a_short_prompt_what_others_have_measured_and_less_on_a_long_one():
    def gain(tokens):
        slow, fast = (estimate.prompt_seconds(FLASH, 13.3e9, M3_ULTRA, tokens, x) for x in (0, 1))
        return slow / fast

    assert gain(2**11) == pytest.approx(1.32, rel=0.03)
    assert 1 < gain(2**18) < gain(2**11)
