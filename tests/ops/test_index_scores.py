import mlx.core as mx
import numpy as np
import pytest

from devtools.attention.layers import index_arguments
from devtools.metalsim.intercept import HAS_GPU
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.runtime.dispatch import plain
from tests.ops.compare import assert_close

pytestmark = pytest.mark.usefixtures("metal")


def assert_same_scores(*args):
    launchers = index_scores.launchers_for(*args)
    assert launchers
    with plain():
        expected = index_scores(*args)
    hidden = mx.isneginf(expected)
    for actual in (launcher(*args) for launcher in launchers):
        assert mx.array_equal(mx.isneginf(actual), hidden)
        assert_close(mx.where(hidden, 0, actual), mx.where(hidden, 0, expected))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
@pytest.mark.parametrize(("heads", "seen"), [(64, 2049), (32, 4100)], ids=["deepseek", "hy4"])
def test_real_decode_sizes(heads, seen, dtype, metal):
    assert_same_scores(*index_arguments(heads, 128, 32, dtype, [[seen]], seen + 255))
    assert set(metal.launches) == {"index_scores"}
    assert metal.log[0].threadgroups * metal.log[0].threads_per_group > 64 * 32


@pytest.mark.parametrize("heads", [64, 32], ids=["deepseek", "hy4"])
def test_real_widths_in_prefill(heads, metal):
    assert_same_scores(*index_arguments(heads, 128, 32, mx.bfloat16, [np.arange(120, 139)], 141))
    assert metal.launches["rope"] == metal.launches["index_scores"]


@pytest.mark.parametrize(
    ("heads", "width", "pairs", "dtype"),
    [(3, 32, 5, mx.bfloat16), (9, 64, 8, mx.float16), (11, 160, 80, mx.float32)],
    ids=str,
)
@pytest.mark.parametrize("count", [5, 19])
def test_ragged_sizes(count, heads, width, pairs, dtype):
    visible = np.array([[0], [77 - count]]) + np.arange(count)
    assert_same_scores(*index_arguments(heads, width, pairs, dtype, visible, 77))


def test_a_row_does_not_depend_on_its_company():
    *queries, keys, visible, length = index_arguments(
        11, 160, 80, mx.float32, [np.arange(53, 70)], 77
    )
    together = index_scores(*queries, keys, visible, length)
    for n in (0, 16):
        one = [x[:, n : n + 1] for x in queries]
        alone = index_scores(*one, keys, visible[:, n : n + 1], 70)
        assert mx.array_equal(alone[0, 0], together[0, n, :70])


@pytest.mark.skipif(HAS_GPU, reason="only the simulator counts bytes")
@pytest.mark.parametrize(("count", "passes"), [(1, 1), (32, 2)])
def test_visible_keys_are_read_once_and_heads_are_not_stored(count, passes, metal):
    index_scores(*index_arguments(3, 32, 5, mx.bfloat16, [[160] * count], 256))
    launch = metal.log[-1]
    assert launch.bytes_read["keys"] == passes * 160 * 32 * 2
    assert launch.bytes_written == {"scores": count * 256 * 4}


def test_the_self_check_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for visible in ([[9]], [[9] * 19]):
        for launcher in index_scores.launchers_for(
            *index_arguments(3, 32, 5, mx.bfloat16, visible, 9)
        ):
            assert index_scores.trusts(launcher)
