import json
import os
import random
import re
import signal
import subprocess
import sys
import time

import mlx.core as mx
import numpy as np
import pytest

import mlx_hyds
from devtools.hub_server import REPO, serve
from devtools.releases import contents, load, read_checkpoint
from devtools.tiny import random_tokens, relative_error
from mlx_hyds.converter import convert, slices
from mlx_hyds.converter.calibrate import calibrate, divergence, experts, one_pass
from mlx_hyds.converter.calibrate.default_text import HELD_OUT_KINDS
from mlx_hyds.converter.output import JOURNAL, Output
from mlx_hyds.converter.source import open_source
from mlx_hyds.tuning.trellis import TrellisCheck
from tests.converter.calibrate.texts import TEXT, literate_release, whole_model

RECIPE = """version = 1
rule = [
    {tensors = ["attention", "head"], bits = 4},
    {tensors = ["embedding"], bits = 6},
    {tensors = ["experts", "drafter_experts"], mode = "trellis", bits = 3},
    {tensors = ["expert_gate_up"], mode = "trellis", bits = 2},
]
"""
HEAD_AND_EXPERTS = """version = 1
rule = [{tensors = ["head"], bits = 6}, {tensors = ["experts"], mode = "mxfp4"}]
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A source, the options to convert it with, and the folder that they give."""
    folder = tmp_path_factory.mktemp("job")
    source = literate_release(
        folder / "source", "bf16", drafter="mtp", num_hidden_layers=2, n_routed_experts=4
    )
    (folder / "recipe.toml").write_text(RECIPE)
    (folder / "text").write_text(TEXT[:96], encoding="utf-8")
    options = {"recipe": str(folder / "recipe.toml"), "calibration": str(folder / "text")}
    mlx_hyds.convert(source, folder / "out", quiet=True, **options)
    return source, options | {"quiet": True}, folder / "out"


def weights_of(folder):
    return {name: data for name, data in contents(folder).items() if name != "README.md"}


def assert_every_row_is_in_place(plan, source, folder):
    ours, original = open_source(folder), open_source(source)
    for name, weight in plan.weights.items():
        new, old = (each.checkpoint.read(each.weights[name]).values() for each in (ours, original))
        if plan.quantizes(weight):
            errors = mx.linalg.norm(new - old, axis=-1) / mx.linalg.norm(old, axis=-1)
            assert errors.max() < 0.9, name  # a row that is lost has 1, and a misplaced one 1.4
        else:
            assert mx.array_equal(new, old), name
    written = read_checkpoint(folder)[1]
    for name in filter(re.compile(r".*up_proj\.channel_scales").match, written):
        assert mx.array_equal(written[name], written[name.replace("up_proj", "gate_proj")])


def test_the_card_has_the_losses_and_kl_of_the_whole_models(job, tmp_path):
    source, _, out = job
    tokens = mx.array([calibrate.Calibration(open_source(source), None).held_out])
    pair = whole_model(source, tmp_path / "a"), whole_model(out, tmp_path / "b")
    p, q = (np.array(model(tokens)[0, :-1], np.float64) for model in pair)
    p, q = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (p, q))
    losses = [-x[np.arange(len(x)), np.array(tokens[0, 1:])].mean() for x in (p, q)]
    said = re.search("the loss is.*", (out / "README.md").read_text())[0]
    expected = [*losses, (np.exp(p) * (p - q)).sum(-1).mean()]
    assert list(map(float, re.findall(r"\d+\.\d+", said))) == pytest.approx(expected, abs=6e-4)
    assert 0.001 < expected[2] < 0.5
    by_kind = re.findall(r"- (.+): .* \(KL (.+);", (out / "README.md").read_text())
    kls = (np.exp(p) * (p - q)).sum(-1).reshape(len(HELD_OUT_KINDS), -1).mean(1)
    assert {kind: float(kl) for kind, kl in by_kind} == pytest.approx(
        dict(zip(HELD_OUT_KINDS, kls, strict=True)), abs=1e-3
    )

    config = json.loads((out / "config.json").read_text())
    assert config["trellis_version"] == 1 and "switch_mlp" not in json.dumps(config)
    assert "Only mlx_hyds reads" in (out / "README.md").read_text()
    assert mx.isfinite(load(out)(tokens[:, :3])).all()


