"""Finding a model: on the hub through outages, and refusing a damaged one in one line."""

import itertools
import math
import time
from pathlib import Path

import huggingface_hub
import pytest

import mlx_hyds
from devtools.hub_server import COMMIT, REPO, serve
from devtools.releases import contents
from devtools.stand_ins import write_babbler
from mlx_hyds import cli
from mlx_hyds.checkpoint.hub import HubFiles
from mlx_hyds.errors import InputError
from mlx_hyds.runtime.folder import find_model

SAMPLE = Path(mlx_hyds.__file__).with_name("samples") / "deepseek_v4"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve(SAMPLE, tmp_path / "cache", monkeypatch) as state:
        monkeypatch.setattr(time, "sleep", state.sleep)  # the library's own few retries
        yield state


def test_a_hub_id_arrives_whole_through_an_outage_and_a_new_commit(hub, monkeypatch):
    download = HubFiles.download

    def troubled(files, file):
        if file.startswith("model-00003"):
            hub.push()
            hub.down_until = hub.now() + 600
        download(files, file)

    monkeypatch.setattr(HubFiles, "download", troubled)
    folder, _ = find_model(REPO)
    released = {name: data for name, data in contents(SAMPLE).items() if "pycache" not in name}
    assert (folder.name, contents(folder)) == (COMMIT, released)
    assert hub.now() > 600


def test_an_outage_inside_xet_is_ridden_out_too(hub, monkeypatch):
    """The real hub's shards come through hf_xet, which raises Python's own errors."""
    faults, download = [ConnectionError("reset"), TimeoutError()], huggingface_hub.hf_hub_download

    def through_xet(repo, file, **options):
        if faults and file.endswith(".safetensors"):
            raise faults.pop()
        return download(repo, file, **options)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", through_xet)
    assert (find_model(REPO)[0] / "model-00001-of-00007.safetensors").exists()


def test_a_downloaded_model_starts_at_once_while_the_hub_is_down(hub):
    folder, _ = find_model(REPO)
    for status in (429, 503):
        hub.api_statuses = itertools.repeat(status)
        assert find_model(REPO)[0] == folder
    hub.down_until = math.inf
    assert find_model(REPO)[0] == folder
    assert hub.skipped == 0


@pytest.mark.parametrize("shards", [[], ["model-00001-of-00007.safetensors"]])
def test_a_part_of_a_model_in_the_cache_does_not_stand_for_the_hub(hub, shards):
    for file in ["config.json", *shards]:
        huggingface_hub.hf_hub_download(REPO, file)
    hub.api_statuses = iter([503, 429])
    assert HubFiles(REPO).exists("model-00007-of-00007.safetensors")
    hub.down_until = math.inf
    with pytest.raises(InputError, match="the hub does not answer"):
        find_model(REPO)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-9], "truncated"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/", "LFS pointer"),
        ("tokenizer.json", lambda data: data[:-9], "not valid JSON"),
        ("tokenizer.json", None, "missing"),
        ("config.json", lambda data: b"\xef\xbb\xbf" + data, "byte-order mark"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, capsys, file, damage, cause):
    path = write_babbler(tmp_path, "hy_v4") / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    for command in (["chat"], ["serve", "--port", "0"], ["masks", "--prompt", "Hi"]):
        assert cli.main([*command, "--model", str(tmp_path)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert file in line and cause in line


def test_our_commands_say_when_the_models_are_left_to_mlx_lm(tmp_path, capsys, monkeypatch):
    folder = write_babbler(tmp_path, "hy_v4")
    monkeypatch.setenv("MLX_HYDS", "off")
    assert cli.main(["chat", "--model", str(folder)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "MLX_HYDS=off" in line
