"""`--model flash`, from nothing to a folder, against a mock hub and a pretended Mac."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_hyds
from devtools.releases import load, sparse_release
from mlx_hyds import cli, mac, settings
from mlx_hyds.checkpoint.kept import folder_named
from mlx_hyds.converter import resume
from mlx_hyds.converter.calibrate import calibrate, one_pass
from mlx_hyds.converter.calibrate.progress import SavedPass
from mlx_hyds.converter.convert import Conversion
from mlx_hyds.converter.output import Output
from mlx_hyds.converter.plan.fit import plan_to_fit
from mlx_hyds.converter.plan.ladder import ladder
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.source import open_source
from mlx_hyds.errors import InputError
from mlx_hyds.models import budget
from mlx_hyds.settings import GIB
from mlx_hyds.tools import first_run, pull
from mlx_hyds.tools.first_run import prepare_model

SAMPLE = Path(mlx_hyds.__file__).with_name("samples") / "deepseek_v4"


def test_it_asks_once_converts_and_then_just_starts(hub, keyboard, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(pull, "tune_folder", (tuned := []).append)
    keyboard("\n")
    folder = prepare_model("flash")
    printed = capsys.readouterr()
    assert printed.out == ""
    for part in ("1 default", "2 speed", "of context", "tokens/s", "download is", str(folder)):
        assert part in printed.err
    assert printed.err[: printed.err.index("Press Enter")].count("\n") < 16
    assert folder.is_relative_to(tmp_path / "home") and load(folder).drafter

    hub.ranges.clear()
    assert prepare_model("flash") == prepare_model("flash", prefer="quality") == folder
    assert (capsys.readouterr().err, hub.ranges, tuned) == ("", [], [folder])
    with pytest.raises(InputError, match="was not made with --prefer speed: leave that out"):
        prepare_model("flash", prefer="speed", yes=True)


@pytest.mark.parametrize("answers", [["2\n"], ["3\n", "fastest\n", " Speed\n"]])
def test_a_choice_is_made_by_number_or_name_and_survives_an_interruption(
    hub, keyboard, monkeypatch, answers
):
    made = []

    def begin_only(conversion):
        made.append(conversion.plan.recipe.name)
        with conversion.output.opened():
            conversion.output.record(0)
        raise KeyboardInterrupt

    monkeypatch.setattr(Conversion, "carry_out", begin_only)
    monkeypatch.setattr(calibrate, "TOKENS_PER_EXPERT", 16)
    keyboard(*answers)
    for prefer in (None, None, "speed"):
        with pytest.raises(KeyboardInterrupt):
            prepare_model("flash", prefer=prefer)
    assert made == ["fast"] * 3
    with pytest.raises(InputError, match="unfinished conversion with another recipe"):
        prepare_model("flash", prefer="quality")


def test_a_conversion_keeps_the_default_limit_that_it_began_under(tmp_path):
    source, new = open_source(SAMPLE), mac.Mac.with_memory(128)
    old = replace(new, default_limit=96 * GIB)
    output = Conversion(plan_to_fit(source, old, source.dtype), tmp_path).output
    with output.opened():
        output.record(0)
    assert resume.mac_to_continue(new, tmp_path) == old
    assert resume.mac_to_continue(other := mac.Mac.with_memory(64), tmp_path) == other


def test_prefer_is_refused_where_it_would_do_nothing(tmp_path):
    with pytest.raises(InputError, match="--prefer is for a first run"):
        prepare_model(str(SAMPLE), prefer="speed")
    with pytest.raises(InputError, match="--prefer needs --fit"):
        mlx_hyds.convert(SAMPLE, tmp_path, prefer="speed")
    with pytest.raises(InputError, match="--prefer must be default, quality or speed, not 'fast'"):
        mlx_hyds.convert(SAMPLE, tmp_path, fit=64, prefer="fast")
    made = mlx_hyds.convert(SAMPLE, tmp_path, fit=64, prefer="speed", dry_run=True, quiet=True)
    assert made.recipe.name == "fast"


@pytest.mark.parametrize(
    ("typed", "cause"), [(None, "add --yes"), ("n\n", "nothing was"), ("\x04", "nothing was")]
)
def test_without_consent_nothing_is_written(hub, keyboard, tmp_path, typed, cause):
    if typed:
        keyboard(typed, ahead="\n")
    with pytest.raises(InputError, match=cause):
        prepare_model("flash")
    assert not (tmp_path / "home").exists()


def test_an_interrupted_first_run_continues_without_asking_again(hub, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, "finish", interrupt)
        prepare_model("flash", yes=True)
    hub.push()
    monkeypatch.setattr(Output, "write", None)  # every weight is there already
    assert load(prepare_model("flash")).drafter


@pytest.mark.slow
def test_a_small_mac_gets_trellis_experts_within_the_planned_disk(hub, monkeypatch, capsys):
    source = open_source(SAMPLE)
    smallest = Plan(source, ladder(source, portable=False)[-1], source.dtype)
    limit = budget.limit_for(smallest.needed_bytes + 1, step=1)
    monkeypatch.setattr(mac.Mac, "this", lambda: mac.Mac(limit, limit, limit, limit))
    monkeypatch.setattr(pull, "tune_folder", lambda _: None)
    monkeypatch.setattr(calibrate, "TOKENS_PER_EXPERT", 16)
    monkeypatch.setattr(one_pass, "SAVE_SECONDS", 0)
    save, sizes = SavedPass.save, []

    def save_and_stop_once(progress, path):
        save(progress, path)
        with np.load(path) as arrays:
            sizes.append(sum(array.nbytes for array in arrays.values()))
        if len(sizes) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(SavedPass, "save", save_and_stop_once)
    with pytest.raises(KeyboardInterrupt):
        prepare_model("flash", yes=True)
    hub.push()
    network = load(prepare_model("flash"))
    assert "channel_scales" in network.model.layers[0].ffn.switch_mlp.down_proj
    assert "held-out tokens, the loss is" in capsys.readouterr().err
    assert len(sizes) == source.config.num_hidden_layers + 3  # no stage ran twice
    planned = calibrate.calibration_for(smallest, None).spare_disk_bytes
    assert 1 <= planned / (2 * max(sizes)) < 1.5


def test_a_limit_raised_during_the_conversion_restarts_the_process(hub, monkeypatch):
    values, restarts = iter(["0", "28672"]), []
    monkeypatch.setattr(first_run, "wired_limit_setting", lambda: next(values))
    monkeypatch.setattr(
        first_run, "pull", lambda name, **_: shutil.copytree(SAMPLE, folder_named(name))
    )
    monkeypatch.setattr(os, "execv", lambda *args: restarts.append(args))
    prepare_model("flash", yes=True)
    assert restarts == [(sys.executable, sys.orig_argv)]


def test_a_folder_of_that_name_wins(hub, tmp_path):
    (tmp_path / "flash").symlink_to(SAMPLE)
    assert prepare_model("flash") == Path("flash")
    assert not hub.ranges


def test_fit_without_a_number_is_this_machine(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", "2")
    words = ["convert", "--hf-path", str(SAMPLE), "--mlx-path", str(tmp_path), "--fit", "--json"]
    assert cli.main(words) == 1
    assert "--json needs --dry-run" in capsys.readouterr().err
    assert cli.main([*words, "--dry-run"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["wired_limit_mb"], plan["streams"], plan["recipe"]) == (2048, False, "lossless")
    assert plan["bytes_per_token"] < plan["weight_bytes"] < plan["needed_bytes"]


def test_version(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert capsys.readouterr().out.startswith("mlx_hyds 0.")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """21 GiB of holes."""
    folder = sparse_release(tmp_path_factory.mktemp("large"), "flash", num_hidden_layers=5)
    (folder / "tokenizer.json").write_text("{}")
    return str(folder)


def pretend(monkeypatch, ram, limit):
    device = {"device_name": "Apple M4 Max", "max_recommended_working_set_size": limit * GIB}
    monkeypatch.setattr(mx, "device_info", lambda: device)
    monkeypatch.setattr(settings, "installed_memory", lambda: ram * GIB)


@pytest.mark.parametrize("after", ["0", "28672"])
def test_a_low_limit_waits_for_enter_and_a_raised_one_restarts(
    large, keyboard, monkeypatch, capsys, after
):
    pretend(monkeypatch, ram=36, limit=24)
    values, restarts = iter(["0", "0", after]), []
    monkeypatch.setattr(first_run, "wired_limit_setting", lambda: next(values))
    monkeypatch.setattr(os, "execv", lambda *args: restarts.append(args))
    keyboard("\n")
    assert prepare_model(large) == Path(large)
    text = capsys.readouterr().err
    assert "sudo sysctl iogpu.wired_limit_mb=" in text and "from the SSD" in text
    assert "Press Enter" in text
    assert restarts == ([] if after == "0" else [(sys.executable, sys.orig_argv)])


@pytest.mark.parametrize(
    ("ram", "limit", "told"), [(36, 24, True), (36, 28, False), (24, 16, False)]
)
def test_the_limit_is_mentioned_only_where_raising_it_helps(
    large, monkeypatch, capsys, ram, limit, told
):
    pretend(monkeypatch, ram, limit)
    prepare_model(large, yes=True)
    text = capsys.readouterr().err
    assert ("sysctl" in text) == told and "Enter" not in text
