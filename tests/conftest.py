import gc
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

from devtools.metalsim import simulate
from devtools.metalsim.intercept import HAS_GPU
from devtools.metalsim.probe import runs_kernels
from mlx_hyds.offload import hot
from mlx_hyds.ops.runtime.dispatch import Overrides, _setting, forget_verdicts, override
from mlx_hyds.runtime import neighbours

# On M5, MLX's float32 matmul keeps 10 bits unless told otherwise: too few for a reference.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
os.environ.pop("MLX_HYDS_HOME", None)  # tests move HOME, to keep away from real models
if HAS_GPU and not runs_kernels():  # MLX's own kernels need as much
    mx.set_default_device(mx.cpu)
# Otherwise MLX's CPU thread preempts Python for each tiny op, at 40% of a tiny model's step.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and the API clients have imported


@pytest.fixture(autouse=True, scope="session")
def no_torch_in_other_pythons():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("without_torch")), os.pathsep)
        yield


@pytest.fixture(autouse=True, scope="session")
def precompiled_preamble(request, tmp_path_factory):
    """On a CPU, `mx.compile` runs g++ for each fused op, which mostly parses one header.

    This puts a g++ on the path that finds it precompiled: the same code in a fifth of the time.
    """
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux" and (gxx := shutil.which("g++")):
            include, name = Path(mx.__file__).with_name("include"), "mlx/backend/cpu"
            kept = request.config.cache.mkdir(f"mlx-{mx.__version__}")
            if not (header := kept / name / "compiled_preamble.h.gch").exists():
                header.parent.mkdir(parents=True, exist_ok=True)
                unfinished = header.with_name(str(os.getpid()))
                flags = ["-std=c++17", "-O3", "-fPIC", "-w", f"-I{include}", "-xc++-header"]
                source = include / name / header.stem
                subprocess.run([gxx, *flags, source, "-o", unfinished], check=True)
                unfinished.rename(header)
            wrapper = tmp_path_factory.mktemp("bin") / "g++"
            command = shlex.join([gxx, f"-I{kept}"])
            wrapper.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            wrapper.chmod(0o755)
            patch.setenv("PATH", str(wrapper.parent), os.pathsep)
        yield


@pytest.fixture(autouse=True, scope="session")
def plain_unless_asked():
    """Outside `simulate`, a Mac too runs the plain path, or no test there would reach it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx.metal, "is_available", lambda: False)
        yield


@pytest.fixture(autouse=True, scope="session")
def no_neighbours(tmp_path_factory):
    """Workers pretend to have different Macs, so none may see what another holds or has used."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "LOADED", tmp_path_factory.mktemp("loaded"))
        patch.setattr(hot, "FOLDER", tmp_path_factory.mktemp("hot"))
        yield


@pytest.fixture(autouse=True)
def kernel_settings_of_its_own():
    """They hold for a whole process, so one test's would reach the next."""
    _setting.cache_clear()
    yield
    _setting.cache_clear()
    override(Overrides())


@pytest.fixture
def metal(monkeypatch):
    """Run our kernels, simulated unless this is a Mac, and yield the record of their launches."""
    monkeypatch.setenv("MLX_HYDS_KERNELS", "on")
    with simulate() as record:
        yield record


@pytest.fixture
def unchecked_mac(monkeypatch, tmp_path):
    """Like `metal`, but in the default mode, on a machine that has no verdicts on kernels yet."""
    monkeypatch.delenv("MLX_HYDS_KERNELS", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    forget_verdicts()
    with simulate(checked=False) as record:
        yield record
    forget_verdicts()
