"""Sleep, backups, purgeable space and MLX's settings, against stand-ins for macOS's commands."""

import os
import platform
import queue
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import mlx.core as mx
import pytest

import mlx_hyds
from devtools.engines import GREEDY
from devtools.releases import small_release
from devtools.stand_ins import write_babbler
from mlx_hyds import cli, mac, paths, settings
from mlx_hyds.converter.output import Output, require_disk
from mlx_hyds.engine.engine import Engine
from mlx_hyds.engine.events import Done, Request
from mlx_hyds.errors import InputError

# As their manual pages describe them, in sh.
COMMANDS = {
    # `-w PID` holds the assertion until that process exits.
    "/usr/bin/caffeinate": '[ "$1 $2" = "-i -w" ] && while kill -0 "$3"; do sleep 0.1; done',
    # Without `-p`, the exclusion is an attribute of an item, which must exist.
    "/usr/bin/tmutil": '[ "$1" = addexclusion ] && [ -d "$2" ]',
    # What follows the script goes to its `run`, whose result is printed.
    "/usr/bin/osascript": '[ "$1 $2 $3" = "-l JavaScript -e" ] && [ -d "$5" ] && echo 122000000000',
    "/usr/sbin/sysctl": '[ "$1 $2" = "-n iogpu.wired_limit_mb" ] && echo 0',
}


