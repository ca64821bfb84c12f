"""Real ranks on loopback give what one process gives."""

import json
import re
import shutil
from functools import cache
from unittest import mock

import mlx.core as mx
import pytest

from devtools.graphcount.ours import hollow_conversion
from devtools.ranks import outputs, run_ranks
from devtools.releases import FLASH, PRO_0813, load, sparse_release
from devtools.tiny import relative_error
from mlx_hyds.cache import Step
from mlx_hyds.checkpoint.header import INDEX
from mlx_hyds.checkpoint.parameters import Cut
from mlx_hyds.errors import InputError
from mlx_hyds.models import read_config
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.runtime.linears import MAX_ROWS
from mlx_hyds.parallel.pipeline import Send, divide_layers
from mlx_hyds.parallel.ranks import from_all_ranks
from mlx_hyds.parallel.tensor import Split
from mlx_hyds.runtime import placement
from mlx_hyds.settings import GIB
from tests.parallel.rank import generate, logits, nbytes

DEPTH = 4  # the layers of every model
# Every rank needs the channel scales of an expert's inputs.
HELD_ONCE = re.compile(
    r"switch_mlp\.(?!(gate|up)_proj\.channel_scales)"
    r"|lm_head|\.layers\..*attn\.(wq_b|wo_|q_b_proj|o_proj)"
)
MODES = ("tensor", "experts", "pipeline")


@cache
def whole(folder):
    model = load(folder)
    model.draft_depth = 0
    return mx.array(logits(model)), generate(model), nbytes(model)


def reports(cases, folders, scratch, environments, simulated=False):
    """Checks each (mode, model). Returns every rank's reports by case, and all that it printed."""
    simulator = ["-m", "tests.metalsim", "--unchecked"] if simulated else []
    words = [f"{mode}:{folders / name}" for mode, name in cases]
    command = [*simulator, "-m", "tests.parallel.rank", scratch, *words]
    printed = outputs(run_ranks(len(environments), command, scratch, environments))
    ranks = [json.loads(out.partition("\n")[0]) for out in printed]
    found = {case: [rank[word] for rank in ranks] for case, word in zip(cases, words, strict=True)}
    for case, each in found.items():
        expected, text, sizes = whole(folders / case[1])
        for report in each:
            assert relative_error(mx.array(report["logits"]), expected) < 1e-4, case
            assert report["text"] == text, case
            assert report["draw"] == each[0]["draw"], case
            assert report["rounds"] == each[0]["rounds"] > 0, case
            assert report["cache"] == each[0]["cache"] > 0, case  # the server evicts by it
            assert not report["unevaluated"], case
            if report["layers"]:  # a pipeline waits for the chunk to end, and shares the logits
                assert report["collectives"] == 2, case
            else:
                assert report["collectives"] <= 2 * DEPTH, case
        for name in filter(HELD_ONCE.search, sizes):
            held = [report["bytes"].get(name, 0) for report in each]
            assert sum(held) == sizes[name] and (report["layers"] or min(held)), (case, name)
    return found, printed


@pytest.mark.slow
def test_two_ranks_give_one_process_s_logits(folders, tmp_path):
    """Rank 1 is slow and its clock is wild, so left alone it would draft differently."""
    cases = [(mode, name) for mode in MODES for name in ("deepseek-float", "hy4-float-tied")]
    cases += [("tensor", "trellis"), ("experts", "trellis")]
    cases.append(("tensor", "narrow"))  # its experts stay whole: their width does not divide
    reports(cases, folders, tmp_path, [{"MLX_HYDS_DRAFT": "auto"}] * 2)


@pytest.mark.slow
def test_four_ranks_give_one_process_s_logits(folders, tmp_path):
    """These models are quantized. A `hub` pipeline downloads only the shards of each stage."""
    cases = [(mode, name) for mode in ("tensor", "experts", "hub") for name in ("deepseek", "hy4")]
    reports(cases, folders, tmp_path, [{"MLX_HYDS_DRAFT": "2"}] * 4)
    for local in tmp_path.glob("hub-hy4-*"):
        assert len(list(local.iterdir())) < len(list((folders / "hy4").iterdir())) - 2


