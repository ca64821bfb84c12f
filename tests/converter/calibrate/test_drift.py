from random import Random
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_tokenizer

import mlx_hyds
from mlx_hyds.converter.calibrate import drift
from mlx_hyds.converter.calibrate.calibrate import Calibration
from mlx_hyds.converter.calibrate.default_text import SHARES
from mlx_hyds.converter.calibrate.drift import Drift
from mlx_hyds.converter.source import open_source
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.tools.compare import compare
from mlx_hyds.tools.demo import SAMPLES, TITLES
from training.dialogues import STORY, dialogue

STREAMS, DIMS, HIDDEN = 4, 6, 40
FITTED = 2000
WHOLE = FITTED / (FITTED + drift.RIDGE * HIDDEN)  # what the ridge leaves of a change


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


@pytest.fixture
def unvalidated(monkeypatch):
    """The whole refit is kept. Tests that use this leave their last token to validation."""
    monkeypatch.setattr(drift, "_useful_share", lambda *_: 1)


@pytest.mark.usefixtures("unvalidated")
@pytest.mark.parametrize("tokens", [7, HIDDEN, 300])
def test_the_refit_is_the_ridge_regression_that_brings_all_streams_nearest(tokens, monkeypatch):
    monkeypatch.setattr(drift, "MAX_DRIFT", 1e6)
    monkeypatch.setattr(drift, "MAX_CHANGE", 1e6)
    chance = np.random.default_rng(tokens)
    source, converted = waiting(chance, tokens + 5), waiting(chance, tokens + 5)
    (down, hidden), rows = expert(chance, tokens + 1), np.sort(chance.permutation(tokens + 5)[4:])
    change = Drift(source, converted, [rows[-1]]).refit(down, mx.array(rows), hidden) - down

    rows, hidden = rows[:-1], hidden[:-1]
    post = np.array(converted.streams[0].post[0], np.float64)[rows]
    x = (post[..., None] * np.array(hidden)[:, None]).reshape(-1, HIDDEN)  # a row for each stream
    y = (finished(source) - finished(converted))[rows].reshape(-1, DIMS) - x @ np.array(down).T
    ridge = drift.RIDGE * np.square(x).sum() / tokens * np.eye(HIDDEN)
    np.testing.assert_allclose(change, np.linalg.solve(x.T @ x + ridge, x.T @ y).T, atol=2e-5)


@pytest.mark.usefixtures("unvalidated")
def test_an_attention_sink_teaches_no_more_than_an_ordinary_token():
    def refit(sink):
        chance = np.random.default_rng(0)
        source, converted = waiting(chance, 200), waiting(chance, 200)
        source.routed.total[0] += sink
        down, hidden = expert(chance, 200)
        return Drift(source, converted, [199]).refit(down, mx.arange(200), hidden) - down

    assert mx.linalg.norm(refit(1e4) - refit(0)) < 0.25 * mx.linalg.norm(refit(0))


def test_the_expert_that_writes_a_massive_activation_learns_its_size():
    chance = np.random.default_rng(3)
    source, (down, hidden) = waiting(chance, 400), expert(chance, 400)
    converted = SimpleNamespace(
        streams=source.streams, routed=SimpleNamespace(**vars(source.routed))
    )
    sinks = mx.array([0, 300])  # each passage has one
    hidden[sinks, 0] = 1e4
    source.routed.total = source.routed.total + hidden @ down.T
    hidden[sinks, 0] = 0.95e4  # as its rounded gate and up give it
    new = Drift(source, converted, [300]).refit(down, mx.arange(400), hidden)
    np.testing.assert_allclose(new[:, 0], down[:, 0] / 0.95, rtol=0.005)


@pytest.mark.usefixtures("unvalidated")
def test_an_expert_that_is_barely_heard_is_not_made_to_shout():
    chance = np.random.default_rng(2)
    both = Drift(waiting(chance, 50), waiting(chance, 50), [49])
    down, hidden = expert(chance, 50)
    refits = (both.refit(down, mx.arange(50), hidden * 0.5**n) for n in range(20))
    changes = [(mx.linalg.norm(new - down) / mx.linalg.norm(down)).item() for new in refits]
    assert 0.2 < max(changes) <= drift.MAX_CHANGE and changes[-1] < 1e-4


