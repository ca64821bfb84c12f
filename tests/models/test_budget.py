import mlx.core as mx
import pytest

from devtools.releases import HY4, TINY_DSPARK
from devtools.tiny import CONFIGS
from mlx_hyds.cache import Cache, Step
from mlx_hyds.cache.buffers import Packing
from mlx_hyds.mac import MAC_SIZES, Mac
from mlx_hyds.models import budget, build, read_config
from mlx_hyds.settings import GIB


def test_95_percent_of_the_limit_is_usable(monkeypatch):
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", "100")
    assert budget.usable_bytes() == 95 * GIB
    assert (budget.limit_for(95 * GIB), budget.limit_for(95 * GIB + 1)) == (100 * GIB, 101 * GIB)


@pytest.mark.parametrize("gib", MAC_SIZES)
def test_each_mac_is_the_smallest_for_what_just_fills_it(gib):
    mac = Mac.with_memory(gib)
    assert mac.max_limit == max(mac.limit, (gib - 8) * GIB)
    assert budget.smallest_mac(room := budget.usable_bytes(mac.max_limit)) == gib
    assert budget.smallest_mac(room + 1) != gib


@pytest.mark.parametrize(
    ("model_type", "drafter", "dtype", "packing"),
    [
        ("deepseek_v4", None, mx.float32, None),
        ("deepseek_v4", "mtp", mx.bfloat16, Packing(32, 4)),
        ("deepseek_v4", "dspark", mx.float16, None),
        ("hy_v4", None, mx.float32, None),
        ("hy_v4", "mtp", mx.bfloat16, Packing(32, 8)),
    ],
)
def test_cache_bytes_is_what_the_buffers_take(model_type, drafter, dtype, packing):
    """Nothing is evaluated: shapes are enough. A traced step reserves the most, so ask like one."""
    changes = TINY_DSPARK if drafter == "dspark" else {}
    config = read_config(CONFIGS[model_type] | changes | {"max_position_embeddings": 2**20})
    network = build(config, drafter)
    network.set_dtype(dtype, lambda kind: kind == mx.float32)
    cache = Cache(config.snapshot_interval)
    if packing:
        cache.pack(packing)
    for start, tokens in ((0, 40), (2040, 2140)):  # the second chunk passes a snapshot
        for row in cache.rows:
            row.computed = start
        network(mx.zeros((1, tokens - start), mx.uint32), cache)
        counted = budget.cache_bytes(config, tokens, dtype, packing, drafter)
        assert 0.7 * counted < sum(array.nbytes for array in cache.arrays()) <= counted
    for tokens in (9_000, 100_000, 1_000_000):
        Step([tokens - 1], 1, store=cache.store).prepare({})
        counted = budget.cache_bytes(config, tokens, dtype, packing, drafter)
        assert sum(array.nbytes for array in cache.arrays()) == counted


def test_the_longest_context_is_the_last_that_fits():
    size = budget.CacheSize(read_config(HY4))
    tokens = size.max_tokens(10 * GIB)
    assert size(tokens) <= 10 * GIB < size(tokens + 1)
    assert size.max_tokens(0) == 0
