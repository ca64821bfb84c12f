"""A run starts with the experts that the last one used, and a bad record of them does no harm."""

import numpy as np
import pytest

from devtools.releases import small_release
from mlx_hyds.offload import hot
from mlx_hyds.offload.hot import HotExperts
from tests.offload.test_pool import EXPERTS, holds, new_pool

LAYER = "choices/model.layers.{}.ffn.switch_mlp".format


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(hot, "FOLDER", tmp_path / "hot")
    return small_release(tmp_path / "model", "fp4", n_routed_experts=EXPERTS)


def run(folder, *chosen):
    """The experts that a pool of three starts with. It then serves the `chosen` of layer 1."""
    pool = new_pool(folder, 3)
    record = HotExperts([pool], folder, top_k=2)
    held = {expert: slot for slot, expert in enumerate(pool.residency.expert_in) if expert >= 0}
    assert all(holds(folder, pool, *pair) for pair in held.items())
    for expert in chosen:
        pool.fetch(1, np.array([[expert]]))
    del record
    return set(held)


def test_a_run_starts_with_the_most_used_and_one_that_used_none_keeps_the_record(folder):
    assert run(folder, 5, 5, 2, 2, 7, 7, 0) == set()
    assert run(folder) == run(folder) == {EXPERTS + 5, EXPERTS + 2, EXPERTS + 7}


def test_calibration_seeds_the_first_run_only(folder):
    counts = np.array([0, 9, 0, 0, 3, 0, 0, 0])
    np.savez(folder / "calibration.npz", **{LAYER(0): counts, "mean_squares/x": np.ones(3)})
    assert run(folder, 6) == {1, 4}
    assert EXPERTS + 6 in run(folder)


def test_a_run_that_is_killed_has_saved_its_steps(folder):
    record = HotExperts([pool := new_pool(folder, 3)], folder, top_k=2)
    pool.fetch(2, np.array([[3]]))
    for _ in range(hot.STEPS_PER_SAVE):
        record.count_step()
    assert run(folder) == {2 * EXPERTS + 3}


def test_a_damaged_or_stale_record_is_ignored_and_replaced(folder):
    run(folder, 5)
    (path,), gone = hot.FOLDER.iterdir(), [np.ones(5), np.full(8, np.nan), -np.ones(8), ["a"] * 8]
    whole = path.read_bytes()
    for damage in [b"", whole[:99], whole[::-1], whole.replace(b"NUMPY", b"DUMPY"), *gone]:
        if isinstance(damage, bytes):
            path.write_bytes(damage)
        else:
            np.savez(path, **{LAYER(1): damage, LAYER(99): np.ones(8)})
        assert run(folder, 3) == set()
    assert run(folder) == {EXPERTS + 3}


@pytest.mark.filterwarnings("error")
def test_a_record_that_cannot_be_written_is_no_error(folder):
    hot.FOLDER.write_text("a file in the folder's place")
    assert run(folder, 5) == run(folder) == set()
