from random import Random
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_tokenizer

import mlx_hyds
from mlx_hyds.converter.calibrate import drift
from mlx_hyds.converter.calibrate.calibrate import Calibration
from mlx_hyds.converter.calibrate.drift import Drift
from mlx_hyds.converter.source import open_source
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.tools.compare import compare
from mlx_hyds.tools.demo import SAMPLES, TITLES
from training.dialogues import STORY, dialogue

STREAMS, DIMS, HIDDEN = 4, 6, 40


def waiting(chance, tokens, **given):
    """One passage with random streams, and the sum of the experts that ran before this one."""
    parts = {
        "values": chance.normal(size=(1, tokens, STREAMS, DIMS)),
        "post": chance.uniform(0, 2, (1, tokens, STREAMS)),
        "comb": chance.uniform(0, 0.5, (1, tokens, STREAMS, STREAMS)),
        "branch": np.zeros((1, tokens, DIMS)),
    }
    streams = Streams(**{name: mx.array(x) for name, x in (parts | given).items()})
    total = mx.array(chance.normal(size=(tokens, DIMS)))
    return SimpleNamespace(streams=[streams], routed=SimpleNamespace(total=total))


def finished(run):
    return np.array(run.streams[0].add(run.routed.total[None]).merged()[0], np.float64)


def expert(chance, tokens):
    return (mx.array(chance.normal(size=(rows, HIDDEN))) for rows in (DIMS, tokens))


@pytest.mark.parametrize("tokens", [7, HIDDEN, 300])
def test_the_refit_is_the_ridge_regression_that_brings_all_streams_nearest(tokens, monkeypatch):
    monkeypatch.setattr(drift, "MAX_DRIFT", 1e6)
    chance = np.random.default_rng(tokens)
    source, converted = waiting(chance, tokens + 5), waiting(chance, tokens + 5)
    (down, hidden), rows = expert(chance, tokens), chance.permutation(tokens + 5)[:tokens]
    change = Drift(source, converted).refit(down, mx.array(rows), hidden) - down

    post = np.array(converted.streams[0].post[0], np.float64)[rows]
    x = (post[..., None] * np.array(hidden)[:, None]).reshape(-1, HIDDEN)  # a row for each stream
    y = (finished(source) - finished(converted))[rows].reshape(-1, DIMS) - x @ np.array(down).T
    ridge = drift.RIDGE * np.square(x).sum() / tokens * np.eye(HIDDEN)
    np.testing.assert_allclose(change, np.linalg.solve(x.T @ x + ridge, x.T @ y).T, atol=2e-5)


def test_an_attention_sink_teaches_no_more_than_an_ordinary_token():
    def refit(sink):
        chance = np.random.default_rng(0)
        source, converted = waiting(chance, 200), waiting(chance, 200)
        source.routed.total[0] += sink
        down, hidden = expert(chance, 200)
        return Drift(source, converted).refit(down, mx.arange(200), hidden) - down

    assert mx.linalg.norm(refit(1e4) - refit(0)) < 0.25 * mx.linalg.norm(refit(0))


def test_the_expert_that_writes_a_massive_activation_learns_its_size():
    chance = np.random.default_rng(3)
    source, (down, hidden) = waiting(chance, 400), expert(chance, 400)
    converted = SimpleNamespace(
        streams=source.streams, routed=SimpleNamespace(**vars(source.routed))
    )
    hidden[0, 0] = 1e4
    source.routed.total = source.routed.total + hidden @ down.T
    hidden[0, 0] = 0.95e4  # as its rounded gate and up give it
    new = Drift(source, converted).refit(down, mx.arange(400), hidden)
    np.testing.assert_allclose(new[:, 0], down[:, 0] / 0.95, rtol=0.005)


def test_an_expert_that_is_barely_heard_is_not_made_to_shout():
    chance = np.random.default_rng(2)
    both, (down, hidden) = Drift(waiting(chance, 50), waiting(chance, 50)), expert(chance, 50)
    refits = (both.refit(down, mx.arange(50), hidden * 0.5**n) for n in range(20))
    changes = [(mx.linalg.norm(new - down) / mx.linalg.norm(down)).item() for new in refits]
    assert 0.2 < max(changes) <= drift.MAX_CHANGE and changes[-1] < 1e-4


@pytest.mark.parametrize("silent", ["hidden", "post"])
def test_an_expert_that_cannot_be_heard_stays_as_it_is(silent):
    chance = np.random.default_rng(1)
    given = {"post": np.zeros((1, 50, STREAMS))} if silent == "post" else {}
    both, (down, hidden) = (
        Drift(waiting(chance, 50), waiting(chance, 50, **given)),
        expert(chance, 50),
    )
    assert mx.array_equal(both.refit(down, mx.arange(50), hidden * (silent != "hidden")), down)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TITLES)
def test_it_cuts_the_kl_of_a_trained_model_on_other_text(model_type, tmp_path, monkeypatch):
    sample, recipe = SAMPLES / model_type, tmp_path / "recipe.toml"
    recipe.write_text('version = 1\nrule = [{tensors = ["experts"], mode = "trellis", bits = 2}]')
    render = load_tokenizer(sample).apply_chat_template
    for name, chance in {"seen": Random(0), "other": Random(1)}.items():
        chats = (dialogue(chance, 3) for _ in range(12))
        text = "".join(render(chat.messages, tokenize=False, **chat.options) for chat in chats)
        (tmp_path / name).write_text(text, encoding="utf-8")

    def kl(name, calibration):
        out = tmp_path / name
        mlx_hyds.convert(sample, out, recipe=recipe, calibration=tmp_path / calibration, quiet=True)
        return compare(sample, out, tmp_path / "other", context=256, quiet=True).all.kl.value

    refitted = kl("refitted", "seen")
    monkeypatch.setattr(Drift, "refit", lambda self, down, tokens, hidden: down)
    unfitted = kl("unfitted", "seen")
    assert refitted < 0.7 * unfitted
    assert kl("from saved statistics", "refitted") < 1.5 * unfitted


def test_a_text_file_takes_memory_by_its_tokens_and_not_its_characters(tmp_path):
    (tmp_path / "text").write_text(text := STORY.format("fox") * 20)
    source = open_source(SAMPLES / "hy_v4")
    calibration = Calibration(source, tmp_path / "text")
    assert calibration.tokens == sum(map(len, calibration.passages)) < len(text) / 2
