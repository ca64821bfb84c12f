"""Real ranks on loopback give what one process gives."""

import json
import shutil

import mlx.core as mx
import pytest

import mlx_hyds
from mlx_hyds.errors import InputError
from mlx_hyds.models import read_config
from mlx_hyds.parallel.pipeline import divide_layers
from mlx_hyds.parallel.tensor import Split
from tests.chat.stand_ins import write_chat_files
from tests.parallel.ranks import outputs, run_ranks
from tests.releases import FLASH, LAYOUTS, PRO_0813, load, small_release, sparse_release

MODES = ("tensor", "experts", "pipeline")
WIDE = {"moe_intermediate_size": 128, "n_routed_experts": 6}  # four ranks get 1, 2, 1 and 2
SHAPES = {
    "deepseek_v4": WIDE | {"o_groups": 4, "num_hash_layers": 2, "dspark_target_layer_ids": [3]},
    "hy_v4": WIDE | {"num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2},
}
# name: (released layout, drafter, the converter's options)
MODELS = {
    "deepseek": ("fp4", "dspark", {}),
    "deepseek-float": ("fp4", "mtp", {"dequantize": True}),
    "hy4": ("bf16", "mtp", {}),
    "hy4-6bit": ("bf16", "mtp", {"quantize": True, "q_bits": 6, "q_group_size": 32}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, (layout, drafter, options) in MODELS.items():
        model_type = LAYOUTS[layout]
        release = small_release(root / f"{name}-r", layout, drafter=drafter, **SHAPES[model_type])
        write_chat_files(release, model_type)
        mlx_hyds.convert(release, root / name, dtype="float32", quiet=True, **options)
    return root


def reports(count, cases, scratch, environments=None, simulated=False):
    simulator = ["-m", "tests.metalsim", "--unchecked"] if simulated else []
    command = [*simulator, "-m", "tests.parallel.rank", *cases]
    printed = outputs(run_ranks(count, command, scratch, environments))
    ranks = [json.loads(out.partition("\n")[0]) for out in printed]
    for rank in ranks:
        for case, report in rank.items():
            assert report["error"] < 1e-4 and report["same text"], (case, report)
            assert report["collectives"] <= 2
            assert report["rounds"] == ranks[0][case]["rounds"] > 0
    return ranks, printed


@pytest.mark.parametrize(("count", "depth"), [(2, "auto"), (4, "2")])
def test_every_mode_gives_one_process_s_logits(folders, count, depth, tmp_path):
    """Rank 1 is slow and its clock is wild, so left alone it would draft differently."""
    cases = [f"{mode}:{folders / name}" for mode in MODES for name in MODELS]
    ranks, _ = reports(count, cases, tmp_path, [{"MLX_HYDS_DRAFT": depth}] * count)
    for case in cases:
        assert sum(rank[case]["share"] for rank in ranks) / count < 0.7


def test_on_the_kernels(folders, tmp_path):
    cases = [f"tensor:{folders}/deepseek", f"experts:{folders}/hy4", f"pipeline:{folders}/hy4"]
    settings = {"MLX_HYDS_KERNELS": "on", "MLX_HYDS_DRAFT": "2"}
    _, printed = reports(2, cases, tmp_path, [settings] * 2, simulated=True)
    assert all("experts_up" in out and "attend_decode" in out for out in printed)


def test_a_larger_mac_takes_more_layers_and_one_without_kernels_decides_for_all(folders, tmp_path):
    case = f"pipeline:{folders}/hy4"
    settings = [
        {"MLX_HYDS_MEMORY_GB": gib, "MLX_HYDS_KERNELS": kernels, "MLX_HYDS_DRAFT": "2"}
        for gib, kernels in (("2", "on"), ("6", "off"))
    ]
    ranks, printed = reports(2, [case], tmp_path, settings, simulated=True)
    assert [rank[case]["layers"] for rank in ranks] == [1, 3]
    assert "attend" not in printed[0]


def test_real_pipelines():
    flash, pro = read_config(FLASH), read_config(PRO_0813)
    assert divide_layers(flash, [128, 128]) == [range(22, 43), range(22)]
    assert divide_layers(flash, [192, 64]) == [range(11, 43), range(11)]
    assert divide_layers(pro, [1, 512, 512])[0] == range(58, 61)  # what DSpark reads
    with pytest.raises(InputError, match="1 to 43 ranks, not 44"):
        divide_layers(flash, [1] * 44)


def test_real_splits(tmp_path):
    model = load(sparse_release(tmp_path, "flash", num_hidden_layers=3), lazy=True)
    config, weights = model.config, model.source.weights
    with pytest.raises(InputError, match="over 3 ranks, only over 1, 2, 4, 8;"):
        Split(config, weights, 0, 3)
    experts = "model.layers.0.ffn.switch_mlp"
    assert Split(config, weights, 0, 8).cut(f"{experts}.down_proj.weight").axis == 2
    assert Split(config, weights, 0, 8, True).cut(f"{experts}.down_proj.weight").axis == 0


def test_experts_stay_whole_where_their_width_does_not_divide(tmp_path):
    folder = small_release(tmp_path / "narrow", "fp4", drafter="mtp")
    write_chat_files(folder, "deepseek_v4")
    mlx_hyds.convert(folder, tmp_path / "out", dtype="float32", quiet=True)
    reports(2, [f"tensor:{tmp_path}/out"], tmp_path, [{"MLX_HYDS_DRAFT": "2"}] * 2)


@pytest.mark.parametrize("mode", ["tensor", "pipeline"])
def test_a_missing_tensor_is_an_error_and_ends_every_rank(folders, mode, tmp_path):
    folder = shutil.copytree(folders / "hy4", tmp_path / "model")
    name = "model.layers.0.self_attn.o_proj.weight"
    for shard in folder.glob("*.safetensors"):
        weights = mx.load(str(shard))
        mx.eval(weights)
        mx.save_safetensors(str(shard), {key: x for key, x in weights.items() if key != name})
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


@pytest.mark.parametrize("mode", ["tensor", "pipeline"])
def test_a_dead_rank_ends_the_job(folders, mode, tmp_path):
    survivor, _ = run_ranks(2, ["-c", DIES_IN_MID_REPLY, mode, folders / "hy4"], tmp_path)
    assert survivor.returncode and "connection to a peer was lost" in survivor.stderr


@pytest.mark.parametrize("flags", [[], ["--pipeline"]])
def test_the_repl_and_the_stock_benchmark_run_distributed(folders, flags, tmp_path):
    model = ["--model", folders / "deepseek"]
    chat = ["-m", "mlx_hyds", "chat", *model, "--temp", 0, "--max-tokens", 8, "--effort", "none"]
    (alone,) = outputs(run_ranks(1, chat, tmp_path, typed="hello\n"))
    assert alone.strip()
    assert outputs(run_ranks(2, chat + flags, tmp_path, typed="hello\n")) == [alone, ""]

    benchmark = ["-m", "mlx_lm", "benchmark", *model, "-p", 20, "-g", 4, "-n", 1, *flags]
    outcomes = run_ranks(2, benchmark, tmp_path)
    assert "generation_tps" in outputs(outcomes)[0]
    assert not any("[ring]" in one.stderr for one in outcomes)
