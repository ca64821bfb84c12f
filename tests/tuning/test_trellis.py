"""The check of trellis experts that precedes a conversion."""

import itertools

import mlx.core as mx
import pytest

from devtools.tiny import tiny_model
from mlx_hyds.checkpoint.formats import Trellis
from mlx_hyds.errors import InputError
from mlx_hyds.ops.runtime.kernel import Kernel
from mlx_hyds.tuning import timer, trellis
from mlx_hyds.tuning.trellis import TrellisCheck, check_trellis
from tests.ops.planting import plant


@pytest.fixture
def tiny(monkeypatch):
    """A tiny model's config and one layer of trellis experts, to be timed in a single call."""
    for module, name in [(timer, "DECODE_CALLS"), (timer, "ROUNDS"), (trellis, "ROUNDS")]:
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(timer, "CACHE_BYTES", 2**16)
    config = tiny_model("hy_v4").config
    shape = (config.n_routed_experts, config.hidden_size, config.moe_intermediate_size)
    each = shape, Trellis(mx.bfloat16, 3, 32)
    names = (f"model.layers.1.mlp.switch_mlp.{x}_proj.weight" for x in ("gate", "up", "down"))
    return config, dict.fromkeys(names, each)


def test_without_metal_there_is_nothing_to_check(tiny):
    assert check_trellis(*tiny) == TrellisCheck(None, None)


@pytest.mark.slow
def test_sound_kernels_are_refused_only_if_slow(tiny, unchecked_mac):
    def lasting(ours, affine):
        ticks = [0, 0, 0, ours, 0, 0, 0, affine]  # each time follows that of an empty chain
        return check_trellis(*tiny, itertools.accumulate(ticks).__next__)

    assert lasting(1.25, 1) == (None, pytest.approx(1.25, abs=0.01))
    assert "1.4 times slower" in lasting(1.4, 1).problem
    assert lasting(2e-6, 1e-6).problem is None  # the rest of a token takes far longer
    assert {"trellis_search", "sorted_experts_up", "hadamard_choices"} <= set(
        unchecked_mac.launches
    )


def test_a_wrong_kernel_is_reported(tiny, unchecked_mac, monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "hadamard.h", "first - second", "second - first")
    assert "mix_experts fails its self-check" in check_trellis(*tiny).problem


def test_a_compiler_outage_does_not_decide_the_format(tiny, unchecked_mac, monkeypatch):
    def outage(_):
        raise RuntimeError("Unable to reach MTLCompilerService")

    monkeypatch.setattr(Kernel, "_function", property(outage))
    with pytest.raises(InputError, match=r"MTLCompilerService.*try again"):
        check_trellis(*tiny)
