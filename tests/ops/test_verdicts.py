"""What is held against a kernel, and for how long. The messages are those of MLX and macOS."""

import os
import signal
import subprocess
import sys
import time

import pytest

from mlx_hyds.ops.runtime import strikes, verdicts
from mlx_hyds.ops.runtime.dispatch import KernelWarning, forget_verdicts
from mlx_hyds.tuning import self_check
from tests.ops.toy import VARIANTS, toy_op

NO_LIBRARY = "[metal::Device] Unable to build metal library from source\n"
FAILED = "[METAL] Command buffer execution failed: "
NOT_THE_KERNELS = [
    NO_LIBRARY + "Unable to reach MTLCompilerService. The process is unavailable",
    NO_LIBRARY + "Compiler failed with XPC_ERROR_CONNECTION_INTERRUPTED",
    NO_LIBRARY + "<built-in>:1:10: fatal error: could not build module 'metal_types'",
    FAILED + "Discarded (victim of GPU error/recovery)",
    FAILED + "Ignored (for causing prior/excessive GPU errors)",
    FAILED + "Insufficient Memory",
    "[metal::malloc] Resource limit (499000) exceeded.",
]
GPU_FAULTS = [FAILED + "Caused GPU Hang Error", FAILED + "Impacting Interactivity"]
REFUSALS = [
    NO_LIBRARY + "program_source:9:3: error: no such thing",
    "Thread group size (384) is greater than  the maximum allowed threads per threadgroup (320).",
]
NAME = "doubled-decodeunits"  # of the toy's first variant
DAY = strikes.FIRST_BAN


@pytest.fixture
def toy(unchecked_mac):
    with toy_op() as made:
        yield made


def load_in_trouble(toy, message, tile="units"):
    toy.raise_in(tile, message)
    with pytest.warns(KernelWarning, match="could not be checked"):
        assert toy.runs() == "wide"
    toy.recover()


def assert_banned(toy):
    forget_verdicts()
    with pytest.warns(KernelWarning, match=strikes.BANNED):
        assert toy.runs() == "wide"


def pass_time(seconds):
    for path in verdicts.folder().iterdir():
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)
    forget_verdicts()


@pytest.mark.parametrize("message", NOT_THE_KERNELS)
def test_the_macs_troubles_never_count(toy, message):
    for _ in range(3):
        load_in_trouble(toy, message)
    assert toy.runs() == "units"


@pytest.mark.parametrize("message", [*GPU_FAULTS, *REFUSALS])
def test_the_definitions_troubles_never_count(toy, message):
    toy.raise_in("plain", message)
    for _ in range(3):
        forget_verdicts()
        with pytest.warns(KernelWarning, match="could not be checked"):
            assert toy.op.choose(("decode",), "auto") is None
    toy.recover()
    assert toy.runs() == "units"


@pytest.mark.filterwarnings("error")
def test_a_moments_trouble_costs_nothing(toy):
    def once(_):
        toy.trouble = lambda _: None
        raise MemoryError

    toy.trouble = once
    assert toy.runs() == "units"


def test_the_next_load_in_a_process_checks_again(toy, monkeypatch):
    monkeypatch.setattr(self_check, "keys_of", lambda _: [(toy.op, ("decode",))])
    toy.raise_in("units", NOT_THE_KERNELS[0])
    with pytest.warns(KernelWarning):
        self_check.check_kernels("a network")
    toy.trouble = lambda _: None
    assert toy.runs() == "wide"
    self_check.check_kernels("a network")
    assert toy.runs() == "units"


def test_a_spoiled_check_leaves_the_stored_verdict(toy):
    toy.runs()
    toy.raise_in("units", NOT_THE_KERNELS[0])
    assert toy.op.check(toy.op.plan(("decode",), VARIANTS[0])) != verdicts.PASSED
    assert verdicts.read(NAME) == verdicts.PASSED


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_lasts(toy, message):
    toy.raise_in("units", message)
    toy.runs()
    toy.recover()
    pass_time(1000 * DAY)
    assert toy.runs() == "wide"


@pytest.mark.parametrize("message", GPU_FAULTS)
def test_faults_in_a_row_ban_a_kernel_for_ever_longer(toy, message):
    load_in_trouble(toy, message)
    for days in (1, 10, 100):
        load_in_trouble(toy, message)
        pass_time(0.9 * days * DAY)
        assert_banned(toy)
        pass_time(0.2 * days * DAY)
    assert toy.runs() == "units"
    strikes.add(NAME, message)  # the earlier ones are forgiven
    assert not strikes.ban(NAME)


def test_verdicts_of_version_2_do_not_last(toy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(verdicts, "VERSION", 2)
        verdicts.write(NAME, f"it does not run: {NOT_THE_KERNELS[0]}")
        verdicts.store_winners({"doubled decode": "plain MLX"})
    assert toy.runs() == "units"


def test_ctrl_c_leaves_nothing(toy):
    def interrupt(tile):
        if tile == "units":
            assert not strikes.ban(NAME) and len(list(verdicts.folder().iterdir())) == 1
            raise KeyboardInterrupt

    toy.trouble = interrupt
    with pytest.raises(KeyboardInterrupt):
        toy.runs()
    assert not list(verdicts.folder().iterdir())


# Twice, a process ends while one of its threads is under the mark. Forking spares an import.
PROGRAM = """
import os, pathlib, resource, signal, sys, threading, time
from mlx_hyds.ops.runtime import strikes, verdicts
verdicts.folder = lambda: pathlib.Path(sys.argv[1])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for number in (signal.SIGHUP, signal.SIGQUIT):  # as in a terminal
    signal.signal(number, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

def launch(name, begun):
    with strikes.marked(name):
        begun.set()
        time.sleep(60)

for name in 2 * sys.argv[2:]:
    if not os.fork():
        ending, _, hung = name.partition("-")
        if hung:
            time.time = lambda now=time.time: now() - 2 * strikes.HUNG_AFTER
        begun = threading.Event()
        threading.Thread(target=launch, args=(name, begun), daemon=True).start()
        begun.wait()
        if ending != "exit":
            signal.raise_signal(signal.Signals[ending])
        sys.exit()
    print(name, os.waitstatus_to_exitcode(os.wait()[1]), len(strikes.ban(name)), flush=True)
"""
ORDERLY = ["SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT", "exit"]
SUSPECT = ["SIGKILL", "SIGABRT", "SIGTERM-hung", "exit-hung"]


def test_only_repeated_deaths_that_nobody_asked_for_ban_a_kernel(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path, *ORDERLY, *SUSPECT]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    rows = [line.split() for line in lines]
    assert len(rows) == 2 * len(ORDERLY + SUSPECT)
    assert [name for name, _, ban in rows if int(ban)] == SUSPECT
    for name, status, _ in rows:  # each still ends as it would have
        assert int(status) == -getattr(signal, name.partition("-")[0], 0)


def test_a_dead_process_s_mark_is_a_strike_and_doctor_lifts_a_ban(toy):
    for _ in range(2):
        assert not strikes.ban(NAME)
        verdicts.write(f"{NAME}.launching", f"{time.time():.0f}\n")  # all that a power loss leaves
    assert_banned(toy)
    assert toy.op.check(toy.op.plan(("decode",), VARIANTS[0])) == verdicts.PASSED
    forget_verdicts()
    assert toy.runs() == "units"
