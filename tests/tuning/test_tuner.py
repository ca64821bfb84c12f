"""The tuner, on a clock that the tests control."""

import io
import itertools
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from devtools.tiny import tiny_model
from mlx_hyds import settings
from mlx_hyds.checkpoint.formats import MXFP4
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import KernelWarning, forget_verdicts, recording
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.tools import tuner
from mlx_hyds.tools.synthetic import synthetic_model
from mlx_hyds.tuning import jobs, timer, trials
from mlx_hyds.tuning.jobs import Job, Pass, find_jobs
from mlx_hyds.tuning.trials import Tuning
from tests.ops.layers import feed_forward
from tests.ops.toy import toy_op

ONE_ROW, VERIFY, CHUNK = Pass(1, 64), Pass(4, 64), Pass(32, 64)


@pytest.fixture(autouse=True)
def short_chains(monkeypatch):
    monkeypatch.setattr(timer, "CACHE_BYTES", 2**16)
    monkeypatch.setattr(timer, "DECODE_CALLS", 2)
    monkeypatch.setattr(trials, "ROUNDS", 3)
    monkeypatch.setattr(timer, "ROUNDS", 1)


@pytest.fixture
def toy(unchecked_mac):
    with toy_op() as made:
        yield made


@pytest.fixture
def tune(toy, monkeypatch):
    """Tunes the toy op on a GPU where a call takes `cost(variant, rows)`, and a wait a second."""
    now, evaluate = [0.0], mx.eval

    def run(cost):
        def timed(*arrays):
            now[0] += 1 + sum(cost(*call) for call in toy.log)
            toy.log.clear()
            evaluate(*arrays)

        def job(each):
            x = Draw().normal([1, each.rows, 4])
            return Job(toy.op, toy.op.key(x), each.rows, [Example(x)], Counter({each: 10}))

        with monkeypatch.context() as patch:
            patch.setattr(mx, "eval", timed)
            patch.setattr(tuner, "find_jobs", lambda *_: [*map(job, (ONE_ROW, VERIFY, CHUNK))])
            return tuner.tune(tiny_model("hy_v4", num_hidden_layers=1), clock=lambda: now[0])

    monkeypatch.setattr(tuner, "SECONDS", 10**6)
    return run


def faster(variant, factor, rows=None):
    return lambda name, count: factor if name == variant and rows in (None, count) else 1.0


@pytest.mark.parametrize(("factor", "runs"), [(0.96, "units"), (0.94, "narrow")])
def test_a_candidate_must_win_by_five_percent(toy, tune, factor, runs):
    tuning = tune(faster("narrow", factor))
    assert tuning.trials[0].times["tile=narrow"] == pytest.approx(factor)
    each = factor if runs == "narrow" else 1
    assert [time.seconds for time in tuning.times] == pytest.approx([10 * each] * 3)
    forget_verdicts()
    assert toy.runs() == runs


def test_a_candidate_that_was_only_lucky_once_does_not_win(toy, tune, monkeypatch):
    best_times = trials._best_times

    def disturbed(job, variants, clock):
        times = best_times(job, variants, clock)
        return times | {"tile=narrow": 0.5} if len(variants) > 2 else times

    monkeypatch.setattr(trials, "_best_times", disturbed)
    assert all(each.winner == each.default for each in tune(faster("narrow", 1.2)).trials)


def test_decode_and_prefill_have_winners_of_their_own(toy, tune):
    tune(faster("plain", 0.5, CHUNK.rows))
    assert (toy.runs(1), toy.runs(32)) == ("units", "plain")


def test_one_row_and_a_verify_share_a_winner(toy, tune):
    costs = {("wide", 1): 0.5, ("wide", 4): 2, ("narrow", 1): 1.1, ("narrow", 4): 0.6}
    tune(lambda *call: costs.get(call, 1))
    assert toy.runs(1) == toy.runs(4) == "narrow"


def test_a_candidate_whose_rows_depend_on_their_neighbours_only_prefills(toy, tune):
    toy.uneven = ["narrow"]
    decode = next(x for x in tune(faster("narrow", 0.1)).trials if x.name == "doubled decode")
    assert "other bits" in decode.barred["tile=narrow"]
    assert (toy.runs(1), toy.runs(32)) == ("units", "narrow")


def test_a_wrong_candidate_cannot_win_and_a_missing_default_is_passed_over(toy, tune):
    toy.break_down("units", "narrow")
    with pytest.warns(KernelWarning):
        tuning = tune(faster("narrow", 0.1))
    assert {(each.default, each.winner) for each in tuning.trials} == {("tile=wide",) * 2}
    assert verdicts.winners() == {}


@pytest.mark.parametrize("unchecked", ["units", "narrow"], ids=["the default", "the old winner"])
def test_a_trial_with_a_variant_that_could_not_be_checked_changes_nothing(toy, tune, unchecked):
    verdicts.store_winners(before := {"doubled decode": "tile=narrow"})
    toy.raise_in(unchecked, "Unable to reach MTLCompilerService")
    with pytest.warns(KernelWarning):
        assert all(each.void for each in tune(faster("plain", 0.5)).trials)
    assert verdicts.winners() == before


def test_a_new_trial_overturns_its_old_winner_and_no_other(toy, tune):
    verdicts.store_winners({"doubled decode": "plain MLX", "another model's": "tile=wide"})
    tune(faster("units", 1))
    assert verdicts.winners() == {"another model's": "tile=wide"}


