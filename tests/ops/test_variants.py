"""Which variant runs, on one Mac and on several."""

import warnings

import mlx.core as mx
import pytest

from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import (
    KernelWarning,
    forcing,
    forget_verdicts,
    kernel_mode,
    kernels_in_use,
    read_kernel_mode,
    usable_gpu,
)
from mlx_hyds.ops.runtime.gpu import Gpu
from mlx_hyds.tuning import self_check
from tests.ops.planting import plant
from tests.ops.toy import toy_op


@pytest.fixture
def toy(unchecked_mac):
    with toy_op() as made:
        yield made


def test_the_first_variant_that_passes_runs(toy):
    assert toy.runs() == "units"
    toy.break_down("units")
    with warnings.catch_warnings(action="error"):
        assert toy.runs() == "wide"
    toy.break_down("units", "wide")
    with pytest.warns(KernelWarning):
        assert toy.runs() == "narrow"
    toy.break_down("units", "wide", "narrow")
    with pytest.warns(KernelWarning):
        assert toy.runs() == "plain"


@pytest.mark.parametrize(
    ("winner", "runs"), [("tile=narrow", "narrow"), ("plain MLX", "plain"), ("gone", "units")]
)
def test_a_winner_serves_its_own_race_only(toy, winner, runs):
    verdicts.store_winners({"doubled decode": winner})
    assert (toy.runs(1), toy.runs(4), toy.runs(99)) == (runs, runs, "units")


def test_a_winner_must_pass_too(toy):
    toy.break_down("narrow")
    verdicts.store_winners({"doubled decode": "tile=narrow"})
    with pytest.warns(KernelWarning):
        assert toy.runs() == "units"


@pytest.mark.parametrize("damage", ["", "{", "[1]"])
def test_damaged_winners_are_ignored(toy, damage):
    verdicts.write("winners.json", damage)
    assert toy.runs() == "units"


def test_on_takes_no_risk_unless_forced(toy, monkeypatch):
    verdicts.store_winners({"doubled decode": "tile=narrow"})
    monkeypatch.setenv("MLX_HYDS_KERNELS", "on")
    read_kernel_mode()
    assert toy.runs() == "wide"
    with forcing(tile="units"):
        assert toy.runs() == "units"
    assert toy.runs() == "wide"


def test_the_kernels_in_use_are_named_alike_until_they_change(toy, monkeypatch, tmp_path):
    def in_a_new_process():
        forget_verdicts()
        read_kernel_mode()
        toy.runs()
        return kernels_in_use()

    names = [in_a_new_process()]
    for change in (
        lambda: toy.break_down("units"),
        lambda: verdicts.store_winners({"doubled decode": "tile=narrow"}),
        lambda: plant(monkeypatch, tmp_path, "tiles.h", "TILE = 16", "TILE = 2 * 8"),
        lambda: monkeypatch.setenv("MLX_HYDS_KERNELS", "on"),
        lambda: monkeypatch.setenv("MLX_HYDS_KERNELS", "off"),
    ):
        assert in_a_new_process() == names[-1]
        change()
        names.append(in_a_new_process())
    assert len(set(names)) == len(names)


@pytest.fixture
def join(toy, monkeypatch):
    """Agrees, as rank 1, with a rank 0 that says these things in turn."""

    def agree(mode, winners, *refusals, gpu=(True, True)):
        theirs = iter([(mode, winners, gpu), *refusals])
        monkeypatch.setattr(
            self_check, "keys_of", lambda _: [(toy.op, toy.op.key(mx.ones((1, 1))))]
        )
        forget_verdicts()
        self_check.agree_on_kernels("a network", lambda mine: [next(theirs, []), mine])

    return agree


def test_ranks_run_rank_zeros_winners_if_all_can(toy, join):
    verdicts.store_winners({"doubled decode": "plain MLX"})
    join("auto", {"doubled decode": "tile=narrow"})
    assert toy.runs() == "narrow"
    join("auto", {}, [["doubled", "tile=units"]])
    assert toy.runs() == "wide"
    toy.break_down("units")
    join("auto", {}, [], [["doubled", "tile=wide"]])
    assert toy.runs() == "narrow"
    join("off", {})
    assert kernel_mode() == "off"


def test_ranks_use_only_what_every_gpu_has(toy, join):
    join("auto", {}, gpu=(False, False))
    assert usable_gpu() == Gpu(tensor_units=False, native_bfloat=False)
