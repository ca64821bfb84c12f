"""Attention that rounds its own result for the int8 product after it."""

import mlx.core as mx
import numpy as np
import pytest

from devtools.attention.layers import REAL, Layer, attend_arguments
from devtools.metalsim import simulate
from mlx_hyds.checkpoint.formats import MXFP4, Affine
from mlx_hyds.ops.attend import attend
from mlx_hyds.ops.attend_project import attend_project
from mlx_hyds.ops.multiply_chunk import MIN_OUTPUTS, multiply_chunk
from mlx_hyds.ops.runtime import slices
from mlx_hyds.ops.runtime.dispatch import forcing, usable_gpu
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.linears import ExampleLinear
from tests.ops.planting import plant

BF16 = mx.bfloat16
SMALL = Layer(heads=2, width=64, values=64, pairs=5, window=8, entries=6, ratio=4)
RAGGED = Layer(heads=3, width=96, values=96, pairs=8, window=8, entries=9, top_k=4, ratio=4)
pytestmark = pytest.mark.skipif(not usable_gpu().tensor_units, reason="needs tensor units")


def arguments_of(layer, form, groups, count=19, batch=1):
    positions = np.arange(count) + 30 * np.arange(batch)[:, None]
    width = layer.heads * layer.values // groups
    linear = ExampleLinear(Draw(), (groups, MIN_OUTPUTS, width), form)
    return *attend_arguments(layer, BF16, positions), linear, width, True


def assert_has_the_bits_of_three_launches(*arguments):
    *attention, linear, width, _ = arguments
    launchers = attend_project.launchers_for(*arguments)
    assert launchers
    for launcher in launchers:
        out = attend.plan(attend.key(*attention), like(launcher, attention))(*attention)
        with forcing(int8=True):
            expected = multiply_chunk(out.reshape(*out.shape[:2], -1, width), linear, True)
        assert mx.array_equal(launcher(*arguments), expected)


def like(launcher, attention):
    """The variant of `attend` on tensor units that takes as many queries at a time."""
    variants = attend.trial(attend.key(*attention)).variants
    return next(x for x in variants if x.options.get("queries", 1) == launcher.attention.queries)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "form", "groups"),
    [(SMALL, Affine(BF16, 4, 64), 2), (RAGGED, Affine(BF16, 8, 32), 1)],
    ids=["window", "choice"],
)
def test_it_has_the_bits_of_three_launches_in_slices_too(layer, form, groups, metal, monkeypatch):
    monkeypatch.setattr(slices, "MAX_SCRATCH_ELEMENTS", 2 * 10)
    assert_has_the_bits_of_three_launches(*arguments_of(layer, form, groups, batch=2))


@pytest.mark.slow
def test_a_group_of_flashs_heads():
    layer = Layer(**vars(REAL["flash"]) | {"heads": 8, "entries": 20, "top_k": 3})
    with simulate(checked=False):
        assert_has_the_bits_of_three_launches(*arguments_of(layer, Affine(BF16, 4, 64), 1))


def test_it_is_offered_only_prompts_whose_groups_lie_within_a_simdgroup():
    *allowed, _ = arguments_of(SMALL, Affine(BF16, 4, 64), 1)
    assert attend_project.key(*allowed, True) and not attend_project.key(*allowed, False)
    assert not attend_project.key(*arguments_of(SMALL, Affine(BF16, 4, 64), 1, count=16))
    for form in (MXFP4, Affine(BF16, 4, 128), Affine(BF16, 6, 64)):
        assert not attend_project.key(*arguments_of(SMALL, form, 1))


@pytest.mark.slow
@pytest.mark.parametrize("lanes", ["9", "3"])
def test_the_self_check_finds_groups_of_the_wrong_lanes(
    lanes, unchecked_mac, monkeypatch, tmp_path
):
    plant(monkeypatch, tmp_path, "attend.metal", "CHANNELS ? 9", f"CHANNELS ? {lanes}")
    launcher, _ = attend_project.launchers_for(*arguments_of(SMALL, Affine(BF16, 4, 64), 2))
    assert attend_project.trusts(launcher) == (lanes == "9")
