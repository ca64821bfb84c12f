"""int8 products run only for a model whose predictions this Mac has checked."""

import json
import shutil
import weakref

import mlx.core as mx
import pytest

import mlx_hyds
from devtools.releases import contents, load
from devtools.tiny import random_tokens
from mlx_hyds.cli import main
from mlx_hyds.offload.streaming import kinds_of, stream_experts
from mlx_hyds.ops.runtime import int8 as rounding
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import OPS, recording, usable_gpu
from mlx_hyds.tools import bench, int8_check, tuner
from mlx_hyds.tools.demo import SAMPLES
from mlx_hyds.tools.pull import pull
from mlx_hyds.tuning import int8, timer
from mlx_hyds.tuning.jobs import Pass
from tests.ops.planting import plant

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not usable_gpu().tensor_units, reason="needs tensor units"),
]
SAMPLE = SAMPLES / "deepseek_v4"


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "recipe.toml"
    path.write_text('version = 1\n[[rule]]\ntensors = ["head"]\nbits = 8')
    return path


@pytest.fixture(scope="module")
def folder(recipe):
    """As 0.2.0 made it, with no word of int8 in config.json."""
    mlx_hyds.convert(SAMPLE, folder := recipe.with_name("model"), recipe=recipe, quiet=True)
    config = json.loads((folder / "config.json").read_text())
    del config["int8_prefill"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(autouse=True)
def m5(unchecked_mac, monkeypatch):
    """A Mac on which the experts' int8 kernels are the fastest."""

    def seconds(timer, op):
        launcher = op.choose(op.key(*timer._calls[0].args), "auto")
        return 1 if launcher and launcher.variant.int8 else 2

    for name in OPS.keys() - {"sorted_experts"}:  # compiling all would take long
        monkeypatch.setattr(OPS[name], "key", lambda *args, **kwargs: None)
    monkeypatch.setenv("MLX_HYDS_DRAFT", "0")
    monkeypatch.setattr(tuner, "PASSES", [Pass(20, 20)])
    monkeypatch.setattr(tuner, "SECONDS", 0)  # which int8's trials do not heed
    monkeypatch.setattr(timer, "CACHE_BYTES", 2**16)
    monkeypatch.setattr(timer.Timer, "seconds", seconds)
    monkeypatch.setattr(int8_check, "HELD_OUT_TOKENS", 32)
    monkeypatch.setattr(bench, "measure_bandwidth", lambda clock: 1e6)
    monkeypatch.setattr(bench, "measure_drafts", lambda *args: None)
    return unchecked_mac


def rounds(model, m5):
    before = m5.launches["round_rows"]
    mx.eval(model(random_tokens(20)))
    return m5.launches["round_rows"] > before


def test_a_pull_ends_with_int8_on_here_and_not_on_another_mac(
    recipe, m5, capsys, monkeypatch, tmp_path
):
    folder = pull(str(SAMPLE), recipe=str(recipe), yes=True).folder
    assert "int8 products are on for prompts" in capsys.readouterr().err
    assert rounds(approved := load(folder), m5)
    assert load(shutil.copytree(folder, tmp_path / "moved")).int8

    winners = verdicts.winners()
    monkeypatch.setenv("HOME", str(tmp_path / "another Mac"))
    verdicts.store_winners(winners)  # as after tuning for another model
    assert not rounds(unchecked := load(folder), m5)
    assert unchecked.signer().identity == approved.signer().identity
    assert unchecked.signer().accepts(approved.signer().sign())


def test_bench_turns_it_on_for_an_older_folder_and_writes_nothing_there(folder, capsys):
    def report(*options):
        sizes = "--contexts", "2", "--tokens", "2"
        assert main(["bench", "--model", str(folder), "--json", *sizes, *options]) == 0
        return json.loads(capsys.readouterr().out)

    files, untuned = contents(folder), report("--no-tune")
    assert untuned["int8"] is None and not load(folder).int8
    tuned = report()
    assert tuned["int8"]["on"] and 0 < tuned["int8"]["kl"] < int8_check.MAX_KL
    assert tuned["speeds"][0]["projected_prefill"] > untuned["speeds"][0]["projected_prefill"]
    assert load(folder).int8 and contents(folder) == files


def test_a_fault_that_passes_the_self_check_turns_it_off(folder, m5, capsys, monkeypatch, tmp_path):
    """Both the kernel and its definition keep three levels of an input."""
    monkeypatch.setattr(rounding, "LARGEST_CODE", 1)
    plant(monkeypatch, tmp_path, "int8.h", "127.0f", "1.0f")
    tuner.tune_folder(folder)
    assert "over the limit" in capsys.readouterr().err
    assert int8.winners() and not rounds(load(folder), m5)


def test_a_streamed_model_is_checked_and_freed_and_an_interruption_turns_it_off(
    folder, m5, capsys, monkeypatch
):
    def streamed(folder):
        model = load(folder, lazy=True)
        (kind,) = kinds_of(model.source.weights)
        model.pools = stream_experts(model, model.source, 3 * kind.slot_bytes)
        pools.append(weakref.ref(model.pools[0]))
        m5.launches.clear()
        return model, None

    def interrupt(*args):
        raise KeyboardInterrupt

    pools = []
    monkeypatch.setattr(tuner, "load", streamed)
    tuner.tune_folder(folder)  # for so few slots every chunk is long, and that was not tuned
    assert "none of their kernels ran" in capsys.readouterr().err and not load(folder).int8

    monkeypatch.setattr(tuner, "PASSES", [Pass(20, 20), Pass(128, 128)])
    tuner.tune_folder(folder)
    assert "are on for prompts" in capsys.readouterr().err and m5.launches["round_rows"]
    assert load(folder).int8 and pools[-1]() is None

    monkeypatch.setattr(int8_check, "token_scores", interrupt)
    tuner.tune_folder(folder)
    assert "stay off until they are checked" in capsys.readouterr().err
    assert not load(folder).int8 and pools[-1]() is None


def test_where_it_loses_nothing_is_loaded_and_the_16_bit_winner_runs(folder, monkeypatch):
    def seconds(timer, op):
        launcher = op.choose(op.key(*timer._calls[0].args), "auto")
        return 1 if launcher and launcher.variant.name == "rows=32 tensor_units=False" else 2

    monkeypatch.setattr(timer.Timer, "seconds", seconds)
    monkeypatch.setattr(tuner, "load", lambda folder: pytest.fail("it was loaded"))
    tuner.tune_folder(folder)
    with recording() as calls:
        load(folder)(random_tokens(20))
    op, args, *_ = [call for call in calls if call.op.name == "sorted_experts"][-1]
    assert op.choose(op.key(*args), "auto").variant.name == "rows=32 tensor_units=False"


def test_an_approval_covers_every_trial_of_the_ops_that_won_and_no_other():
    trials = long, short, dense = "experts long", "experts short", "dense long"
    verdicts.store_winners({long: "rows=64 int8=True", dense: "rows=32", "other": "int8=True"})
    assert int8.winners_to_check(trials) == dict.fromkeys([long, short], "rows=64 int8=True")
    int8.approve("model", [dense])
    assert int8.approved("model") and not int8.approved("another model")
    verdicts.store_winners({dense: "rows=32 int8=True"})
    assert not int8.approved("model")
