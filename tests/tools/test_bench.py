import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm import load

from devtools.engines import count_tokens_run
from devtools.stand_ins import write_babbler
from devtools.tiny import CONFIGS, random_tokens, tiny_model
from mlx_hyds.cli import main
from mlx_hyds.errors import InputError
from mlx_hyds.ops.attend import attend, gather_keys
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.runtime.dispatch import recording
from mlx_hyds.tools import bench as benching
from mlx_hyds.tools import synthetic, tuner
from mlx_hyds.tools.bench import bench, drafts, survey
from mlx_hyds.tuning.trials import OpTime, Outcome, Tuning


@pytest.fixture(autouse=True)
def known_bandwidth(monkeypatch):
    monkeypatch.setattr(benching, "measure_bandwidth", lambda clock: 1e6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_babbler(tmp_path_factory.mktemp("bench"), "deepseek_v4"))


def test_speeds_follow_the_clock(monkeypatch):
    """Each token that is run takes a second."""
    model, run = tiny_model("hy_v4", num_hidden_layers=1), count_tokens_run(monkeypatch)
    surveyed = survey(model, tune=False)
    report = bench(model, None, surveyed, contexts=[30, 8], tokens=8, clock=lambda: sum(run))
    assert [speed.context for speed in report.speeds] == [8, 30]
    for speed in report.speeds:
        assert speed.first_token == speed.context
        assert speed.prefill == speed.context / speed.first_token
        assert speed.follow_up == speed.context + 1  # the reply's last token, and the new ones
        assert speed.decode == 1
        assert speed.bandwidth_share == pytest.approx(speed.bytes_per_token * speed.decode / 1e6)
        assert speed.peak_bytes > speed.bytes_per_token > surveyed.weight_bytes
    assert model.draft_depth is None


@pytest.mark.parametrize("context", [5, 140])
@pytest.mark.parametrize("model_type", CONFIGS)
def test_cached_values_are_those_that_a_step_sees(model_type, context):
    model = tiny_model(model_type)
    cache = model.make_cache()
    model(random_tokens(context - 1), cache)
    with recording() as calls:
        model(random_tokens(1), cache)
    seen = 0
    for op, args, _, result in calls:
        if op is attend:
            keys = gather_keys(*args[-2:], slice(None))
            seen += sum((part.index >= 0).sum().item() for part in keys) * args[0].shape[-1]
        elif op is index_scores:
            seen += mx.isfinite(result).sum().item() * args[0].shape[-1]
    assert model.config.keys_seen(context).total == seen


def test_quantizing_changes_a_token_s_bytes_and_not_its_weights():
    model = tiny_model("hy_v4")
    dense = survey(model, tune=False)
    nn.quantize(model, 32, 4, class_predicate=lambda path, _: path == "lm_head")
    quantized = survey(model, tune=False)
    assert quantized.weights == dense.weights and quantized.weight_bytes < dense.weight_bytes


@pytest.fixture
def tuned(monkeypatch):
    trial = Outcome("project decode [x]", "outs=4", "outs=2", {"outs=4": 1, "outs=2": 0.8}, {})
    times = [OpTime(op, rows, 4096, 3, 0.5) for op in ("project", "route") for rows in (1, 128)]
    monkeypatch.setattr(tuner, "tune", lambda *_, **__: Tuning([trial], ["late"], times))


def test_tables(folder, capsys, monkeypatch, tuned):
    monkeypatch.setenv("MLX_HYDS_DRAFT", "0")
    assert main(["bench", "--model", folder, "--contexts", "9", "--tokens", "1"]) == 0
    text = capsys.readouterr().out
    for part in ("First token s", "Peak GB", "[x]  outs=2  1.25x", "1 lightest", "none were made"):
        assert part in text


def test_json_with_drafts(folder, capsys, monkeypatch, tuned):
    monkeypatch.setenv("MLX_HYDS_DRAFT", "2")
    model = tiny_model("deepseek_v4", drafter="mtp")
    model.lm_head.weight *= 0  # it says token 0 for ever, and so does its drafter
    model.lm_head.bias = mx.ones(model.config.vocab_size)  # zeros would be garbage
    # Weights that fill Metal's limit, as `--fit` makes them, must not put a warning in the JSON.
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", "4")
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 1})
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: 0)

    monkeypatch.setattr("mlx_hyds.cli.bench.load", lambda path: (model, load(str(path))[1]))
    options = ["--contexts", "9", "--tokens", "4", "--json"]
    assert main(["bench", "--model", folder, *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["version"], report["speeds"][0]["context"]) == (2, 9)
    assert report["races"][0]["winner"] == "outs=2"
    assert report["kernels"][0] == {
        "op": "project", "rows": 1, "context": 4096, "calls": 3, "seconds": 0.5, "predicted": None
    }  # fmt: skip
    assert report["skipped_races"] == ["late"]
    assert min(report["speeds"][0][f"projected_{each}"] for each in ("decode", "prefill")) > 0
    gain = report["drafts"]
    assert (gain["tokens"], gain["acceptance"]) == (16, 1)
    assert gain["tokens_per_pass"] > 2
    assert gain["gain"] == pytest.approx(gain["drafted"] / gain["plain"])
    assert model.draft_depth == 2


def test_a_conversion_ends_with_the_speed_of_a_real_reply(folder, tmp_path, capsys, monkeypatch):
    """Each token that is run takes a quarter of a second."""
    monkeypatch.setenv("MLX_HYDS_DRAFT", "0")
    monkeypatch.setattr(drafts, "TOKENS_AFTER_CONVERSION", 6)
    monkeypatch.setattr("mlx_hyds.cli.convert.tune_folder", lambda folder: True)
    run = count_tokens_run(monkeypatch)
    timed = partial(drafts.time_folder, clock=lambda: sum(run) / 4)
    monkeypatch.setattr("mlx_hyds.cli.convert.time_folder", timed)
    assert main(["convert", "--hf-path", folder, "--mlx-path", str(tmp_path / "out")]) == 0
    assert "short reply: 4.0 tokens/s without drafts\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("limit", "free", "message"),
    [("0.0001", 2**32, "does not fit"), ("4", 1000, "does not fit"), ("4", 2**32, "not timed (K")],
)
def test_timing_neither_swaps_nor_fails(folder, capsys, monkeypatch, limit, free, message):
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", limit)
    monkeypatch.setattr(drafts.psutil, "virtual_memory", lambda: SimpleNamespace(available=free))
    monkeypatch.setattr(drafts, "load", Mock(side_effect=KeyboardInterrupt))
    drafts.time_folder(Path(folder))
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("model_type", CONFIGS)
def test_synthetic_models_run_without_files(model_type, capsys, monkeypatch):
    monkeypatch.setitem(synthetic.CONFIGS, "flash", CONFIGS[model_type])
    assert main(["bench", "--synthetic", "flash", "--contexts", "4", "--no-tune"]) == 0
    text = capsys.readouterr().out
    assert "three layers" in text and "not tuned (--no-tune)" in text
    logits = synthetic.runnable_model("flash")(random_tokens(3))
    assert 0.1 < logits.std() < 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": 0}, "--tokens must be at least 1"),
        ({"contexts": [-5]}, "at least 1 token"),
        ({"contexts": [65536], "tokens": 4}, "allow 65,330"),
    ],
)
def test_bad_sizes_are_refused_before_anything_runs(options, message, monkeypatch):
    model, run = tiny_model("hy_v4"), count_tokens_run(monkeypatch)
    with pytest.raises(InputError, match=message):
        bench(model, None, survey(model, tune=False), **options)
    assert not run
