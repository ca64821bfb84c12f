import mlx.core as mx
import pytest

import mlx_hyds
from devtools.drafting import DRAFTERS, drafting_model, prefilled
from devtools.graphcount.ours import hollow_conversion
from devtools.releases import load, small_release, sparse_release
from devtools.tiny import random_tokens, tiny_model
from mlx_hyds.cli import main
from mlx_hyds.draft.policy import DraftPlan, DraftSource, RoundPlan
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import OPS, KernelWarning, forget_verdicts, plain, recording
from mlx_hyds.settings import MAX_DRAFTS
from mlx_hyds.tools import doctor
from mlx_hyds.tools.synthetic import CONFIGS, synthetic_model
from mlx_hyds.tuning.self_check import keys_of, launchers_of
from tests.ops.planting import plant

ONE_LAYER = {"num_hidden_layers": 1, "indexer_types": ["full"]}

UNUSED = {"add_lora", "attend_project", "multiply_chunk", "trellis_search"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("doctor")
    layers = {"num_hidden_layers": 1, "compress_ratios": [4], "num_hash_layers": 0}
    mlx_hyds.convert(small_release(root / "release", "fp4", **layers), root / "small", quiet=True)
    return root / "small"


def digests(model):
    return {launcher.digest for _, launcher in launchers_of(model)}


@pytest.mark.slow
def test_loading_checks_all_that_generating_needs(unchecked_mac, folder, monkeypatch, capsys):
    monkeypatch.setenv("MLX_HYDS_DRAFT", "0")
    model = load(folder)
    stored = {path.name: path.read_text() for path in verdicts.folder().iterdir()}
    assert set(stored.values()) == {verdicts.PASSED}
    assert {name.partition("-")[0] for name in stored} == {"pipeline", *OPS} - UNUSED
    assert "checking" in capsys.readouterr().err

    cache = model.make_cache()
    for length in (40, 1, 3, 7):
        mx.eval(model(random_tokens(length), cache))
    new = {path.name for path in verdicts.folder().iterdir()} - set(stored)
    assert all(name.startswith("pipeline") for name in new)

    forget_verdicts()
    before = len(unchecked_mac.log)
    load(folder)
    assert len(unchecked_mac.log) == before
    assert not capsys.readouterr().err


@pytest.mark.slow
def test_doctor_names_a_bad_kernel_and_loading_avoids_it(
    unchecked_mac, folder, monkeypatch, tmp_path, capsys
):
    plant(monkeypatch, tmp_path, "route.metal", "my_score * SCALE", "my_score")
    assert main(["doctor", "--model", str(folder)]) == 1
    lines = capsys.readouterr().out.splitlines()
    (failed,) = [n for n, line in enumerate(lines) if line.startswith("FAIL")]
    assert "small route: 1 of 1 failed" in lines[failed]
    assert "plain MLX runs instead" in lines[failed + 1]
    passed = OPS.keys() - {"route", *UNUSED} | {"multiply_chunk"}  # it runs only as a winner
    assert sum(line.endswith(" passed") for line in lines) == len(passed)

    with pytest.warns(KernelWarning, match="route"):
        model = load(folder)
    unchecked_mac.launches.clear()
    mx.eval(model(random_tokens(3)))
    assert unchecked_mac.launches["project"] and not unchecked_mac.launches["route"]


@pytest.mark.parametrize(
    ("name", "release"), [("flash", "flash-0731"), ("pro", "pro-0813"), ("hy4", "hy4-fp8")]
)
def test_synthetic_models_have_the_kernels_of_the_releases(name, release, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", "4096")
    targets = {} if name == "hy4" else {"dspark_target_layer_ids": [2, 3, 4]}
    source = sparse_release(tmp_path / "release", release, num_hidden_layers=5, **targets)
    hollow_conversion(source, "lossless", tmp_path / "mlx")
    with plain():
        real = load(tmp_path / "mlx", lazy=True)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    assert digests(synthetic_model(name, drafts=True)) == digests(real)
    assert mx.get_peak_memory() - before < 2**24  # no weight was read or made


@pytest.mark.parametrize(("model_type", "kind"), DRAFTERS)
def test_the_check_at_load_foresees_the_drafters_kernels(model_type, kind):
    model = drafting_model(model_type, kind)
    cache, token = prefilled(model, list(range(20)))[0], mx.array([[5]], mx.uint32)
    with recording() as calls:
        for depth in range(1, model.drafter.deepest(MAX_DRAFTS) + 1):
            plan = RoundPlan([DraftPlan(DraftSource.DRAFTER, depth)])
            model.drafting.draft(model, cache, token, plan)
    used = {(op, key) for op, args, kwargs, _ in calls if (key := op.key(*args, **kwargs))}
    assert used <= set(keys_of(model))
    model.draft_depth = 0
    assert not used <= set(keys_of(model))


@pytest.mark.slow
def test_without_a_model_all_three_releases_are_checked(unchecked_mac, monkeypatch, capsys):
    monkeypatch.setattr(
        doctor,
        "launchers_of",
        lambda model: [pair for pair in launchers_of(model) if pair[0].name == "route"],
    )
    monkeypatch.setattr(doctor, "runnable_model", lambda _: tiny_model("hy_v4", **ONE_LAYER))
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "hook: active" in output and "ok   tracing: " in output
    assert all(f"ok   {name} route: " in output for name in CONFIGS)


def test_advice_on_the_hook(monkeypatch, capsys):
    monkeypatch.setattr(mx.metal, "is_available", lambda: False)
    monkeypatch.setattr(doctor, "hook_active", lambda: False)
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "chflags nohidden" in output and "every op runs in plain MLX" in output
    monkeypatch.setenv("MLX_HYDS", "off")
    assert main(["doctor"]) == 1
    assert "turned off by MLX_HYDS=off" in capsys.readouterr().out