@pytest.mark.parametrize(
    ("kl", "losses", "warning"),
    [
        (0.3, (1.5, 1.8), None),
        (0.0, (11.0, 11.0), "the source itself"),
        (0.0, (np.nan, 1.5), "the source itself"),
        (1.5, (1.5, 3.0), "this conversion has lost"),
        (np.nan, (1.5, np.nan), "this conversion has lost"),
    ],
)
def test_an_absurd_loss_or_kl_gets_a_warning(kl, losses, warning):
    said = divergence.verdict(np.tile(np.array([kl, 1, *losses])[:, None], 6), 129_280)
    assert f"WARNING: {warning}" in said if warning else "WARNING" not in said


def test_the_verdict_puts_each_kind_of_text_into_words():
    kls, agreements = [0, 0.05, 0.09, 0.3, 0.5, 2], [1, 0.9, 0.8, 0.7, 0.6, 0.25]
    scores = np.repeat([kls, agreements, [2] * 6, [2] * 6], 10, axis=1)
    assert divergence.verdict(scores, 129_280).splitlines()[2:] == [
        "- English: hardly changed (KL 0.000; the same top token 100% of the time)",
        "- Code: slightly changed (KL 0.050; the same top token 90% of the time)",
        "- Agent work: slightly changed (KL 0.090; the same top token 80% of the time)",
        "- Mathematics: noticeably changed (KL 0.300; the same top token 70% of the time)",
        "- Chinese: much changed (KL 0.500; the same top token 60% of the time)",
        "- Other languages: much changed (KL 2.000; the same top token 25% of the time)",
    ]


def test_the_hub_sends_the_release_once_and_batches_of_any_size_are_written_in_place(
    job, tmp_path, monkeypatch
):
    source, options, _ = job
    for module in (one_pass, experts):
        monkeypatch.setattr(module, "BATCH_WEIGHTS", 3 * 64 * 32)
    with serve(source, tmp_path / "cache", monkeypatch) as hub:
        plan = mlx_hyds.convert(REPO, tmp_path / "out", **options)
    assert hub.shard_bytes <= 1.1 * sum(f.stat().st_size for f in source.glob("*.safetensors"))
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    assert_every_row_is_in_place(plan, source, tmp_path / "out")


def test_memory_is_flat_in_experts_and_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(one_pass, "READ_AHEAD_BYTES", 0)
    monkeypatch.setattr(experts, "BATCH_WEIGHTS", 512 * 64)
    (tmp_path / "text").write_text(TEXT[:8])
    (tmp_path / "recipe").write_text(HEAD_AND_EXPERTS)

    def peak(count, layers):
        sizes = {"n_routed_experts": count, "num_hidden_layers": layers}
        sizes |= {"indexer_types": ["full"] * layers, "moe_intermediate_size": 512}
        source = literate_release(tmp_path / str(count), "bf16", **sizes)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        options = {"recipe": tmp_path / "recipe", "calibration": tmp_path / "text", "quiet": True}
        mlx_hyds.convert(source, tmp_path / f"out{count}", **options)
        return mx.get_peak_memory() - before

    one_expert = 3 * 512 * 64 * 4
    assert peak(8, 3) < peak(2, 2) + 2 * one_expert


