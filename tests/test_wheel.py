"""The built wheel, installed in an environment of its own and used away from the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from devtools.releases import LAYOUTS, small_release
from devtools.stand_ins import write_chat_files

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Built by way of the source archive, which must therefore be complete too."""
    root = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", root, CHECKOUT)
    venv.create(root / "env")
    python = root / "env" / "bin" / "python"
    (wheel,) = root.glob("*.whl")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    # Dependencies and the simulator are borrowed. Folders named this way come after the wheel's,
    # and their own .pth files are left unread.
    (packages,) = (root / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n{CHECKOUT}\n")
    return root / "env"


@pytest.mark.parametrize("layout", ["fp4", "bf16"])
def test_it_converts_and_generates_on_its_own_kernels(environment, layout, tmp_path, monkeypatch):
    python = environment / "bin" / "python"
    write_chat_files(small_release(tmp_path / "release", layout), LAYOUTS[layout])
    where = run(python, "-c", "import mlx_hyds; print(mlx_hyds.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(environment)

    convert = [environment / "bin" / "mlx_hyds", "convert", "--dtype", "float32"]
    run(*convert, "--hf-path", "release", "--mlx-path", "out", cwd=tmp_path)
    generate = ["-m", "mlx_lm", "generate", "--model", "out", "--prompt", "Hello there"]
    generate += ["--max-tokens", "6", "--verbose", "false"]
    monkeypatch.setenv("MLX_HYDS_KERNELS", "off")
    plain = run(python, *generate, cwd=tmp_path)
    monkeypatch.setenv("MLX_HYDS_KERNELS", "on")
    simulated = run(python, "-m", "tests.metalsim", *generate, cwd=tmp_path)
    assert plain.strip() and simulated.startswith(plain)
    assert "route" in simulated and "attend" in simulated


def test_it_has_the_calibration_text(environment):
    passages = "mlx_hyds/converter/calibrate/passages"
    (installed,) = environment.glob(f"lib/*/site-packages/{passages}")
    ours = {file.name: file.read_bytes() for file in (CHECKOUT / passages).glob("*.txt")}
    assert {file.name: file.read_bytes() for file in installed.iterdir()} == ours != {}
