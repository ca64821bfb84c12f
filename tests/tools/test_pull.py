"""`pull`, `list` and `rm`, and names in place of folders."""

import json
import shutil
from pathlib import Path

import pytest

import mlx_hyds
from mlx_hyds import cli, paths
from mlx_hyds.checkpoint.kept import ALIASES, folder_named
from mlx_hyds.converter import output
from mlx_hyds.converter.output import Output
from mlx_hyds.errors import InputError
from mlx_hyds.runtime.folder import find_model
from mlx_hyds.tools import pull
from mlx_hyds.tools.demo import SAMPLES
from mlx_hyds.tools.first_run import prepare_model
from mlx_hyds.tools.kept_model import disk_bytes

SAMPLE = SAMPLES / "deepseek_v4"
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    mlx_hyds.convert(SAMPLE, folder := tmp_path_factory.mktemp("made"), fit=True, quiet=True)
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command with a home of its own, and returns its status and all that it printed."""
    monkeypatch.setenv("MLX_HYDS_HOME", str(tmp_path / "store"))
    monkeypatch.setattr(pull, "tune_folder", lambda _: None)
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = cli.main([*map(str, words)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def mine(run, made):
    return Path(shutil.copytree(made, folder_named("mine")))


def listed(run):
    return {each["name"]: each for each in json.loads(run("list", "--json")[1])}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.*")}


def interrupt(*_):
    raise KeyboardInterrupt


REMAKE = "pull", SAMPLE, "--name", "mine", "--recipe", "5bit"


def test_a_name_works_where_a_folder_does(run, tmp_path):
    assert run("pull", SAMPLE, "--name", "small", "--context", 100, "--yes")[0] == 0
    folder = tmp_path / "store/models/small"
    entry = listed(run)["small"]
    assert entry["folder"] == str(folder) and entry["bytes"] == disk_bytes(folder) > 0
    assert (entry["source"], entry["state"], entry["prefer"]) == ("deepseek_v4", "ready", "default")
    assert prepare_model("small") == find_model("small")[0] == folder
    assert run("convert", "--hf-path", "small", "--dry-run")[0] == 0
    assert "small" in run("list")[1]
    assert run("rm", "small", "--yes")[0] == 0 and listed(run) == {} and not folder.exists()
    with pytest.raises(InputError, match="no such folder as small, nor such a model"):
        mlx_hyds.Conversation("small")
    with pytest.raises(InputError, match="`mlx_hyds pull flash` converts deepseek-ai/"):
        mlx_hyds.Conversation("flash")


@pytest.mark.slow
def test_a_hub_id_is_planned_and_asked_about_once(hub, run, keyboard):
    for command in ("chat", "serve", "bench", "doctor"):
        port = ["--port", 0] * (command == "serve")
        status, text = run(command, "--model", ALIASES["flash"], *port)
        assert status == 1 and "of context" in text and "add --yes" in text
    assert hub.shard_bytes < disk_bytes(SAMPLE) and listed(run) == {}
    keyboard("\n")
    assert prepare_model(ALIASES["flash"]) == prepare_model("flash") == folder_named("flash")
    hub.ranges.clear()
    assert prepare_model(ALIASES["flash"]) == folder_named("flash") and not hub.ranges
    assert "flash is up to date" in run("pull", "flash", "--yes")[1]
    hub.push()
    before = listed(run)["flash"]["revision"]
    assert run("pull", "flash", "--yes")[0] == 0 and listed(run)["flash"]["revision"] != before


def test_another_makers_model_never_takes_a_releases_name(run):
    status, text = run("pull", "maker/DeepSeek-V4-Flash-0731", "--yes")
    assert status == 1 and "the name flash is for deepseek-ai/" in text and "--name" in text


@pytest.mark.parametrize("stop", [(Output, "finish"), (Output, "forget"), 0, 1, 2])
def test_a_remake_that_stops_anywhere_loses_nothing(run, mine, monkeypatch, stop):
    old, rename, renames = contents(mine), Path.rename, iter(range(9))
    (mine / "notes.txt").write_text("my own")
    with monkeypatch.context() as patch:
        if isinstance(stop, int):
            patch.setattr(
                Path, "rename", lambda *a: interrupt() if next(renames) == stop else rename(*a)
            )
        else:
            patch.setattr(*stop, interrupt)
        assert run(*REMAKE, "--yes")[0] == 130
    assert "mine" in listed(run)
    if isinstance(stop, int):  # the new model was whole, so the next use puts it in place
        assert prepare_model("mine") == mine
    else:
        assert prepare_model("mine") == mine and contents(mine) == old | {"notes.txt": b"my own"}
        assert listed(run)["mine"]["state"] == "ready; remake unfinished"
        assert run(*REMAKE)[0] == 0
    assert contents(mine)["config.json"] != old["config.json"] and find_model("mine")
    assert contents(mine)["notes.txt"] == b"my own" and [*mine.parent.iterdir()] == [mine]


@pytest.mark.parametrize(
    ("flags", "answers", "remade"),
    [(["--yes"], [], False), ([], ["\n", "\n"], False), ([], ["\n", "y\n"], True)],
)
def test_without_room_for_both_only_a_typed_yes_deletes_the_old(
    run, mine, keyboard, monkeypatch, flags, answers, remade
):
    old, usage = contents(mine), shutil.disk_usage(mine)
    free = lambda _: 10 if (mine / "config.json").exists() else 10**12  # noqa: E731
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=free(path)))
    monkeypatch.setattr(output, "available_disk", free)
    keyboard(*answers)
    status, text = run("pull", SAMPLE, "--name", "mine", "--prefer", "default", *flags)
    assert (status == 0) == remade == ("first run `mlx_hyds rm mine`" not in text)
    assert ("no room for both" in text) == bool(answers)
    assert contents(mine) == old and [*mine.parent.iterdir()] == [mine]


def test_rm_deletes_only_what_the_converter_wrote(run, mine, made, keyboard):
    (mine / "adapters").mkdir()
    (mine / "adapters.safetensors").write_text("trained for days")
    (mine.parent / "link").symlink_to(made)
    shutil.copytree(SAMPLE, mine.parent / "theirs")
    before = contents(made), contents(mine.parent / "theirs")
    causes = {"link": "your own link", "theirs": "did not make", "gone": "no model named gone"}
    causes |= dict.fromkeys(["..", ".", "", "../models", str(made)], "no model's name")
    for name, cause in causes.items():
        status, text = run("rm", name, "--yes")
        assert status == 1 and cause in text
    assert "did not make" in run("pull", SAMPLE, "--name", "theirs", "--yes")[1]
    assert before == (contents(made), contents(mine.parent / "theirs"))

    assert "add --yes" in run("rm", "mine")[1]
    with output.locked(mine):
        assert "another conversion is writing" in run("rm", "mine", "--yes")[1]
    keyboard("\n", "yes\n")
    assert run("rm", "mine")[0] == 1 and find_model("mine")
    assert "Left" in run("rm", "mine")[1]
    assert {path.name for path in mine.iterdir()} == {"adapters", "adapters.safetensors"}


def test_a_file_that_is_named_like_a_sources_outlasts_a_remake_and_rm(run, tmp_path):
    source = Path(shutil.copytree(SAMPLE, tmp_path / "source"))
    (source / "LICENSE-MODEL").write_text("the source's")
    assert run("pull", source, "--name", "mine", "--yes")[0] == 0
    added = dict.fromkeys(["licence_review.pdf", "notice.txt", "vocab.json"], b"mine")
    for name, data in added.items():
        (folder_named("mine") / name).write_bytes(data)
    assert run("pull", source, *REMAKE[2:], "--yes")[0] == 0
    assert run("rm", "mine", "--yes")[0] == 0
    assert {path.name: path.read_bytes() for path in folder_named("mine").iterdir()} == added


def test_an_earlier_versions_model_is_taken_to_have_only_the_usual_licence_files(run):
    folder = Path(shutil.copytree(STORED / "version_2/deepseek_v4/trellis", folder_named("flash")))
    for name in ("LICENSE", "LICENSE-notes.txt"):
        (folder / name).write_text("terms")
    assert run("rm", "flash", "--yes")[0] == 0
    assert [path.name for path in folder.iterdir()] == ["LICENSE-notes.txt"]


def test_a_model_of_an_earlier_version_is_listed_and_deleted(run):
    shutil.copytree(STORED / "version_2/deepseek_v4/trellis", folder_named("flash"))
    assert listed(run)["flash"]["state"] == "ready"
    assert run("rm", "flash", "--yes")[0] == 0 and listed(run) == {}


@pytest.mark.parametrize("link", [None, "store", "store/models", "store/models/mine"])
def test_an_unplugged_disk_is_named_and_nothing_is_made_in_its_place(
    run, tmp_path, monkeypatch, link
):
    monkeypatch.setattr(paths, "VOLUMES", volumes := tmp_path / "Volumes")
    volumes.mkdir()
    if link:
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(volumes / "Disk/big")
    else:
        monkeypatch.setenv("MLX_HYDS_HOME", str(volumes / "Disk/big"))
    pulling = ["pull", SAMPLE, "--name", "mine", "--yes"]
    for words in (pulling, ["chat", "--model", "mine"], ["rm", "mine", "--yes"]):
        status, text = run(*words)
        assert status == 1 and "Is its disk connected?" in text and str(volumes / "Disk") in text
    assert "connected" in run("list")[1] and not any(volumes.iterdir())


def test_a_home_that_is_a_file_is_named_and_kept(run, tmp_path):
    (file := tmp_path / "store").write_text("mine")
    pulling = ["pull", SAMPLE, "--name", "mine", "--yes"]
    for words in (pulling, ["list"], ["chat", "--model", "mine"], ["rm", "mine", "--yes"]):
        status, text = run(*words)
        assert status == 1 and f"{file} is a file, not a folder" in text
    assert file.read_text() == "mine"


def test_ctrl_c_while_a_command_is_imported_ends_it_quietly(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cli.importlib, "import_module", interrupt)
        assert run("list") == (130, "")
