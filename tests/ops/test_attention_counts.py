"""Limits on the work of attention and the indexer. devtools/attention has the method."""

import pytest

from devtools.attention import counts
from devtools.metalsim.intercept import HAS_GPU

pytestmark = pytest.mark.skipif(HAS_GPU, reason="only the simulator counts")


@pytest.mark.slow
def test_inner_loops_are_mostly_matrix_operations():
    assert 0.85 <= counts.attention_loop("hy4", tensor_units=False).products < 1
    assert 0.9 <= counts.indexer_loop(32, tensor_units=False).products < 1


def test_padding_is_small_even_in_a_short_prompt():
    assert 1 <= counts.flops_ratio("flash", 2048, queries=24) <= 1.15
