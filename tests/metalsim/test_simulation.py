import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import SkipTest

import mlx.core as mx
import pytest

from devtools.metalsim import simulate, simulation
from devtools.metalsim.intercept import HAS_GPU
from devtools.metalsim.kernels import run
from devtools.metalsim.probe import runs_kernels

simulated_only = pytest.mark.skipif(HAS_GPU, reason="a GPU's accesses and order are its own")
DOUBLE = "out[i] = 2 * x[i / 2];"


def test_nested_records_and_what_is_restored():
    x = mx.ones(64)
    with simulate() as outer:
        run(DOUBLE, x=x)
        with simulate(checked=False) as inner:
            assert run(DOUBLE, x=x).tolist() == [2] * 64
        assert mx.metal.is_available()
        assert mx.compile(lambda x: run(DOUBLE, x=x))(x).tolist() == [2] * 64
    assert (outer.launches, inner.launches) == ({"snippet": 3}, {"snippet": 1})
    assert not mx.metal.is_available()  # as conftest.py has it, on a Mac too


@simulated_only
def test_traffic_is_counted_per_buffer():
    with simulate() as record:
        run(DOUBLE, x=mx.ones(64), group=32)
    (launch,) = record.log
    assert (launch.threadgroups, launch.threads_per_group) == (2, 32)
    assert launch.bytes_read == {"x": 256, "out": 0}
    assert launch.bytes_touched == {"x": 128}
    assert launch.bytes_written == {"out": 256}


@simulated_only
@pytest.mark.parametrize(("reverse", "last"), [(False, 63), (True, 0)])
def test_reversed_order_shows_a_race_that_is_not_checked(reverse, last):
    with simulate(checked=False, reverse=reverse):
        assert run("out[0] = i;", size=1, group=32).item() == last


@simulated_only
def test_a_gpu_that_fails_the_probe_skips_the_tests_of_kernels(monkeypatch):
    with simulate():
        assert runs_kernels.__wrapped__()
    monkeypatch.setattr(simulation, "HAS_GPU", True)  # but MLX refuses the kernel
    with pytest.raises(SkipTest), simulate():
        pass


@pytest.mark.parametrize("derive", [mx.vjp, mx.jvp])
def test_a_derivative_is_refused_in_mlxs_own_words(derive):
    def derivative(x):
        return derive(lambda x: run(DOUBLE, x=3 * x), [x], [x])[1]

    with pytest.raises(ValueError, match="CustomKernel") as real:
        mx.export_function(lambda _: None, derivative, mx.ones(64))  # builds kernels anywhere
    with simulate(), pytest.raises(ValueError) as simulated:
        derivative(mx.ones(64))
    assert str(simulated.value) == str(real.value)


def test_a_kernel_off_the_gradients_path_is_no_obstacle():
    with simulate():
        assert mx.grad(lambda x: (x * run(DOUBLE, x=mx.ones(64))).sum())(mx.array(1.0)) == 128


def test_kernels_run_from_several_threads():
    with simulate(), ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda n: run(DOUBLE, x=mx.full(64, float(n))).sum().item(), range(20))
        assert list(sums) == [128 * n for n in range(20)]


@pytest.mark.parametrize("program", [["{folder}/program.py"], ["-m", "program"]])
def test_command_runs_a_program_and_prints_its_launches(tmp_path, monkeypatch, program):
    (tmp_path / "program.py").write_text(
        "import sys, mlx.core as mx\nfrom devtools.metalsim.kernels import run\n"
        f"print(sys.argv[1:], run({DOUBLE!r}, x=mx.ones(64)).sum().item())"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-m", "tests.metalsim", *program, "-m", "--reverse"]
    command = [word.format(folder=tmp_path) for word in command]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()
    assert lines[0] == "['-m', '--reverse'] 128.0"
    assert lines[2].split()[:3] == ["snippet", "1", "1"]
