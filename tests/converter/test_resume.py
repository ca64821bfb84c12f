import errno
import fcntl
import json
import os
import random
import re
import signal
import subprocess
import sys

import pytest

import mlx_hyds
from devtools.hub_server import REPO, serve
from devtools.releases import contents, load
from mlx_hyds.converter import output, slices
from mlx_hyds.converter.output import JOURNAL, Output
from mlx_hyds.errors import InputError


def convert(source, folder, **options):
    mlx_hyds.convert(source, folder, **{"quantize": True, "quiet": True, **options})
    return contents(folder)


def slices_done(folder):
    return json.loads((folder / JOURNAL).read_text())["done"]


def assert_unloadable(folder):
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        load(folder)


@pytest.fixture
def interrupted(source, tmp_path, monkeypatch):
    """Runs until the disk is full, which is after so many writes, the last of them torn."""
    monkeypatch.setattr(output, "SHARD_BYTES", 100_000)
    pwrite = os.pwrite

    def run(writes):
        def limited(descriptor, data, offset):
            nonlocal writes
            writes -= 1
            if writes < 0:
                pwrite(descriptor, b"?" * (len(data) // 2), offset)
                raise OSError(errno.ENOSPC, "No space left on device")
            return pwrite(descriptor, data, offset)

        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", limited)
            with pytest.raises(InputError, match=r"No space left.*same command will continue"):
                convert(source, tmp_path / "out")
        assert_unloadable(tmp_path / "out")
        return tmp_path / "out"

    return run


def test_after_full_disks_it_continues_where_it_stopped(source, interrupted, tmp_path, monkeypatch):
    rng, done = random.Random(0), []
    for writes in [0, 2, *(rng.randrange(20, 80) for _ in range(4))]:
        done.append(slices_done(interrupted(writes)))
    assert done[:2] == [0, 0]
    assert done[1:] == sorted(set(done[1:]))

    written, write = [], Output.write
    monkeypatch.setattr(Output, "write", lambda *args: written.append(write(*args)))
    resumed, by_the_last_run = convert(source, tmp_path / "out"), len(written)
    assert resumed == convert(source, tmp_path / "whole")
    assert done[-1] + by_the_last_run == len(written) - by_the_last_run


def test_a_resumed_plan_shows_only_what_is_left(source, tmp_path, monkeypatch, capsys):
    def shown(**options):
        mlx_hyds.convert(REPO, tmp_path / "out", **{"quantize": True, "dry_run": True, **options})
        return capsys.readouterr().out

    def download(**options):
        return json.loads(shown(json=True, **options))["download_bytes"]

    def write_until_layer_2(self, weight, *args):
        if ".layers.2." in weight.name:
            raise KeyboardInterrupt
        write(self, weight, *args)

    write = Output.write
    with serve(source, tmp_path / "cache", monkeypatch) as hub:
        whole = download()
        assert "Resuming" not in shown()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Output, "write", write_until_layer_2)
            convert(REPO, tmp_path / "out")
        assert re.search(r"Resuming +[1-9]\d% is done", shown())
        assert download(q_bits=5) == whole  # which would not continue this folder
        before = hub.shard_bytes
        left = download()
        headers = hub.shard_bytes - before
        convert(REPO, tmp_path / "out")
        assert hub.shard_bytes - before - 2 * headers == pytest.approx(left, rel=0.05)
        assert left < 0.8 * whole


KILLED = """
import os, signal, sys
import mlx_hyds
from mlx_hyds.converter import output, slices

slices.RECORD_BYTES = 1
write, record = output.Output.write, output.Output.record
def write_or_die(self, weight, *args):
    if ".layers.2." in weight.name:
        write(self, weight, *args)
        while not self.done:
            os.sched_yield()
        os.kill(os.getpid(), signal.SIGKILL)
    write(self, weight, *args)
output.Output.write = write_or_die
slices.WRITES_BEHIND = 0
mlx_hyds.convert(*sys.argv[1:], quantize=True, quiet=True)
"""


@pytest.mark.slow
def test_after_kill_9_the_same_command_gives_the_same_bytes(source, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, source, tmp_path / "out"])
    assert killed.returncode == -signal.SIGKILL
    assert_unloadable(tmp_path / "out")
    assert convert(source, tmp_path / "out") == convert(source, tmp_path / "whole")


def test_a_crash_among_the_last_small_files_leaves_nothing_loadable(source, tmp_path, monkeypatch):
    put = Output._put

    def crash_at_the_card(self, file, data):
        if file == "README.md":
            raise KeyboardInterrupt
        put(self, file, data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, "_put", crash_at_the_card)
        convert(source, tmp_path / "out")
    assert_unloadable(tmp_path / "out")
    assert convert(source, tmp_path / "out") == convert(source, tmp_path / "whole")


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 5000)])
def test_a_shard_lost_in_between_is_written_again(source, interrupted, tmp_path, damage):
    folder = interrupted(400)
    damage(sorted(folder.glob("*.safetensors"))[1])
    assert convert(source, folder) == convert(source, tmp_path / "whole")


def test_a_failed_flush_is_never_recorded_as_done(source, tmp_path, monkeypatch):
    record = Output.record

    def fail_once(self, done):
        if done:
            monkeypatch.setattr(Output, "record", record)
            raise OSError(errno.EIO, "Input/output error")
        record(self, done)

    monkeypatch.setattr(slices, "RECORD_BYTES", 1)
    monkeypatch.setattr(Output, "record", fail_once)
    with pytest.raises(OSError, match="Input/output"):
        convert(source, tmp_path / "out")
    assert slices_done(tmp_path / "out") == 0


def test_on_macos_the_drive_is_flushed_before_the_journal_vouches(source, tmp_path, monkeypatch):
    vouched, folder = [], tmp_path / "out"

    def flush(descriptor, command):
        vouched.append(slices_done(folder) if (folder / JOURNAL).exists() else None)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", flush)
    convert(source, folder)
    assert vouched == [None, 0]


def test_other_settings_sources_and_files_are_refused_and_change_nothing(source, interrupted):
    folder = interrupted(100)

    def assert_refused(cause, **options):
        before = contents(folder)
        with pytest.raises(InputError, match=cause):
            convert(source, folder, **options)
        assert contents(folder) == before

    assert_refused("another recipe or dtype", q_bits=5)
    assert_refused("another recipe or dtype", dtype="float16")
    (folder / "thesis.tex").write_text("mine")
    assert_refused("already holds 'thesis.tex'")
    (folder / "thesis.tex").unlink()

    other_run = os.open(folder, os.O_RDONLY)
    fcntl.flock(other_run, fcntl.LOCK_EX)
    assert_refused("another conversion is writing")
    os.close(other_run)

    os.utime(next(source.glob("*.safetensors")), ns=(0, 0))
    assert_refused("another source")


def test_a_finished_output_is_never_overwritten(source, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.DS_Store").touch()
    (tmp_path / "out/._.DS_Store").touch()
    before = convert(source, tmp_path / "out")
    with pytest.raises(InputError, match="already holds"):
        convert(source, tmp_path / "out")
    assert contents(tmp_path / "out") == before
