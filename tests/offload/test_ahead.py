"""Decoding with the GPU a layer ahead gives a resident model's bits, whatever the pool holds."""

import itertools
from concurrent.futures import wait
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step

from devtools.releases import load, small_release
from devtools.tiny import random_tokens
from mlx_hyds.models import network
from mlx_hyds.models.network import Network
from mlx_hyds.offload.streaming import Routed, kinds_of, stream_experts
from mlx_hyds.offload.variants import Variant

pytestmark = pytest.mark.slow
EXPERTS = 8


@pytest.fixture(scope="module", params=["fp4", "bf16"])
def folder(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("ahead")
    return small_release(path, request.param, n_routed_experts=EXPERTS, hc_sinkhorn_iters=2)


@pytest.fixture(autouse=True)
def as_if_traced(monkeypatch):
    """Steps take the traced way, but run on plain ops and are built anew."""
    monkeypatch.setenv("MLX_HYDS_KERNELS", "off")
    monkeypatch.setattr(network, "kernel_choice", lambda: "as if on Metal")
    mx.disable_compile()
    yield
    mx.enable_compile()


def streamed(folder, slots, variant=Variant(4, True)):  # noqa: B008
    model = load(folder, lazy=True)
    (kind,) = kinds_of(model.source.weights)
    model.pools = stream_experts(model, model.source, slots * kind.slot_bytes + 8)
    model.disk_tuner = SimpleNamespace(variant=variant, timed=lambda *_: None)
    return model


def logits(model):
    """Of single steps, and of a round whose second row is partly masked."""
    cache, live = model.new_cache(), mx.arange(3) < mx.array([[3], [1]])
    steps = [Network.__call__(model, random_tokens(1, batch=2, seed=n), cache) for n in range(6)]
    with cache.advancing((2, 3), random_tokens(3, batch=2)) as step:
        step.live = live
        return mx.concatenate([*steps, model.forward(step)], axis=1)


@pytest.fixture
def reruns(monkeypatch):
    calls, again = [], Routed.again
    monkeypatch.setattr(Routed, "again", lambda routed: calls.append(1) or again(routed))
    return calls


@pytest.mark.parametrize("slots", [EXPERTS, 10])
def test_a_gpu_that_runs_as_late_as_it_can_reads_the_right_experts(
    folder, slots, reruns, monkeypatch
):
    """It starts nothing until the host waits for it, whereas every read ends at once."""
    expected, model = logits(load(folder)), streamed(folder, slots)
    (pool,), start = model.pools, model.pools[0]._start

    def at_once(*args, **options):
        start(*args, **options)
        wait(itertools.chain(*pool._filling.values()))

    pool._start = at_once
    monkeypatch.setattr(mx, "async_eval", lambda *_: None)
    assert mx.array_equal(logits(model), expected) and reruns and pool.residency.evictions


def test_steps_whose_experts_are_all_held_run_nothing_twice(folder, reruns):
    model = streamed(folder, 99, Variant(0, False))
    first, (pool,) = logits(model), model.pools
    reruns.clear()
    misses, hits = pool.residency.misses, pool.residency.hits
    assert mx.array_equal(logits(model), first)
    assert not reruns and pool.residency.misses == misses and pool.residency.hits > hits


def test_drafts_copied_from_the_context_need_no_drafter(folder, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_DRAFT", "3")
    prompt, model = random_tokens(9)[0], streamed(folder, 12)
    monkeypatch.setattr(
        "mlx_hyds.draft.lookup.History.match",
        lambda _, depth: SimpleNamespace(length=3, following=[5] * depth),
    )
    expected, actual = (
        [token for token, _ in generate_step(prompt, each, max_tokens=5)]
        for each in (load(folder), model)
    )
    assert actual == expected and model.drafter is None and model.drafting.take_stats().drafted


def test_an_interrupted_chunk_s_guesses_are_not_read_under_a_later_step(folder):
    (pool,) = streamed(folder, 16).pools
    slots = pool.fetch(0, np.tile([[0, 1], [2, 3]], (20, 1)))
    pool.note_hits(slots[0].tolist())
    pool.queue(mx.zeros(1))
    assert np.count_nonzero(pool.residency.expert_in >= 0) == 4
