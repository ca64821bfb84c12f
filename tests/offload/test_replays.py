"""A streamed step is replayed from one trace, which pauses at each router."""

import shutil
import weakref
from unittest import mock

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step

import mlx_hyds
from devtools.metalsim import simulate
from devtools.releases import load, small_release
from devtools.tiny import random_tokens, relative_error
from mlx_hyds.draft import proposer
from mlx_hyds.engine.chunks import ChunkSizes
from mlx_hyds.engine.loan import Loan
from mlx_hyds.models import network, tracing
from mlx_hyds.models.network import Network
from mlx_hyds.offload.streaming import StreamedMoE, kinds_of, stream_experts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        mx.default_device() == mx.cpu and not shutil.which("g++"),
        reason="on the CPU, MLX traces nothing without g++",
    ),
]
EXPERTS = 8


def twins(tmp_path, release, bits=None, **config):
    """A resident model, and one whose pool holds one layer's experts."""
    folder = small_release(tmp_path / "release", release, n_routed_experts=EXPERTS, **config)
    if bits:
        mlx_hyds.convert(folder, folder := tmp_path / "affine", True, q_bits=bits, quiet=True)
    model = load(folder, lazy=True)
    (kind,) = kinds_of(model.source.weights)
    model.pools = stream_experts(model, model.source, EXPERTS * kind.slot_bytes + 8)
    return load(folder), model


def decoded(model, cache, seeds, length=1, batch=1):
    """The steps' logits, which nothing evaluates in between."""
    steps = (random_tokens(length, batch=batch, seed=seed) for seed in seeds)
    return mx.concatenate([Network.__call__(model, ids, cache) for ids in steps], axis=1)


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], StreamedMoE.__call__
    monkeypatch.setattr(StreamedMoE, "__call__", lambda *args: calls.append(1) or build(*args))
    return calls


@pytest.fixture
def traces(monkeypatch):
    monkeypatch.setenv("MLX_HYDS_KERNELS", "off")
    for module in (network, proposer):
        monkeypatch.setattr(module, "kernel_choice", lambda: "as if on Metal")


@pytest.mark.parametrize(
    ("release", "bits", "length", "batch"),
    [("fp4", None, 1, 1), ("fp4", 4, 1, 1), ("bf16", None, 4, 2)],
)
def test_real_traces_over_kernels_give_a_resident_model_s_bits(
    tmp_path, monkeypatch, builds, release, bits, length, batch
):
    monkeypatch.setenv("MLX_HYDS_KERNELS", "on")
    layers = {"num_hidden_layers": 2, "compress_ratios": [0] * 3} if release == "fp4" else {}
    resident, model = twins(tmp_path, release, bits, **layers)
    resident.replays, caches = None, [model.new_cache(), model.new_cache()]
    with simulate(checked=False, traced=True):
        for seeds in (range(6), range(6, 8)):
            builds.clear()
            actual = decoded(model, caches[0], seeds, length, batch)
            assert mx.array_equal(actual, decoded(resident, caches[1], seeds, length, batch))
    assert not builds and model.pools[0].residency.evictions


def test_a_replay_that_is_cut_short_leaves_the_cache_and_the_pool_sound(
    tmp_path, monkeypatch, traces, builds
):
    monkeypatch.setattr(tracing, "kernel_mode", lambda: "auto")  # which checks each first replay
    resident, model = twins(tmp_path, "fp4", compress_ratios=[0] * 8)
    expected, cache = decoded(resident, resident.new_cache(), range(20)), model.new_cache()
    before = decoded(model, cache, range(8))
    builds.clear()
    (pool,) = model.pools
    with (
        mock.patch.object(pool, "ranges", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        decoded(model, cache, [99])
    assert not builds
    actual = mx.concatenate([before, decoded(model, cache, range(8, 20))], axis=1)
    assert relative_error(actual, expected) == 0
    assert all([*block.verdicts.values()] == [True] for block in model.replays.pieces.values())

    dropped = weakref.ref(pool)
    del model, pool, cache
    assert dropped() is None


def test_a_drafter_s_experts_stream_in_its_own_trace(tmp_path, monkeypatch, traces):
    monkeypatch.setenv("MLX_HYDS_DRAFT", "2")
    resident, model = twins(tmp_path, "fp4", drafter="mtp", compress_ratios=[0] * 8)

    def reply(model):
        return [token for token, _ in generate_step(random_tokens(9)[0], model, max_tokens=16)]

    assert reply(model) == (expected := reply(resident))
    Loan(model, ChunkSizes(model, None))._resize([EXPERTS + 3])
    assert reply(model) == expected  # no trace still reads the old slots
