"""A slot holds what it claims to, whatever goes wrong and however late the GPU runs."""

import errno
import itertools
import os
import sys
import threading
import time
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from devtools.releases import load, small_release
from mlx_hyds.offload.residency import Residency
from mlx_hyds.offload.streaming import kinds_of, stream_experts

EXPERTS, LAYERS = 8, 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_release(tmp_path_factory.mktemp("pool"), "fp4", n_routed_experts=EXPERTS)


def new_pool(folder, slots):
    model = load(folder, lazy=True)
    (kind,) = kinds_of(model.source.weights)
    (pool,) = stream_experts(model, model.source, slots * kind.slot_bytes + 8)
    return pool


def holds(folder, pool, expert, slot):
    return all(
        np.array_equal(memory, np.fromfile(folder / file, np.uint8, len(memory), offset=offset))
        for file, offset, memory in pool.ranges(expert, slot)
    )


def served(pool, steps, seed=0):
    """The pairs of expert and slot that random steps are given, a wave at a time."""
    chance = np.random.default_rng(seed)
    for _, layer in itertools.product(range(steps), range(LAYERS)):
        some = [-1, *chance.choice(EXPERTS, 5)]
        chosen = chance.choice(some, (chance.choice([1, 1, 40]), 2))
        if chance.random() < 0.3:
            pool.prefetch(chance.choice(LAYERS * EXPERTS, 2, replace=False))
        fits, given = min(chosen.size, EXPERTS) <= pool.capacity, 0
        waves = pool.hits_then_misses if fits else pool.waves
        whole = fits and chance.random() < 0.5
        for slots in [pool.fetch(layer, chosen)] if whole else waves(layer, chosen):
            given += slots >= 0
            yield set(zip(chosen[slots >= 0] + layer * EXPERTS, slots[slots >= 0], strict=True))
        assert np.all(given == (chosen >= 0))


def assert_sound(folder, pool, steps=3):
    table = np.concatenate([np.array(each)[:-1] for each in pool.tables.on_gpu])
    assert all(holds(folder, pool, n, table[n]) for n in np.flatnonzero(table >= 0))
    for pairs in served(pool, steps, seed=1):
        pool.queue(mx.zeros(1))
        assert all(holds(folder, pool, *pair) for pair in pairs)


@pytest.mark.parametrize("slots", [1, 3, 8, 26])
def test_no_slot_is_written_before_a_late_gpu_has_read_it(folder, slots, monkeypatch):
    """This GPU runs nothing until the host waits for it, and by then the disk has had its time."""
    pool, ran = new_pool(folder, slots), []

    def wait_for(outputs):
        time.sleep(0.002 * len(outputs))
        ran.extend(holds(folder, pool, *pair) for pairs in outputs for pair in pairs)

    monkeypatch.setattr(mx, "async_eval", lambda _: None)
    monkeypatch.setattr(mx, "eval", wait_for)
    for pairs in served(pool, 12):
        pool.queue(pairs)
    assert len(ran) > 30 and all(ran) and pool.residency.evictions


@pytest.mark.parametrize("slots", [8, 26])
def test_no_slot_in_a_table_is_written_while_work_is_queued_ahead(folder, slots, monkeypatch):
    pool, ran, chance = new_pool(folder, slots), [], np.random.default_rng(0)

    def wait_for(pairs):
        time.sleep(0.002)
        ran.extend(holds(folder, pool, *pair) for pair in pairs or ())

    monkeypatch.setattr(mx, "async_eval", lambda _: None)
    monkeypatch.setattr(mx, "eval", wait_for)
    for layer in [*range(LAYERS)] * 8:
        table = enumerate(pool.tables.on_gpu[layer].tolist())
        pool.queue_ahead(layer, [(layer * EXPERTS + n, slot) for n, slot in table if slot >= 0])
        pool.receive(pool.request((layer + 1) % LAYERS, chance.choice(EXPERTS, (2, 2))))
        pool.wait_for(layer)
    assert len(ran) > 60 and all(ran) and pool.residency.evictions


@pytest.mark.parametrize("slots", [3, 26])
def test_a_read_that_fails_halfway_leaves_no_slot_wrong(folder, slots):
    pool, calls, preadv = new_pool(folder, slots), itertools.count(), os.preadv

    def failing(*args):
        if next(calls) == 40:
            raise OSError(errno.EIO, "Input/output error")
        return preadv(*args)

    with mock.patch("os.preadv", failing), pytest.raises(OSError, match=r"error.*safetensors"):
        list(served(pool, 9))
    assert_sound(folder, pool)


