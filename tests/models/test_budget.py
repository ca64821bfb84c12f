import pytest

from devtools.releases import HY4
from mlx_hyds.models import budget, read_config
from mlx_hyds.settings import GIB


def test_the_budget_is_weights_cache_and_scratch():
    config = read_config(HY4)
    assert budget.needed_bytes(config, 10**9, 1000) == 10**9 + 95_232_000 + 3 * GIB


@pytest.mark.parametrize("gib", budget.MAC_SIZES)
def test_each_mac_is_the_smallest_for_what_just_fills_it(gib):
    room = budget.largest_working_set(gib * GIB)
    assert budget.default_working_set(gib * GIB) <= room < gib * GIB
    assert budget.smallest_mac(room) == gib
    assert budget.smallest_mac(room + 1) != gib