@pytest.mark.slow
@pytest.mark.skipif(
    mx.default_device() == mx.cpu and not shutil.which("g++"), reason="MLX needs g++ to trace"
)
def test_a_split_step_is_replayed_from_a_trace(folders, tmp_path):
    case = "traced", "hy4-float-tied"
    found, _ = reports([case], folders, tmp_path, [{"MLX_HYDS_DRAFT": "1"}] * 2)
    assert all(report["traces"] for report in found[case])


@pytest.mark.slow
def test_on_the_kernels(folders, tmp_path):
    cases = [("tensor", "narrow"), ("pipeline", "hy4")]
    settings = {"MLX_HYDS_KERNELS": "on", "MLX_HYDS_DRAFT": "2"}
    _, printed = reports(cases, folders, tmp_path, [settings] * 2, simulated=True)
    assert all("experts_up" in out and "attend" in out for out in printed)


@pytest.mark.slow
def test_a_larger_mac_takes_more_layers_and_one_without_kernels_decides_for_all(folders, tmp_path):
    case = "pipeline", "hy4"
    settings = [
        {"MLX_HYDS_MEMORY_GB": gib, "MLX_HYDS_KERNELS": kernels, "MLX_HYDS_DRAFT": "2"}
        for gib, kernels in (("2", "on"), ("6", "off"))
    ]
    found, printed = reports([case], folders, tmp_path, settings, simulated=True)
    assert [report["layers"] for report in found[case]] == [1, 3]
    assert "attend" not in printed[0]


def test_a_rank_reads_only_its_own_rows(folders):
    source = load(folders / "hy4", lazy=True).source
    files, name = source.checkpoint.files, "model.layers.1.mlp.switch_mlp.up_proj.weight"
    for axis in (0, 1):
        with mock.patch.object(files, "read_into", wraps=files.read_into) as read:
            part = source.read(name, Cut(axis, 1, 2))
        size = sum(call.args[2].nbytes for call in read.call_args_list)
        assert size == sum(array.nbytes for array in part.values())


@pytest.mark.parametrize(("length", "waits"), [(MAX_ROWS, False), (MAX_ROWS + 1, True)])
def test_a_stage_sends_no_chunk_before_the_last_has_gone(length, waits):
    """On a Mac, messages are on another stream than the layers, which would run on ahead."""
    group = mock.Mock(**{"rank.return_value": 1, "size.return_value": 2})
    link, streams = Send(read_config(FLASH), 1, group), Streams(mx.ones((1, length, 4, 8)))
    with (
        mock.patch.object(mx.distributed, "send", return_value=mx.array(0)) as send,
        mock.patch.object(mx, "eval") as wait,
    ):
        link(streams, None, Step([0], length))
    assert any(call.args[0] is send.return_value for call in wait.call_args_list) == waits


def test_real_pipelines():
    flash, pro = read_config(FLASH), read_config(PRO_0813)
    assert divide_layers(flash, [128, 128]) == [range(22, 43), range(22)]
    assert divide_layers(flash, [192, 64]) == [range(11, 43), range(11)]
    assert divide_layers(pro, [1, 512, 512])[0] == range(58, 61)  # what DSpark reads
    with pytest.raises(InputError, match="at most 43 ranks, not 44"):
        divide_layers(flash, [1] * 44)


@pytest.mark.slow
def test_a_pipeline_is_divided_by_its_layers_real_sizes(tmp_path, monkeypatch):
    """By count, rank 0 would not fit: its drafter and last layers have more bits than the rest."""
    hollow_conversion(
        sparse_release(tmp_path / "release", "flash-0731"), "2.5bit", tmp_path / "mlx"
    )
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", "33")
    monkeypatch.setattr("mlx_hyds.settings.installed_memory", lambda: 48 * GIB)
    monkeypatch.setattr(placement, "from_all_ranks", lambda values, group: [values] * 4)
    monkeypatch.setattr(placement, "_join", mock.Mock())
    model = load(tmp_path / "mlx", lazy=True)
    total = sum(nbytes(model).values())
    model.model.pipeline(mock.Mock(**{"rank.return_value": 0, "size.return_value": 4}))
    assert sum(nbytes(model).values()) == pytest.approx(total / 4, rel=0.1)


