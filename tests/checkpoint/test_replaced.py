"""A checkpoint that is replaced while it is being read never gives a mixture of the two."""

import os
import shutil

import mlx.core as mx
import pytest

from devtools.releases import load, small_release
from mlx_hyds.checkpoint.parameters import Cut
from mlx_hyds.converter.source import open_source
from mlx_hyds.errors import InputError
from mlx_hyds.settings import GIB

CHANGED = r"\.safetensors has changed while"


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return [
        small_release(tmp_path_factory.mktemp("release"), "fp4", seed=n, n_routed_experts=16)
        for n in (0, 1)
    ]


@pytest.fixture
def folder(releases, tmp_path):
    return shutil.copytree(releases[0], tmp_path / "model")


@pytest.fixture(params=["renamed over", "rewritten"])
def replace(request, releases, folder):
    def replace():
        for other in releases[1].glob("*.safetensors"):
            shard = folder / other.name
            if request.param == "rewritten":
                shard.write_bytes(other.read_bytes())
            else:  # with the same size and time, as an archive may give it
                new = shutil.copy(other, folder / "new")
                shutil.copystat(shard, new)
                os.replace(new, shard)

    return replace


@pytest.mark.parametrize("streams", [False, True])
def test_during_a_load(folder, replace, streams, monkeypatch):
    shards, stock, opened = list(folder.glob("*.safetensors")), mx.load, []

    def then_replace(path):
        opened.append(stock(path))
        if len(opened) == len(shards):
            replace()
        return opened[-1]

    if streams:
        size = sum(shard.stat().st_size for shard in shards)
        monkeypatch.setenv("MLX_HYDS_MEMORY_GB", str(0.95 * size / GIB))
    monkeypatch.setattr(mx, "load", then_replace)
    with pytest.raises(InputError, match=CHANGED):
        load(folder)
    assert bool(load(folder).pools) == streams


def test_before_a_rank_reads_its_share(folder, replace):
    source = load(folder, lazy=True).source
    replace()
    with pytest.raises(InputError, match=CHANGED):
        source.read("lm_head.weight", Cut(0, 1, 2))


def test_while_the_converter_reads(folder, replace):
    source = open_source(folder)
    source.checkpoint.read(head := source.weights["lm_head.weight"])
    replace()
    with pytest.raises(InputError, match=CHANGED):
        source.checkpoint.read(head)
