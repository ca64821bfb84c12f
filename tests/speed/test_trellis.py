"""What trellis experts cost, and the check of them that precedes a conversion."""

import itertools

import mlx.core as mx
import pytest

from benchmarks.performance.published import RELEASED, workload
from devtools.arithmetic.matvecs import TRELLIS_FORMATS, of_experts
from devtools.arithmetic.search import of_search
from devtools.metalsim.intercept import HAS_GPU
from devtools.tiny import tiny_model
from mlx_hyds.checkpoint import trellis
from mlx_hyds.checkpoint.formats import Format
from mlx_hyds.errors import InputError
from mlx_hyds.ops.runtime.kernel import Kernel
from mlx_hyds.speed import trellis as module
from mlx_hyds.speed.profile import counted
from mlx_hyds.speed.projection import Projection
from mlx_hyds.speed.trellis import TrellisCheck, check_trellis, search_seconds
from mlx_hyds.speed.workload import Workload
from mlx_hyds.tuning.chip import M3_ULTRA, M5_MAX
from tests.ops.planting import plant

simulated = pytest.mark.skipif(HAS_GPU, reason="the counter runs in the simulator")


def flash(bits):
    return workload(RELEASED._replace(experts=Format.trellis(mx.bfloat16, bits, 2048)))


@simulated
@pytest.mark.parametrize("name", TRELLIS_FORMATS)
def test_a_weight_takes_at_most_6_5_operations(name):
    loop, whole = of_experts(TRELLIS_FORMATS[name], 1)
    assert 1 < loop.operations < whole.operations <= 6.5
    assert counted()["experts"][name][0][1] == pytest.approx(loop.operations, rel=0.02)


@simulated
def test_searching_flash_hides_behind_its_download():
    assert counted()["trellis_search"]["4"] == pytest.approx(of_search(4), rel=0.02)
    assert 1 < search_seconds(277 * 10**9, 4, M5_MAX) < 0.01 * 167e9 / 100e6


@pytest.mark.parametrize("chip", [M3_ULTRA, M5_MAX], ids=lambda chip: chip.name)
def test_flash_s_projected_speed_beside_mxfp4(chip):
    """At 4 bits the fewer bytes do not quite pay for the rotations."""
    released = Projection(workload(RELEASED), chip)
    two, three, four = (Projection(flash(bits), chip) for bits in trellis.BITS)
    seconds = [each.decode().costs.total for each in (two, three, released, four)]
    assert seconds == sorted(seconds) and seconds[-1] < 1.01 * seconds[-2]
    for ours in (two, three):
        assert ours.decode().costs.seconds["rotate_choices"] == pytest.approx(2 * 43 * 6e-6)
        assert ours.chat().tokens_per_second > released.chat().tokens_per_second


@pytest.fixture
def tiny(monkeypatch):
    """A tiny model's work, with trellis experts, to be timed in a single call."""
    monkeypatch.setattr(module, "CALLS", 1)
    monkeypatch.setattr(module, "LAPS", 1)
    work, form = Workload.of_model(tiny_model("hy_v4")), Format.trellis(mx.bfloat16, 3, 32)
    work.trunk[:] = [part._replace(format=form) if part.routed else part for part in work.trunk]
    return work


def test_without_metal_there_is_nothing_to_check(tiny):
    assert check_trellis(tiny) == TrellisCheck(None, None)


def test_sound_kernels_are_refused_only_if_slow(tiny, unchecked_mac):
    def lasting(ours, affine):
        return check_trellis(tiny, itertools.accumulate([0, ours, 0, affine]).__next__)

    assert lasting(1.25, 1) == (None, pytest.approx(1.25, abs=0.01))
    assert "1.4 times slower" in lasting(1.4, 1).objection
    assert lasting(2e-6, 1e-6).objection is None  # the rest of a token takes far longer
    assert {"trellis_search", "sorted_experts_up", "rotate_choices"} <= set(unchecked_mac.launches)


def test_a_wrong_kernel_is_an_objection(tiny, unchecked_mac, monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "rotate_choices.metal", "first - second", "second - first")
    assert "mix_experts fails its self-check" in check_trellis(tiny).objection


def test_a_compiler_outage_does_not_decide_the_format(tiny, unchecked_mac, monkeypatch):
    def outage(_):
        raise RuntimeError("Unable to reach MTLCompilerService")

    monkeypatch.setattr(Kernel, "_function", property(outage))
    with pytest.raises(InputError, match=r"MTLCompilerService.*try again"):
        check_trellis(tiny)