def test_ranks_exchange_values_of_different_lengths(monkeypatch):
    longer = b'["a longer one"]'
    answers = iter([[len(longer)], list(longer)])
    monkeypatch.setattr(
        mx.distributed, "all_gather", lambda mine, **_: mx.stack([mx.array(next(answers)), mine[0]])
    )
    assert from_all_ranks({}, None) == [["a longer one"], {}]


def test_real_splits(tmp_path):
    model = load(sparse_release(tmp_path, "flash", num_hidden_layers=3), lazy=True)
    config, weights = model.config, model.source.weights
    with pytest.raises(InputError, match="over 3 ranks, only over 1, 2, 4, 8;"):
        Split(config, weights, 0, 3)
    experts = "model.layers.0.ffn.switch_mlp"
    assert Split(config, weights, 0, 8).cut(f"{experts}.down_proj.weight").axis == 2
    assert Split(config, weights, 0, 8, True).cut(f"{experts}.down_proj.weight").axis == 0


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["tensor", "pipeline"])
def test_a_missing_tensor_is_an_error_and_ends_every_rank(folders, mode, tmp_path):
    folder = shutil.copytree(folders / "hy4", tmp_path / "model")
    name = "model.layers.0.self_attn.o_proj.weight"
    for shard in folder.glob("*.safetensors"):
        weights = mx.load(str(shard))
        mx.eval(weights)
        mx.save_safetensors(str(shard), {key: x for key, x in weights.items() if key != name})
    index = json.loads((folder / INDEX).read_text())
    del index["weight_map"][name]
    (folder / INDEX).write_text(json.dumps(index))
    flags = ["--pipeline"] if mode == "pipeline" else []
    command = ["-m", "mlx_lm", "benchmark", "--model", folder, "-p", 8, "-g", 2, "-n", 1, *flags]
    outcomes = run_ranks(2, command, tmp_path)
    assert all(one.returncode for one in outcomes)
    assert f"{name!r} is missing" in outcomes[1].stderr


DIES_IN_MID_REPLY = """
import os, sys
from tests.parallel.rank import *
group = mx.distributed.init()
for n, _ in enumerate(generate_step(random_tokens(9)[0], split(*sys.argv[1:], group))):
    if n == 5 and group.rank() == 1:
        os._exit(3)
"""


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["tensor", "pipeline"])
def test_a_dead_rank_ends_the_job(folders, mode, tmp_path):
    survivor, _ = run_ranks(2, ["-c", DIES_IN_MID_REPLY, mode, folders / "hy4"], tmp_path)
    assert survivor.returncode and "connection to a peer was lost" in survivor.stderr


@pytest.mark.slow
def test_the_repl_samples_alike_on_streamed_experts_and_on_ranks(folders, tmp_path):
    def chat(count, *flags, settings=None):
        options = ["--temp", 1, "--seed", 3, "--max-tokens", 8, "--effort", "none", *flags]
        command = ["-m", "mlx_hyds", "chat", "--model", folders / "deepseek-float", *options]
        return run_ranks(count, command, tmp_path, settings, typed="hello\nagain\n")

    size = sum(whole(folders / "deepseek-float")[2].values())
    streamed = chat(1, settings=[{"MLX_HYDS_MEMORY_GB": str(0.9 * size / GIB)}])
    (text,) = outputs(streamed)
    assert text.strip() and "experts stream" in streamed[0].stderr
    assert outputs(chat(2)) == outputs(chat(2, "--pipeline")) == [text, ""]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--pipeline"]])
def test_the_stock_benchmark_runs_distributed(folders, flags, tmp_path):
    options = ["--model", folders / "deepseek", "-p", 20, "-g", 4, "-n", 1, *flags]
    outcomes = run_ranks(2, ["-m", "mlx_lm", "benchmark", *options], tmp_path)
    assert "generation_tps" in outputs(outcomes)[0]
    assert not any("[ring]" in one.stderr for one in outcomes)
