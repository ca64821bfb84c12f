"""What a user is told of the disk: in a plan, after a reply, and by `bench`."""

import itertools
import os
import re
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import pytest

import mlx_hyds
from devtools.releases import load, small_release
from mlx_hyds.cli.bench import _speeds
from mlx_hyds.converter import report
from mlx_hyds.converter.plan.recipe import load_recipe
from mlx_hyds.engine.events import Statistics
from mlx_hyds.mac import Mac
from mlx_hyds.offload import disk_speed
from mlx_hyds.offload.streaming import kinds_of, stream_experts
from mlx_hyds.offload.usage import DiskUse
from mlx_hyds.tools import bench
from mlx_hyds.tools.repl.display import Display
from mlx_hyds.tuning import estimate
from mlx_hyds.tuning.chip import M3_ULTRA


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("disk")
    release = small_release(scratch / "release", "fp4", hc_sinkhorn_iters=2)
    return scratch / "model", mlx_hyds.convert(release, scratch / "model", quiet=True)


def test_a_disk_is_measured_by_reading_it_and_nothing_is_left(tmp_path, monkeypatch):
    read, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: read.append(n := preadv(*args)) or n)
    monkeypatch.setattr(disk_speed, "PIECES", 2)
    second_a_try = SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr(disk_speed, "time", second_a_try)
    assert disk_speed.disk_bandwidth(tmp_path / "not" / "made") == 2 * disk_speed.PIECE_BYTES
    assert sum(read) >= disk_speed.TRIES * 2 * disk_speed.PIECE_BYTES
    assert not os.listdir(tmp_path)


def test_a_full_disk_is_not_measured(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(disk_speed, "PIECES", 1)
    monkeypatch.setattr(os, "fsync", full)
    assert disk_speed.disk_bandwidth(tmp_path) is None
    assert not os.listdir(tmp_path)


def test_a_plan_s_speeds_follow_the_disk_of_this_mac_alone(converted, monkeypatch):
    folder, plan = converted

    def speeds(bandwidth, mac):
        monkeypatch.setattr(report, "disk_bandwidth", {folder: bandwidth}.get)
        text = report.describe(replace(plan, mac=mac, streaming_limit=1), 0, None, None, folder)
        tops = re.findall(r"to ([\d,.]+) tokens/s", text)
        return [float(top.replace(",", "")) for top in tops], re.search("a disk .* read.*", text)[0]

    (slow, said), (fast, _) = speeds(1e3, Mac.this()), speeds(1e9, Mac.this())
    assert said == "a disk measured to read 1.0 kB/s"
    assert slow[0] < fast[0] and slow[1] < fast[1]
    assert speeds(None, Mac.this())[1] == "a disk assumed to read 5.0 GB/s"
    assert speeds(1e3, Mac.with_memory(999))[1] == "a disk assumed to read 5.0 GB/s"


def test_a_plan_s_prompts_count_on_int8_only_if_it_is_lossy_and_for_an_m5(converted, monkeypatch):
    lossless = converted[1]
    lossy = replace(lossless, recipe=load_recipe("fast"))
    monkeypatch.setattr(estimate, "SSD_BANDWIDTH", 1e18)

    def said(plan, tensor_units):
        chip = replace(M3_ULTRA, tensor_units=tensor_units)
        monkeypatch.setattr(report, "this_chip", lambda: chip)
        text = report.streamed_prefill(replace(plan, dtype=mx.bfloat16), 1, None)
        return float(re.search(r"to ([\d,]+) tokens", text)[1].replace(",", "")), "int8" in text

    assert said(lossy, False) == said(lossless, False)
    (fast, on), (slow, off) = said(lossy, True), said(lossless, True)
    assert fast > slow and on and not off


def test_bench_counts_the_experts_of_the_timed_steps(converted, monkeypatch):
    monkeypatch.setattr(bench, "measure_bandwidth", lambda clock: 1e6)
    model = load(converted[0], lazy=True)
    surveyed, (kind,) = bench.survey(model, tune=False), kinds_of(model.source.weights)
    model.pools = stream_experts(model, model.source, 4 * kind.slot_bytes)
    measured = bench.bench(model, None, surveyed, contexts=[4], tokens=6)
    disk, a_step = measured.speeds[0].disk, len(kind.layers) * model.config.num_experts_per_tok
    assert (disk.hits + disk.misses) / a_step in (5, 6)  # the engine may run a step ahead
    assert disk.misses and disk.seconds_waited > 0
    assert f"Decoding at 4: {disk}." in _speeds(measured)


def test_the_last_line_speaks_of_the_disk_only_if_experts_stream(capsys):
    Display().statistics(Statistics(reply_tokens=2, disk=DiskUse(17, 3, 1.26)), 100)
    assert "hit rate 85%, 1.3 s waiting for the disk" in capsys.readouterr().err
    Display().statistics(Statistics(reply_tokens=2), 100)
    assert "disk" not in capsys.readouterr().err
