import json
import math
import re

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_hyds
from devtools.tiny import random_tokens, tiny_model
from mlx_hyds.cli import main
from mlx_hyds.cli.compare import _table
from mlx_hyds.converter.calibrate.text import Encoder
from mlx_hyds.converter.source import open_source
from mlx_hyds.tools import compare as module
from mlx_hyds.tools.compare import Estimate, compare
from tests.converter.calibrate.texts import TEXT, literate_release, whole_model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    (folder / "text").write_text(TEXT, encoding="utf-8")
    for layout in ("fp4", "bf16"):
        literate_release(folder / layout, layout)
        mlx_hyds.convert(folder / layout, folder / f"{layout}-4", quantize=True, quiet=True)
    return folder


@pytest.mark.parametrize("layout", ["fp4", "bf16"])
def test_the_figures_are_those_of_the_whole_models(layout, files, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "LOGIT_ROWS", 50)
    folders = files / layout, files / f"{layout}-4"
    result = compare(*folders, files / "text", context=80, quiet=True)

    ids = Encoder.of(open_source(folders[0]))(TEXT)
    passages = [[0, *ids[start : start + 79]] for start in range(0, len(ids), 79)]
    targets = np.concatenate([passage[1:] for passage in passages])
    positions = np.concatenate([np.arange(len(passage) - 1) for passage in passages])

    def log_probabilities(folder):
        model = whole_model(folder, tmp_path / folder.name)
        logits = np.concatenate([model(mx.array([each]))[0, :-1] for each in passages], dtype=float)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    both = list(map(log_probabilities, folders))
    for scores, first in ((result.all, 0), (result.past_top_k, result.indexer_reach)):
        wanted = positions >= first
        p, q = (each[wanted] for each in both)
        kl = (np.exp(p) * (p - q)).sum(axis=1)
        perplexities = [math.exp(-x[np.arange(len(x)), targets[wanted]].mean()) for x in (p, q)]
        assert scores.predictions == wanted.sum() >= 32
        assert scores.kl.value == pytest.approx(kl.mean(), 1e-3)
        assert scores.kl_median == pytest.approx(np.median(kl), 1e-3)
        assert scores.top1_agreement.value == pytest.approx((p.argmax(1) == q.argmax(1)).mean())
        assert scores.source_perplexity.value == pytest.approx(perplexities[0], 1e-3)
        assert scores.converted_perplexity.value == pytest.approx(perplexities[1], 1e-3)
        assert scores.perplexity_ratio.value == pytest.approx(
            perplexities[1] / perplexities[0], 1e-3
        )


def test_a_lossless_conversion_is_at_no_distance(files, tmp_path, capsys):
    mlx_hyds.convert(files / "fp4", tmp_path / "out", quiet=True)
    command = ["compare", str(files / "fp4"), str(tmp_path / "out"), "--text", str(files / "text")]
    assert main([*command, "--tokens", "70", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["version"], result["all"]["predictions"]) == (1, 70)
    for scores in (result["all"], result["past_top_k"]):
        assert scores["kl"] == {"value": 0, "error": 0}
        assert scores["top1_agreement"] == scores["perplexity_ratio"] == {"value": 1, "error": 0}
    assert main([*command, "--tokens", "70"]) == 0
    assert "100.0% +/- 0.0%" in capsys.readouterr().out


def test_the_table_keeps_a_ruined_models_figures_apart():
    huge = Estimate(1813397.82, 329006.562)
    scores = module.Scores(1, huge, 0, 0, huge, huge, huge, huge)
    table = _table(module.Comparison("a", "b", 64, 27, scores, scores))
    assert re.search(r"source  +(1813397.820 \+/- 329006.562)  +\1\n", table)


def test_a_tied_head_is_the_embedding(files, tmp_path):
    source = literate_release(tmp_path / "source", "bf16", tie_word_embeddings=True)
    tokens = mx.array([[0, *Encoder.of(open_source(source))(TEXT)[:49]]])
    loss = nn.losses.cross_entropy(
        whole_model(source, tmp_path / "out")(tokens)[:, :-1], tokens[:, 1:]
    )
    result = compare(source, tmp_path / "out", files / "text", tokens=49, context=50, quiet=True)
    assert math.log(result.all.source_perplexity.value) == pytest.approx(loss.mean().item(), 1e-4)


@pytest.mark.parametrize("model_type", ["deepseek_v4", "hy_v4"])
def test_the_reach_is_where_the_top_k_first_matters(model_type):
    model, tokens = tiny_model(model_type), random_tokens(40)
    difference = mx.abs(model(tokens) - tiny_model(model_type, index_topk=64)(tokens)).max(axis=-1)
    assert np.flatnonzero(difference[0] > 1e-4)[0] == model.config.indexer_reach


@pytest.mark.parametrize("run", [1, 25])
def test_error_bars_match_the_scatter_even_if_neighbours_are_alike(run):
    rng = np.random.default_rng(0)
    estimates = [Estimate.mean_of(rng.normal(size=4000 // run).repeat(run)) for _ in range(300)]
    scatter = np.std([estimate.value for estimate in estimates])
    assert np.mean([estimate.error for estimate in estimates]) == pytest.approx(scatter, 0.15)


@pytest.mark.parametrize(
    ("converted", "options", "cause"),
    [
        ("bf16", [], "is no conversion of"),
        ("fp4-4", ["--tokens", "30"], "--tokens is 30, and it takes 60"),
        ("fp4-4", ["--tokens", "0"], "--tokens must be"),
        ("fp4-4", ["--context", "20"], "--context must be from 60"),
        ("fp4-4", ["--text", "short"], "short has 5 tokens"),
        ("fp4-4", ["--text", "absent"], "cannot read absent"),
    ],
)
def test_bad_input_gets_one_line(files, converted, options, cause, capsys, monkeypatch):
    monkeypatch.chdir(files)
    (files / "short").write_text("Hello")
    assert main(["compare", "fp4", converted, "--text", "text", *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