# Each line of standard input forks a conversion, so that Python and MLX are imported only once.
FORKING = """
import json, os, sys
import mlx_hyds.converter.convert as converter
from mlx_hyds.converter.calibrate import calibrate
from mlx_hyds.converter.calibrate import one_pass

one_pass.SAVE_SECONDS, calibrate.HELD_OUT_TOKENS = 0, {held_out}
for line in sys.stdin:
    if (child := os.fork()) == 0:
        print(os.getpid(), flush=True)
        converter.convert(**json.loads(line))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "darwin", reason="Metal does not survive a fork")
def test_killed_at_random_moments_it_ends_with_the_same_bytes(job, tmp_path, monkeypatch):
    source, options, expected = job
    chance, out, kills = random.Random(0), tmp_path / "out", 0
    request = json.dumps({"hf_path": REPO, "mlx_path": str(out), **options}) + "\n"
    script = FORKING.format(held_out=calibrate.HELD_OUT_TOKENS)

    def progress():
        return [(each.name, each.inode()) for each in os.scandir(out) if ".npz" in each.name]

    out.mkdir()
    with serve(source, tmp_path / "cache", monkeypatch) as hub:
        environment = {**os.environ, "HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path)}
        environment.pop("HF_HUB_OFFLINE", None)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as parent:
            while kills < 3 and not (out / "config.json").exists():
                before = progress()
                print(request, end="", file=parent.stdin, flush=True)
                child, deadline = int(parent.stdout.readline()), time.monotonic() + 60
                while progress() == before and time.monotonic() < deadline:
                    time.sleep(0.01)
                time.sleep(chance.uniform(0, 0.05))
                os.kill(child, signal.SIGKILL)
                kills += int(parent.stdout.readline()) == -signal.SIGKILL
        assert kills >= 2 and (out / JOURNAL).exists()
        mlx_hyds.convert(REPO, out, **options)
    assert weights_of(out) == weights_of(expected)


def test_a_lost_shard_is_made_again_and_a_finished_pass_is_not(job, tmp_path, monkeypatch):
    source, options, expected = job

    def interrupted():
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(Output, "forget", None)
            mlx_hyds.convert(source, tmp_path, **options)

    interrupted()
    next(tmp_path.glob("*.safetensors")).unlink()
    interrupted()
    monkeypatch.setattr(Output, "write", None)
    mlx_hyds.convert(source, tmp_path, **options)
    assert contents(tmp_path) == contents(expected)


def test_a_resumed_plan_counts_the_stages_that_are_left(job, tmp_path, monkeypatch, capsys):
    source, options, _ = job
    monkeypatch.setattr(one_pass, "SAVE_SECONDS", 0)
    monkeypatch.setattr(one_pass.OnePass, "_layer", lambda *_: 1 / 0)
    with serve(source, tmp_path / "cache", monkeypatch):

        def download():
            shown = {"quiet": False, "dry_run": True, "json": True}
            mlx_hyds.convert(REPO, tmp_path / "out", **options | shown)
            return json.loads(capsys.readouterr().out)["download_bytes"]

        (tmp_path / "recipe").write_text(RECIPE.replace("\n", "\ndrafter = false\n", 1))
        options = options | {"recipe": tmp_path / "recipe"}
        whole = download()
        with pytest.raises(ZeroDivisionError):
            mlx_hyds.convert(REPO, tmp_path / "out", **options)
        embedding = read_checkpoint(source)[1]["model.embed_tokens.weight"]
        assert download() == whole - embedding.nbytes


def test_portable_makes_a_trellis_folder_affine_with_one_more_bit(job, tmp_path, monkeypatch):
    *_, out = job
    plan = mlx_hyds.convert(out, tmp_path / "out", portable=True, calibration=out, quiet=True)
    config, written = read_checkpoint(tmp_path / "out")
    assert "trellis_version" not in config and not any("channel_scales" in n for n in written)
    assert {str(f) for n, f in plan.formats.items() if ".1.mlp.switch_mlp." in n} == {
        "3-bit/64",
        "4-bit/32",
    }
    tokens = random_tokens(8)
    assert relative_error(load(tmp_path / "out")(tokens), load(out)(tokens)) < 0.3
    assert not mlx_hyds.convert(out, tmp_path / "b", dry_run=True, quiet=True).portable


@pytest.mark.slow
def test_saved_statistics_serve_trellis_experts_in_slices(job, tmp_path, monkeypatch):
    source, options, out = job
    monkeypatch.setattr(slices, "SLICE_WEIGHTS", 1024)  # half of an expert's matrix
    plan = mlx_hyds.convert(source, tmp_path, **options | {"calibration": out})
    assert_every_row_is_in_place(plan, source, tmp_path)


def test_a_mac_that_objects_gets_affine_experts_and_a_begun_folder_stays_as_it_is(
    job, tmp_path, monkeypatch, capsys
):
    source, options, _ = job

    def planned(problem, folder, **more):
        monkeypatch.setattr(convert, "check_trellis", lambda *_: TrellisCheck(problem))
        return mlx_hyds.convert(source, tmp_path / folder, **options | more)

    assert planned("they crawl", "a", dry_run=True, quiet=False).portable
    assert "The experts are affine, because they crawl." in capsys.readouterr().out
    monkeypatch.setattr(Output, "write", None)
    for folder, (first, then) in enumerate([("they crawl", None), (None, "they crawl")]):
        with pytest.raises(TypeError):
            planned(first, str(folder))
        assert planned(then, str(folder), dry_run=True).portable == bool(first)
