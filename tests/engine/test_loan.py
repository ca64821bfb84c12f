"""A streamed model's pool lends memory to a long prompt, and gets it back."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import pytest

from devtools.engines import Client, run, tick
from devtools.releases import RELEASES, load, small_release
from devtools.tiny import random_tokens
from mlx_hyds.engine import chunks, loan
from mlx_hyds.engine.chunks import ChunkSizes
from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.engine.scheduler import Scheduler
from mlx_hyds.models import budget, read_config
from mlx_hyds.offload.streaming import kinds_of, stream_experts

SLOTS, PROMPT = 20, random_tokens(97)[0].tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_release(tmp_path_factory.mktemp("loan"), "fp4", n_routed_experts=8)


@pytest.fixture
def scheduler(folder, monkeypatch):
    """It has scratch for chunks of 12 tokens, and 4 more take a slot's bytes."""
    model = load(folder, lazy=True)
    (kind,) = kinds_of(model.source.weights)
    model.pools = stream_experts(model, model.source, SLOTS * kind.slot_bytes + 8)
    memory = MemoryBudget.measure(model)
    for module in (budget, loan):
        monkeypatch.setattr(module, "BASE_CHUNK", 12)
    monkeypatch.setattr(chunks, "MIN_CHUNK", 12)
    monkeypatch.setattr(chunks, "MAX_CHUNK", 48)
    monkeypatch.setattr(budget, "scratch_bytes", lambda _, chunk: chunk * kind.slot_bytes // 4)
    monkeypatch.setattr(loan.Loan, "_pays", lambda *_: True)
    return Scheduler(model, replace(memory, cache_budget=memory.row_bytes(len(PROMPT) + 512)))


def test_a_long_prompt_borrows_its_scratch_and_leaves_the_most_used_experts(scheduler, folder):
    model, client = scheduler.model, Client(scheduler, PROMPT, 4)
    (pool,) = model.pools
    dropped = weakref.ref(pool.experts.up_proj.weight), weakref.ref(model.replays)
    scheduler.admit()
    scheduler.prefill()
    assert (scheduler.prefills[0].cache.offset, pool.capacity) == (48, SLOTS - 9)
    assert len(pool.experts.up_proj.weight) == pool.capacity and not any(x() for x in dropped)
    while scheduler.prefills:
        scheduler.prefill()
    uses, held = pool.residency.uses, pool.residency.slot_of >= 0
    assert held.sum() == SLOTS and uses[held].min() >= uses[~held].max()
    run(scheduler)

    resident = load(folder, lazy=True)
    expected = Client(other := Scheduler(resident, scheduler.memory, None, 48), PROMPT, 4)
    run(other)
    assert client.reply == expected.reply and len(client.reply) == 4


@pytest.mark.parametrize("end", ["cancelled", "fails"])
def test_a_prompt_that_ends_early_gives_the_memory_back(scheduler, end, monkeypatch):
    client, (pool,) = Client(scheduler, PROMPT, 4), scheduler.model.pools
    tick(scheduler)
    assert pool.capacity < SLOTS
    if end == "cancelled":
        scheduler.cancel(client.generation)
    else:
        with monkeypatch.context() as broken:
            broken.setattr(pool.reader, "read", lambda *_: 1 / 0)
            tick(scheduler)
    assert scheduler.idle and pool.capacity == SLOTS
    after = Client(scheduler, PROMPT[:9], 2)
    run(scheduler)
    assert after.statistics.reply_tokens == 2


def test_resizing_never_holds_the_old_arrays_beside_the_new(scheduler):
    (pool,) = scheduler.model.pools
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    pool.resize(SLOTS - 1)
    assert mx.get_active_memory() < before and mx.get_peak_memory() < before + 64


@pytest.mark.parametrize(
    ("slots", "tokens", "chunk"),
    [
        (6690, 2**14, 2048),  # on 64 GB
        (6690, 2**15, 8192),
        (2909, 4096, 2048),  # on 36 GB
        (2909, 2**13, 8192),
        (900, 2**14, 4096),
    ],
)
def test_flash_borrows_only_for_a_prompt_that_is_worth_the_refill(slots, tokens, chunk):
    sizes = []
    pool = SimpleNamespace(
        capacity=slots, per_layer=256, layers=range(43), slot_bytes=6_400_000, resize=sizes.append
    )
    config = read_config(RELEASES["flash-0731"][0])
    model = SimpleNamespace(config=config, stage=None, replays=None, pools=[pool])
    lender = loan.Loan(model, of_chunks := ChunkSizes(model, None))
    assert lender.chunk_size("a prompt", 0, tokens, 0) == chunk
    assert (slots - min(sizes, default=slots)) * pool.slot_bytes >= of_chunks.extra_bytes(chunk)
    assert lender.chunk_size("another", 0, tokens, 0) == 2048