def test_trials_for_which_no_time_is_left_keep_their_winners(toy, tune, monkeypatch):
    monkeypatch.setattr(tuner, "SECONDS", 0)
    verdicts.store_winners(before := {"doubled decode": "plain MLX"})
    assert tune(faster("narrow", 0.1)).skipped == ["doubled decode", "doubled prefill"]
    assert verdicts.winners() == before


def test_the_time_for_trials_starts_once_the_defaults_are_timed(tune, monkeypatch):
    monkeypatch.setattr(tuner, "SECONDS", 2)
    assert len(tune(faster("narrow", 1)).trials) == 1


@pytest.mark.parametrize(("gigabytes", "chunk"), [(48, 2048), (120, 8192)])
def test_the_largest_chunk_that_memory_allows_is_tuned(monkeypatch, gigabytes, chunk):
    monkeypatch.setattr(settings, "memory_limit", lambda: gigabytes * 10**9)
    passes = tuner.passes_for(synthetic_model("flash").config)
    assert max(each.rows for each in passes) == chunk


def test_each_call_of_a_chain_has_its_own_weights_and_reads_the_last_result():
    def address(array):
        return np.asarray(array).ctypes.data

    mlp, x = feed_forward(Draw(), 64, 32, [MXFP4] * 3, 1.0, 4), Draw().normal([1, 1, 64])
    large, seen = mx.ones(2**16) + 1, []

    def run(x, mlp, large):
        seen.append((x, mlp.up_proj.weight, large))
        return mx.sin(x)

    mx.eval(mlp, large)
    timer.Timer(Job(None, (), 1, [Example(x, mlp, large)]), itertools.count().__next__).seconds(run)
    assert all(mx.array_equal(a, x) and mx.array_equal(b, mlp.up_proj.weight) for a, b, _ in seen)
    assert len({address(mlp.up_proj.weight), *(address(weight) for _, weight, _ in seen)}) == 3
    assert {address(array) for *_, array in seen} == {address(large)}

    def links(argument):
        graph = io.StringIO()
        mx.export_to_dot(graph, timer._after([mx.sin(x)], argument))
        return graph.getvalue()

    assert "Sin" in links(x.astype(mx.bfloat16))


def test_jobs_come_from_one_layer_of_each_kind_and_count_for_all(monkeypatch):
    monkeypatch.setattr(jobs, "DECODE_STEPS", 2)
    model = tiny_model("deepseek_v4", num_hidden_layers=5, compress_ratios=[0, 4, 4, 128, 4])
    layers, passes = model.layers, [Pass(1, 256), Pass(1, 1024), Pass(32, 256)]
    for spare in (2, 4):  # reading these would spread NaN
        layers[spare].attn_norm.weight *= mx.nan
    found = find_jobs(model, passes)
    assert model.layers is layers and model.draft_depth is None
    for job in found:
        assert timer.Timer(job, itertools.count().__next__).seconds(job.op) > 0
        assert len(job.calls) == (2 if job.rows == 1 else 1)
        assert not any(mx.isnan(x).any() for x in job.calls[0].args[:1] if isinstance(x, mx.array))

    cache = model.new_cache()
    model.forward(jobs._step(Pass(255, 255), mx.zeros((1, 255), mx.uint32), cache.store))
    with recording() as calls:
        model.forward(jobs._step(passes[0], mx.zeros((1, 1), mx.uint32), cache.store))
    expected = Counter(op for op, args, kwargs, _ in calls if op.key(*args, **kwargs) is not None)
    assert sum((Counter({job.op: job.counts[passes[0]]}) for job in found), Counter()) == expected


def test_no_real_kernel_s_default_depends_on_its_neighbours(unchecked_mac, monkeypatch):
    monkeypatch.setattr(tuner, "PASSES", [Pass(1, 64), Pass(4, 64)])
    monkeypatch.setattr(tuner, "SECONDS", 10**6)
    monkeypatch.setattr(trials, "ROUNDS", 1)
    monkeypatch.setattr(jobs, "DECODE_STEPS", 1)
    monkeypatch.setattr(tuner, "find_jobs", lambda *args: keep(find_jobs(*args)))

    def keep(found):
        assert all(trials._rounds_rows_alike(job) for job in found if job.rows > 1)
        return [job for job in found if job.op.name in ("attend", "hyper_connect")]

    tuning = tuner.tune(tiny_model("hy_v4", num_hidden_layers=1), clock=itertools.count().__next__)
    assert sorted(outcome.name.split()[0] for outcome in tuning.trials) == [
        "attend",
        "hyper_connect",
    ]
    assert all(len(x.times) > 1 and x.winner == x.default for x in tuning.trials)
    assert {(time.op, time.calls) for time in tuning.times} == {("attend", 1), ("hyper_connect", 3)}


@pytest.mark.parametrize("error", [RuntimeError("no memory"), KeyboardInterrupt()])
def test_tuning_never_fails_a_conversion(unchecked_mac, monkeypatch, capsys, error):
    monkeypatch.setattr(tuner, "load_lazily", lambda _: (_ for _ in ()).throw(error))
    assert not tuner.tune_folder("somewhere")
    assert "the model is ready" in capsys.readouterr().err


def test_a_tuned_conversion_says_so(unchecked_mac, monkeypatch, capsys):
    monkeypatch.setattr(tuner, "load_lazily", lambda _: None)
    monkeypatch.setattr(tuner, "tune", lambda _: Tuning([], ["late"], []))
    assert tuner.tune_folder("somewhere")
    assert "0 of 0 trials, and 1 lighter" in capsys.readouterr().err


def test_without_metal_nothing_is_loaded_or_said(capsys):
    assert not tuner.tune_folder("nowhere")
    assert not capsys.readouterr().err
