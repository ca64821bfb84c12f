import json

import mlx.core as mx
import pytest
from mlx_lm import load

from devtools.stand_ins import write_babbler
from devtools.tiny import CONFIGS, random_tokens, tiny_model
from mlx_hyds.cli import main
from mlx_hyds.errors import InputError
from mlx_hyds.ops.attend import attend, gather_keys
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.runtime.dispatch import recording
from mlx_hyds.tools import synthetic
from mlx_hyds.tools.bench import bench, traffic

pytestmark = pytest.mark.usefixtures("little_traffic")


@pytest.fixture
def little_traffic(monkeypatch):
    monkeypatch.setattr(traffic, "GPU_BYTES", 2**20)
    monkeypatch.setattr(traffic, "CPU_BYTES", 2**20)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_babbler(tmp_path_factory.mktemp("bench"), "deepseek_v4"))


def test_speeds_follow_the_clock(monkeypatch):
    """A prompt token takes one second here, and a step ten."""
    model, limits = tiny_model("hy_v4"), []
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 2**40})
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: limits.append(limit) or 7)
    monkeypatch.setattr(traffic, "bandwidth", lambda clock: 1e6)
    with recording() as calls:

        def clock():
            rows = [call.args[0].shape[1] for call in calls if call.op is attend]
            return sum(10 if count == 1 else count for count in rows) / len(model.layers)

        report = bench(model, contexts=[30, 8], tokens=3, tune=False, clock=clock)
    assert [(s.context, s.prefill, s.decode) for s in report.speeds] == [(8, 1, 0.1), (30, 1, 0.1)]
    for speed in report.speeds:
        assert speed.bandwidth_share == pytest.approx(speed.bytes_per_token * 0.1 / 1e6)
        assert speed.peak_bytes > speed.bytes_per_token
    assert limits == [2**40, 7]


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
    assert model.config.cached_values_read(context) == seen


def test_a_token_reads_its_own_experts_and_neither_table_nor_drafter():
    def read(**changes):
        return traffic.bytes_per_token(tiny_model("hy_v4", **changes), 20)

    usual, moe_layers, row = read(), 2, 64 * 4
    assert read(drafter="mtp") == usual
    assert read(num_experts_per_tok=3) - usual == moe_layers * 3 * 32 * row
    assert read(n_routed_experts=9) - usual == moe_layers * (row + 4)  # the router's row and bias
    assert read(vocab_size=321) - usual == row


def test_tables(folder, capsys, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_DRAFT", "0")
    assert main(["bench", "--model", folder, "--contexts", "9", "--tokens", "1", "--no-tune"]) == 0
    text = capsys.readouterr().out
    for part in ("Decode tok/s", "Peak GB", "none were made"):
        assert part in text


def test_json_with_drafts(folder, capsys, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_DRAFT", "2")
    model = tiny_model("deepseek_v4", drafter="mtp")
    model.lm_head.weight *= 0  # it says token 0 for ever, and so does its drafter
    # Weights that fill Metal's limit, as `--fit` makes them, must not put a warning in the JSON.
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", "4")
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 1})
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: 0)

    monkeypatch.setattr("mlx_hyds.cli.bench.load", lambda path: (model, load(path)[1]))
    options = ["--contexts", "9", "--tokens", "4", "--no-tune", "--json"]
    assert main(["bench", "--model", folder, *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["version"], report["speeds"][0]["context"]) == (1, 9)
    drafts = report["drafts"]
    assert (drafts["tokens"], drafts["acceptance"]) == (16, 1)
    assert drafts["tokens_per_pass"] > 2
    assert drafts["gain"] == pytest.approx(drafts["drafted"] / drafts["plain"])
    assert model.draft_depth == 2


@pytest.mark.parametrize("model_type", CONFIGS)
def test_synthetic_models_run_without_files(model_type, capsys, monkeypatch):
    monkeypatch.setitem(synthetic.CONFIGS, "flash", CONFIGS[model_type])
    assert main(["bench", "--synthetic", "flash", "--contexts", "4", "--no-tune"]) == 0
    assert "three layers" in capsys.readouterr().out
    logits = synthetic.runnable_model("flash")(random_tokens(3))
    assert 0.1 < logits.std() < 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": 0}, "--tokens must be at least 1"),
        ({"contexts": [-5]}, "make it at least 2"),
        ({"contexts": [10, 12], "tokens": 4}, "at least 17, or lower --tokens"),
        ({"contexts": [65536], "tokens": 4}, "allow 65,531"),
    ],
)
def test_bad_sizes_are_refused_before_anything_runs(options, message):
    with recording() as calls, pytest.raises(InputError, match=message):
        bench(tiny_model("hy_v4"), **options)
    assert not calls
