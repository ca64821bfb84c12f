"""Losing a kernel costs speed, and no more memory than the budget has set aside."""

import pytest
from mlx_lm.tuner.utils import linear_to_lora_layers

from devtools.graphcount import as_on_a_gpu
from devtools.graphcount.ours import ENVIRONMENT, LONGEST, Ours, hollow_conversion
from devtools.graphcount.scratch import held_scratch, rejecting
from devtools.releases import TRELLIS_RECIPE, sparse_release
from mlx_hyds.models.budget import BASE_CHUNK, scratch_bytes
from mlx_hyds.ops.runtime.dispatch import OPS
from mlx_hyds.tools.synthetic import CONFIGS

pytestmark = pytest.mark.slow

# Context, batch and new tokens: a verify, a batch, a turn and a chunk.
STEPS = [(LONGEST, 1, 16), (2**17, 32, 1), (8192, 1, 64), (2**17, 1, BASE_CHUNK)]


@pytest.fixture
def three_layers(tmp_path, monkeypatch):
    """Loads a release at its real widths, with one layer of each kind."""

    def load(release, recipe):
        shallow = CONFIGS[release.partition("-")[0]] | {"num_nextn_predict_layers": 1}
        if ratios := shallow.get("compress_ratios"):
            shallow["compress_ratios"] = [*ratios, 0]
        sparse_release(tmp_path / "release", release, **shallow)
        hollow_conversion(tmp_path / "release", recipe, tmp_path / "mlx")
        return Ours(tmp_path / "mlx")

    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with as_on_a_gpu():
        yield load


def assert_within_budget(ours, lost, steps=STEPS):
    for context, batch, length in steps:
        session = ours.at(context, batch)
        with rejecting(lost):
            held = held_scratch(session, batch, length)
        assert held <= scratch_bytes(ours.model.config), (lost, context, batch, length)


def test_each_op_in_turn(three_layers):
    flash = three_layers("flash", TRELLIS_RECIPE)  # whose budget is the smallest
    for name in OPS:
        assert_within_budget(flash, [name])


@pytest.mark.parametrize(
    ("release", "steps"), [("flash", STEPS), ("pro", STEPS[:1]), ("hy4-fp8", STEPS[::3])]
)
def test_all_at_once(three_layers, release, steps):
    assert_within_budget(three_layers(release, TRELLIS_RECIPE), OPS, steps)


def test_adapters_on_every_matrix_and_a_head_in_bfloat16(three_layers):
    flash = three_layers("flash", "lossless")
    linear_to_lora_layers(flash.model, 3, {"rank": 8, "scale": 1.0, "dropout": 0.0})
    flash.model.eval()
    assert_within_budget(flash, ["project"], [(8192, 1, 1), *STEPS])
