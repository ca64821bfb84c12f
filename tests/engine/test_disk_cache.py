"""After a restart the disk gives back what was computed, and never anything else."""

import os
import random
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from devtools.engines import Client, count_tokens_run, run
from devtools.tiny import random_tokens, tiny_model
from mlx_hyds.cache.buffers import Packing
from mlx_hyds.engine import disk_cache, prefill
from mlx_hyds.engine.disk_cache import DiskCache
from mlx_hyds.engine.disk_folder import DiskFolder
from mlx_hyds.engine.events import Token
from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.engine.scheduler import Scheduler

TEXT = random_tokens(400, seed=4)[0].tolist()
INTERVAL = 64


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr("mlx_hyds.models.deepseek_v4.config.SNAPSHOT_INTERVAL", INTERVAL)
    monkeypatch.setattr("mlx_hyds.models.hy_v4.config.HyV4Config.snapshot_interval", INTERVAL)
    for module, name in [
        (disk_cache, "MIN_TOKENS"),
        (prefill, "MIN_TOKENS"),
        (prefill, "MIN_BRANCH"),
        (prefill, "MIN_LIKELY_BRANCH"),
    ]:
        monkeypatch.setattr(module, name, 16)


@cache
def model_of(model_type):
    return tiny_model(model_type, drafter="mtp", num_hidden_layers=3, compress_rate_hca=16)


def started(path, tokens, model_type="deepseek_v4", packing=None, name="", limit=2**30, **options):
    """The tokens reused by one request to a new scheduler, and its reply's ids and logprobs."""
    model, disk = model_of(model_type), None
    memory = MemoryBudget.measure(model, packing)
    if path is not None:
        disk = DiskCache(DiskFolder(path, limit), f"{model_type} {name}", INTERVAL)
    scheduler = Scheduler(model, memory, packing, 100, disk)
    client = Client(scheduler, tokens, 2, top_logprobs=0, **options)
    run(scheduler)
    if disk is not None:
        disk.folder.close()
    reply = [x for e in client.events if isinstance(e, Token) for x in (e.id, e.logprobs.chosen)]
    return client.statistics.reused_tokens, pytest.approx(reply, abs=1e-3)


def same(first, second):
    return first[1].expected == second[1]


@pytest.mark.parametrize(
    ("model_type", "packing", "partial"),
    [("deepseek_v4", None, 128), ("hy_v4", None, 140), ("deepseek_v4", Packing(32, 8), 128)],
)
def test_a_restart_reuses_all_that_it_can(model_type, packing, partial, tmp_path, monkeypatch):
    def ask(tokens, path=tmp_path):
        return started(path, tokens, model_type, packing)

    cold, lengths = ask(TEXT[:190]), count_tokens_run(monkeypatch)
    again = ask(TEXT[:190])
    assert (cold[0], again[0], lengths) == (0, 189, [1, 1]) and same(cold, again)
    for tokens, reused in [(TEXT[:230], 189), (TEXT[:140] + TEXT[300:320], partial)]:
        warm = ask(tokens)
        assert warm[0] == reused and same(warm, ask(tokens, None))


def test_only_what_is_new_is_written_and_only_for_its_owner(tmp_path):
    started(folder := tmp_path / "cache", TEXT[:150])
    before = {file: file.stat().st_ino for file in folder.iterdir()}
    started(folder, TEXT[:130] + TEXT[300:370])
    after = {file: file.stat().st_ino for file in folder.iterdir()}
    assert (len(before), len(after)) == (3, 5) and before.items() <= after.items()
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *after])


def test_a_shared_system_prompt_is_run_twice_at_most(tmp_path):
    prompts = [TEXT[:85] + TEXT[start : start + 40] for start in (200, 250, 300)]
    assert [started(tmp_path, prompt)[0] for prompt in prompts] == [0, 64, 85]


@pytest.mark.parametrize(
    ("model_type", "question"), [("deepseek_v4", 5), ("deepseek_v4", 50), ("hy_v4", 50)]
)
def test_the_end_of_the_system_text_outlasts_a_chat_and_a_restart(model_type, question, tmp_path):
    for turn in range(4):
        started(tmp_path, TEXT[: 85 + question + 20 * turn], model_type, branches=[85])
    new = TEXT[:85] + TEXT[300:310]
    warm = started(tmp_path, new, model_type, branches=[85])
    assert warm[0] == 85 and same(warm, started(None, new, model_type))


def test_a_chat_that_subagents_push_out_of_memory_comes_back_from_the_disk(tmp_path):
    model, folder = model_of("deepseek_v4"), DiskFolder(tmp_path, 2**30)
    memory = replace(MemoryBudget.measure(model), prefix_cache_budget=0)  # it keeps the last only
    scheduler = Scheduler(model, memory, None, 100, DiskCache(folder, "", INTERVAL))
    for tokens in (TEXT[:90], TEXT[200:300], TEXT[300:400]):
        Client(scheduler, tokens, 0)
        run(scheduler)
    assert scheduler.prefix_cache.find(np.array(TEXT[:90], np.uint32)) is None
    client = Client(scheduler, TEXT[:100], 0)
    run(scheduler)
    folder.close()
    assert client.statistics.reused_tokens == 89