@pytest.mark.parametrize("slots", [3, 26])
def test_an_interrupt_at_any_line_leaves_no_slot_wrong_or_lost(folder, slots):
    pool, interrupted = new_pool(folder, slots), 0

    def interrupt(frame, event, _):
        if f"mlx_hyds{os.sep}offload" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == last:
            raise KeyboardInterrupt
        return interrupt

    for last in range(0, 400, 13):
        lines, before = itertools.count(), sys.gettrace()
        sys.settrace(interrupt)
        try:
            list(served(pool, 3, seed=last))
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(before)
        assert_sound(folder, pool, steps=1)
    assert interrupted > 20
    assert_sound(folder, pool, steps=9)
    assert sorted(pool.residency.admit(np.arange(slots), ())) == list(range(slots))


def test_a_chunk_reads_the_next_layer_until_its_router_has_run(folder):
    pool, arrived = new_pool(folder, 32), threading.Event()
    read, ranges, expert_of = pool.reader.read, pool.ranges, {}

    def noted(expert, slot):
        for each in ranges(expert, slot):
            expert_of[each[:2]] = expert
            yield each

    def slowly(*each):
        assert expert_of[each[:2]] < EXPERTS or arrived.wait(10)
        read(*each)

    pool.ranges, pool.reader.read = noted, slowly
    pool.residency.use(np.array([EXPERTS + 5]))
    pool.fetch(0, np.tile([[0, 1], [2, 3], [4, 5], [6, 0]], (10, 1)))
    assert max(expert_of.values()) < EXPERTS  # the GPU gets its work first
    pool.queue(mx.zeros(1))
    assert [*dict.fromkeys(expert_of.values())] == [*range(7), 13, 8, 9, 10, 11, 12, 14]
    threading.Timer(0.1, arrived.set).start()
    pool.fetch(1, np.array([[5, 7]]))
    held = {expert: slot for slot, expert in enumerate(pool.residency.expert_in) if expert >= 0}
    assert {13, 15} <= held.keys() and not {11, 12, 14} & held.keys()
    assert all(holds(folder, pool, *pair) for pair in held.items())
    pool.fetch(2, np.array([[0, 1]]))
    assert not pool.residency.evictions


def test_a_chunk_s_hits_are_given_out_while_its_misses_are_read(folder):
    pool, arrived = new_pool(folder, 8), threading.Event()
    held, read = pool.fetch(0, np.array([[1, 2]])), pool.reader.read
    pool.reader.read = lambda *each: arrived.wait(10) and read(*each)
    waves = pool.hits_then_misses(0, np.array([[1, 5], [-1, 2]]))
    assert next(waves).tolist() == [[held[0, 0], -1], [-1, held[0, 1]]]
    arrived.set()
    (misses,) = waves
    assert (misses >= 0).sum() == 1 and holds(folder, pool, 5, misses[0, 1])


def test_a_layer_that_was_read_ahead_and_never_runs_pins_no_slot(folder):
    pool = new_pool(folder, 24)
    pool.fetch(2, np.tile([[0, 1], [2, 3]], (20, 1)))
    pool.queue(mx.zeros(1))
    assert np.count_nonzero(pool.residency.slot_of[24:] >= 0) == 4
    for layer, expert in itertools.product(range(3), range(EXPERTS)):
        pool.fetch(layer, np.array([[expert]]))
    assert (pool.residency.slot_of[:24] >= 0).all()


def test_the_end_of_a_chunk_counts_for_more(folder):
    pool = new_pool(folder, 8)
    pool.fetch(0, np.repeat([[5], [2]], [384, 128], axis=0))
    assert pool.residency.uses[[5, 2]] == pytest.approx([12, 20])


def test_reading_opens_no_file(folder):
    pool = new_pool(folder, 3)
    with mock.patch("os.open", side_effect=AssertionError):
        list(served(pool, 3))
    assert pool.residency.misses > 10 and pool.seconds_waited > 0


def test_the_victims_are_those_that_a_scan_of_all_slots_would_find():
    chance, residency, uses = np.random.default_rng(0), Residency(40, 12, 10**9), np.zeros(40)
    for _ in range(300):
        needed, times = chance.choice(40, 3, replace=False), chance.random(3)
        residency.use(needed, times)
        uses[needed] += times
        before, slots = residency.expert_in.copy(), residency.slot_of[needed]
        scan = np.where(before < 0, -1, uses[before])
        scan[slots[slots >= 0]] = np.inf
        victims = residency.admit(needed[slots < 0], set(slots))
        assert sorted(scan[victims]) == sorted(scan)[: len(victims)]
