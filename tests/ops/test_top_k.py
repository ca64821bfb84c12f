import mlx.core as mx
import numpy as np
import pytest

from devtools.metalsim import simulate
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.top_k import top_k

pytestmark = pytest.mark.usefixtures("metal")


def best_by_numpy(row, k):
    order = np.argsort(-row, kind="stable")[:k]
    chosen = np.sort(order[row[order] > -np.inf])
    return [*chosen.tolist(), *[-1] * (k - len(chosen))]


def assert_exact(rows, k):
    rows = np.array(rows, np.float32)
    expected = [best_by_numpy(row, k) for row in rows]
    assert top_k(mx.array(rows)[None], k)[0].tolist() == expected
    with plain():
        assert top_k(mx.array(rows)[None], k)[0].tolist() == expected


def hard_rows(length, k, seed=0):
    random = np.random.default_rng(seed)
    normal, index = random.standard_normal(length), np.arange(length)
    last_bits = (np.uint32(0x3F800000) + random.integers(0, 4096, length, np.uint32)).view(
        np.float32
    )
    return [
        normal,
        normal.round(1),
        last_bits,
        -last_bits,
        random.choice([0.0, -0.0, -1.0], length),
        random.choice([np.inf, 3e38, -3e38, 1e-30, -np.inf], length),
        np.where(index < k // 2, normal, -np.inf),
        np.where(index >= length - k, normal, -np.inf),
        np.full(length, -np.inf),
        np.ones(length),
        index,
    ]


@pytest.mark.parametrize(
    ("length", "k"),
    [(6, 6), (7, 6), (333, 1), (333, 37), (513, 512), (4099, 512), (4099, 1024), (8200, 2048)],
)
def test_one_launch(length, k, metal):
    assert_exact(hard_rows(length, k), k)
    assert metal.launches == {"top_k": 1}


@pytest.mark.parametrize("k", [37, 2048])
def test_segments(k, metal):
    with simulate(reverse=True):
        assert_exact(hard_rows(20011, k), k)
    assert metal.launches == {"top_k": 2}


@pytest.mark.parametrize(("length", "k"), [(2**18, 512), (2**20, 2048)])
def test_a_million_tokens_take_two_launches_on_many_threadgroups(length, k, metal):
    assert_exact(hard_rows(length, k)[1:2], k)
    assert [launch.threadgroups for launch in metal.log] == [22, 1]


def test_nan_is_never_chosen():
    assert_exact([[1.0, np.nan, 3.0, -np.nan, -np.inf, 2.0, 0.0, 5.0]], 6)


@pytest.mark.parametrize("length", [100, 20000])
def test_the_self_check_passes(length, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert top_k.trusts(top_k.launcher_for(mx.zeros((1, 1, length)), 37))