def test_a_damaged_half_written_or_foreign_file_is_a_miss(tmp_path):
    whole, rng = tmp_path / "whole", random.Random(0)
    cold = started(whole, TEXT[:150])
    other = shutil.copytree(whole, tmp_path / "other")
    assert started(other, TEXT[:150], name="another model")[0] == 0

    def flip(file):
        data = bytearray(file.read_bytes())
        data[rng.randrange(len(data) // 2, len(data) * 3 // 4)] ^= 1
        file.write_bytes(data)

    def cut_short(file):
        os.truncate(file, rng.randrange(file.stat().st_size))

    def swap(file):
        shutil.copy(next(x for x in other.iterdir() if not (whole / x.name).exists()), file)

    for damage, number in [(flip, 0), (flip, 2), (cut_short, 1), (swap, 1), (os.unlink, 2)]:
        folder = shutil.copytree(whole, tmp_path / f"{damage.__name__}{number}")
        damage(sorted(folder.iterdir(), key=lambda file: -file.stat().st_mtime_ns)[number])
        warm = started(folder, TEXT[:150])
        assert warm[0] == number * INTERVAL and same(warm, cold)
    assert started(folder, TEXT[:150])[0] == 149


def test_the_folder_keeps_to_its_limit_and_drops_the_oldest(tmp_path):
    started(tmp_path, TEXT[:100])
    limit = 5 * sum(file.stat().st_size for file in tmp_path.iterdir()) // 2
    for start in (100, 200, 300):
        started(tmp_path, TEXT[start : start + 100], limit=limit)
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= limit
    assert [started(tmp_path, TEXT[n : n + 100], limit=limit)[0] for n in (300, 0)] == [99, 0]


def test_the_folder_may_hold_other_files_and_may_be_cleared(tmp_path):
    (tmp_path / "notes.npz").write_text("mine")
    DiskFolder(tmp_path, limit=0).close()
    assert (tmp_path / "notes.npz").exists()
    folder = DiskFolder(tmp_path)
    shutil.rmtree(tmp_path)
    assert not folder.names()
    folder.write("new", {"tokens": np.arange(3)})
    folder.close()
    assert folder.names() == ["new"] and not tmp_path.stat().st_mode & 0o077


def test_a_lookup_opens_no_file_that_an_earlier_one_has(tmp_path, monkeypatch):
    started(tmp_path, TEXT[:40], "hy_v4")
    disk, tokens = DiskCache(DiskFolder(tmp_path), "hy_v4 ", INTERVAL), np.array(TEXT, np.uint32)
    first = disk.find(tokens)
    monkeypatch.delattr(np, "load")
    assert disk.find(tokens) == first and first.reusable == 39


@pytest.mark.parametrize(("free", "limit"), [(10**12, 2 * 10**10), (10**10, 10**9)])
def test_the_default_limit(free, limit, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert DiskFolder(tmp_path).limit == limit


def files_in(path):
    return {file.name for file in path.iterdir()}


@pytest.mark.parametrize("model_type", ["deepseek_v4", "hy_v4"])
def test_a_conversation_keeps_two_tails_and_leaves_its_neighbour_s(model_type, tmp_path):
    started(tmp_path, TEXT[:20] + TEXT[300:330], model_type)
    neighbour = files_in(tmp_path)
    for end in range(40, 150, 20):  # each turn opens the reply in its own way
        started(tmp_path, TEXT[:end] + TEXT[390:393], model_type)
    own = files_in(tmp_path) - neighbour
    ends = [name for name in own if "-" in name and not name.endswith("-b.npz")]
    assert len(ends) == 2 and neighbour < files_in(tmp_path)
    assert started(tmp_path, TEXT[:150], model_type)[0] == 140


def test_turns_that_are_rewritten_make_room_before_other_conversations_do(tmp_path):
    started(tmp_path, TEXT[200:260], "hy_v4")
    limit = 6 * sum(file.stat().st_size for file in tmp_path.iterdir())
    for end in range(20, 160, 16):  # a reminder follows the last message only
        started(tmp_path, TEXT[:end] + TEXT[380:392], "hy_v4", limit=limit)
    assert started(tmp_path, TEXT[200:260], "hy_v4", limit=limit)[0] == 59


def test_a_default_limit_does_not_trim_what_another_process_may_keep(tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_hyds.engine.disk_folder.MAX_DEFAULT_BYTES", 25_000)
    path, numbers = tmp_path / "prefixes", iter(range(100))

    def held_after(folder, writes):
        for _ in range(writes):
            folder.write(f"{next(numbers):040}.npz", {"data": np.zeros(10_000, np.uint8)})
        folder.close()
        return len(files_in(path))

    opened_before = DiskFolder(path)
    assert held_after(DiskFolder(path, 100_000), 5) == 5
    assert held_after(opened_before, 1) == 6 and held_after(DiskFolder(path), 1) == 7
    (tmp_path / "prefixes.limit").unlink()
    assert held_after(DiskFolder(path), 0) == 7 == held_after(DiskFolder(path), 3) + 1
    assert held_after(DiskFolder(path, 25_000), 0) == 2 == held_after(DiskFolder(path), 3)