@pytest.mark.parametrize("silent", ["hidden", "post"])
def test_an_expert_that_cannot_be_heard_stays_as_it_is(silent):
    chance = np.random.default_rng(1)
    given = {"post": np.zeros((1, 50, STREAMS))} if silent == "post" else {}
    both, (down, hidden) = (
        Drift(waiting(chance, 50), waiting(chance, 50, **given), [40]),
        expert(chance, 50),
    )
    assert mx.array_equal(both.refit(down, mx.arange(50), hidden * (silent != "hidden")), down)


def refit_where_texts_want(wants, seed=0, tokens=slice(None)):
    """The multiple of one change that a refit makes, if the tokens of each text want another.

    The first text is fitted. Also returns each other text's squared drift, after over before.
    """
    chance, sizes = np.random.default_rng(seed), [FITTED] + [100] * (len(wants) - 1)
    source, (down, hidden) = waiting(chance, sum(sizes)), expert(chance, sum(sizes))
    converted = SimpleNamespace(
        streams=source.streams, routed=SimpleNamespace(**vars(source.routed))
    )
    change = mx.array(0.1 * chance.normal(size=down.shape))
    wanted = mx.array(np.repeat(wants, sizes), mx.float32)[:, None] * hidden @ change.T
    source.routed.total = source.routed.total + hidden @ down.T + wanted
    starts = np.cumsum(sizes)[:-1].tolist()
    both = Drift(source, converted, starts)
    made = both.refit(down, mx.arange(sum(sizes))[tokens], hidden[tokens]) - down
    after, before = (mx.split(x, starts)[1:] for x in (wanted - hidden @ made.T, wanted))
    left = [
        (a.square().sum() / b.square().sum()).item() for a, b in zip(after, before, strict=True)
    ]
    return ((made * change).sum() / change.square().sum()).item(), left


@pytest.mark.parametrize(
    ("wants", "kept"),
    [
        ([1, 1, 1], WHOLE),
        ([1, 2], WHOLE),
        ([1, 1, 0.3, 1], 0.3),
        ([1, 1, -0.1, 1], 0),
        ([1, -1], 0),
    ],
)
def test_a_refit_is_kept_as_far_as_every_validation_text_wants_it(wants, kept):
    assert refit_where_texts_want(wants)[0] == pytest.approx(kept, abs=0.02)


@pytest.mark.parametrize("seed", range(10))
def test_no_validation_text_drifts_further_for_a_refit(seed):
    wants = np.random.default_rng(seed).uniform(-0.3, 1.5, 4)
    assert max(refit_where_texts_want(wants, seed)[1]) <= 1 + 1e-5


@pytest.mark.parametrize(
    "tokens", [slice(FITTED), slice(FITTED, None)], ids=["fitted", "validating"]
)
def test_an_expert_is_not_refitted_from_tokens_of_one_sort(tokens):
    assert refit_where_texts_want([1, 1], tokens=tokens)[0] == 0


def test_a_file_is_fitted_whole_and_validated_on_each_kind_of_the_default_text(tmp_path):
    (tmp_path / "text").write_text(STORY.format("fox"))
    source = open_source(SAMPLES / "hy_v4")
    alone, refitting = (Calibration(source, tmp_path / "text", refits) for refits in (False, True))
    own, *kinds = refitting.passages
    assert [own] == alone.passages and len(set(map(tuple, kinds))) == len(SHARES)
    assert refitting.validation == np.cumsum(list(map(len, refitting.passages)))[:-1].tolist()


def test_the_end_of_the_default_text_validates():
    calibration = Calibration(open_source(SAMPLES / "hy_v4"), None, refits=True)
    assert calibration.validation == [sum(map(len, calibration.passages)) * 7 // 8]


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
    monkeypatch.setattr(drift, "_useful_share", lambda *_: 1)
    unvalidated = kl("unvalidated", "seen")
    monkeypatch.setattr(Drift, "refit", lambda self, down, tokens, hidden: down)
    unfitted = kl("unfitted", "seen")
    assert unvalidated < 0.7 * unfitted
    assert unvalidated < refitted < unfitted  # the rest of the gain is at other kinds' expense
    assert kl("from saved statistics", "refitted") < 1.5 * unfitted


def test_a_text_file_takes_memory_by_its_tokens_and_not_its_characters(tmp_path):
    (tmp_path / "text").write_text(text := STORY.format("fox") * 20)
    source = open_source(SAMPLES / "hy_v4")
    calibration = Calibration(source, tmp_path / "text")
    assert calibration.tokens == sum(map(len, calibration.passages)) < len(text) / 2