@pytest.fixture
def macos(monkeypatch, tmp_path):
    """Its `started` has the processes of each command. A test may change its `commands`."""
    state = SimpleNamespace(commands=dict(COMMANDS), started={name: [] for name in COMMANDS})

    class Popen(subprocess.Popen):
        def __init__(self, words, **options):
            if (name := words[0]) in COMMANDS:
                if name not in state.commands:
                    raise PermissionError(name)  # as in a sandbox
                state.started[name].append(self)
                words = ["/bin/sh", "-c", state.commands[name], *words]
            super().__init__(words, **options)

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(mac, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(subprocess, "Popen", Popen)
    return state


@pytest.mark.parametrize(
    ("gib", "reported"),  # `recommendedMaxWorkingSetSize`, in MB, from public logs
    [
        (24, 19070),
        (36, 30151),
        (48, 40201),
        (96, 83494),
        (128, 115449),
        (192, 173173),
        (512, 498216),
    ],
)
def test_a_mac_starts_with_the_limit_that_such_macs_report(gib, reported):
    assert round(mac.Mac.with_memory(gib).limit / 1e6) == reported


@pytest.mark.parametrize(
    ("version", "setting", "limit", "default"),
    [("27.0", 0, 105, 105), ("27.0", 122880, 120, 107.52), ("15.7", 122880, 120, 96)],
)
def test_the_default_limit_is_metal_s_own_unless_it_was_changed(
    macos, monkeypatch, version, setting, limit, default
):
    gib = settings.GIB
    macos.commands["/usr/sbin/sysctl"] = COMMANDS["/usr/sbin/sysctl"][:-1] + str(setting)
    monkeypatch.delenv("MLX_HYDS_MEMORY_GB", raising=False)
    monkeypatch.setattr(platform, "mac_ver", lambda: (version, ("", "", ""), "arm64"))
    monkeypatch.setattr(settings, "installed_memory", lambda: 128 * gib)
    monkeypatch.setattr(
        mx, "device_info", lambda: {"max_recommended_working_set_size": limit * gib}
    )
    assert mac.Mac.this() == mac.Mac(128 * gib, limit * gib, int(default * gib), 120 * gib)


def awake(macos):
    return [each.poll() is None for each in macos.started["/usr/bin/caffeinate"]]


def test_a_conversion_keeps_the_mac_awake_and_float32_whole(macos, monkeypatch, tmp_path):
    def tf32():
        return mx.config.get("MLX_ENABLE_TF32", 1)

    seen, write = set(), Output.write
    monkeypatch.setattr(Output, "write", lambda *a: (seen.add((*awake(macos), tf32())), write(*a)))
    source = small_release(tmp_path / "in", "bf16", num_hidden_layers=1, indexer_types=["full"])
    with mx.config.scoped_update(MLX_ENABLE_TF32=1):  # as if MLX had read the variable already
        mlx_hyds.convert(source, tmp_path / "out", quiet=True)
        assert (seen, awake(macos), tf32()) == ({(True, 0)}, [False], 1)


def test_one_process_keeps_the_mac_awake_while_requests_run(macos, tmp_path):
    engine = Engine(write_babbler(tmp_path / "model", "hy_v4", num_hidden_layers=2))
    seen, ends, go = [], queue.SimpleQueue(), threading.Event()

    def listen(event):
        go.wait()
        seen.append(awake(macos))
        if isinstance(event, Done):
            ends.put(event)

    def ask(count):
        for _ in range(count):
            engine.submit(Request([3, 4, 5], GREEDY, max_tokens=4), listen)
        go.set()
        for _ in range(count):
            ends.get()
        return engine.call(lambda _: awake(macos))

    assert ask(0) == []
    go.clear()
    assert ask(2) == [False] and len(seen) > 8 and all(each == [True] for each in seen)
    caffeinate = macos.commands.pop("/usr/bin/caffeinate")
    assert ask(1) == [False]
    macos.commands["/usr/bin/caffeinate"] = caffeinate
    engine.submit(Request([3, 4, 5], GREEDY, max_tokens=999), ends.put)
    ends.get()
    assert macos.started["/usr/bin/caffeinate"][-1].args[-1] == str(os.getpid())
    engine.close()
    assert awake(macos) == [False, False]


def test_our_folder_is_kept_out_of_backups_once_that_works(macos, tmp_path):
    tmutil, started = macos.commands["/usr/bin/tmutil"], macos.started["/usr/bin/tmutil"]
    macos.commands["/usr/bin/tmutil"] = "exit 213"
    assert paths.home() == paths.home() == tmp_path / ".cache/mlx_hyds"
    macos.commands["/usr/bin/tmutil"] = tmutil
    for _ in range(2):  # later processes
        paths._exclude_once.cache_clear()
        paths.home()
    assert [each.returncode for each in started] == [213, 0]
    assert started[-1].args[-1] == str(paths.home().resolve())


@pytest.mark.parametrize("osascript", ["echo 0", "echo undefined", "exit 1"])
def test_purgeable_space_counts_where_macos_knows_it(macos, monkeypatch, tmp_path, osascript):
    usage = shutil.disk_usage(tmp_path)._replace(free=32 * 10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    require_disk([(tmp_path / "new", 100 * 10**9)])
    with pytest.raises(InputError, match=r"has 122\.0 GB free"):
        require_disk([(tmp_path / "new", 100 * 10**9), (tmp_path, 30 * 10**9)])
    macos.commands["/usr/bin/osascript"] = osascript
    with pytest.raises(InputError, match=r"has 32\.0 GB free"):
        require_disk([(tmp_path / "new", 100 * 10**9)])


@pytest.mark.parametrize(("given", "expected"), [(None, "1000"), ("0", "0")])
def test_our_commands_keep_the_weights_wired_and_the_hook_does_not(given, expected):
    """MLX reads the setting when it opens the GPU, so it must be there before MLX is imported."""
    name = "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS"
    code = f"""
import os, sys
import mlx_hyds.cli
assert "mlx.core" not in sys.modules and os.environ.get("{name}") == {given!r}
def on_import(event, details):
    if event == "import" and details[0].startswith("mlx."):
        os._exit(os.environ["{name}"] != "{expected}")
sys.addaudithook(on_import)
mlx_hyds.cli.main(["chat", "--help"])
sys.exit("MLX was never imported")
"""
    environment = {key: value for key, value in os.environ.items() if key != name}
    environment |= {name: given} if given else {}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.parametrize(("version", "status"), [("14.7.1", 1), ("15.0", 0), ("26.2", 0)])
def test_doctor_asks_for_macos_15(monkeypatch, capsys, version, status):
    monkeypatch.setattr(platform, "mac_ver", lambda: (version, ("", "", ""), "arm64"))
    assert cli.main(["doctor"]) == status
    assert ("Update to macOS 15" in capsys.readouterr().out) == bool(status)
