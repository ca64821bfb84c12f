"""A load beside models that other processes hold."""

import fcntl
import gc
import json
import os

import pytest

from mlx_hyds import settings
from mlx_hyds.errors import InputError
from mlx_hyds.plugin.load import load
from mlx_hyds.runtime import neighbours
from mlx_hyds.tools.demo import SAMPLES

SAMPLE = SAMPLES / "deepseek_v4"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(neighbours, "LOADED", tmp_path)
    return tmp_path


def test_a_load_that_does_not_fit_names_the_process_until_that_ends(folder):
    with (folder / "other.json").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        json.dump([4321, "mlx_lm.server", settings.working_set()], file)
        file.flush()
        with pytest.raises(InputError, match=r"process 4321 \(mlx_lm.server\) holds"):
            load(SAMPLE)
    model, _ = load(SAMPLE)  # the file is still there, as after a kill
    (own,) = neighbours._neighbours(folder)
    assert own.pid == os.getpid() and own.nbytes > 10**6
    del model
    gc.collect()
    assert not any(folder.iterdir())


def test_two_that_fit_both_load_whatever_each_may_use(folder, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", "1")
    with (folder / "other.json").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        json.dump([4321, "mlx_hyds", 2**30], file)
        file.flush()
        model, _ = load(SAMPLE)
        assert len([*neighbours._neighbours(folder)]) == 2 and not model.pools
