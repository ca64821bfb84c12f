"""Experts read from the disk give what resident ones give."""

import itertools
import json
import os
import re
import shutil
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.generate import generate_step
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import save_model

import mlx_hyds
from devtools.releases import load, small_release, sparse_release
from devtools.tiny import random_tokens, relative_error
from mlx_hyds import settings
from mlx_hyds.errors import InputError
from mlx_hyds.models import budget
from mlx_hyds.offload.residency import HALF_LIFE, Residency
from mlx_hyds.offload.streaming import kinds_of, stream_experts
from mlx_hyds.ops.runtime.dispatch import recording
from mlx_hyds.runtime import placement
from mlx_hyds.settings import GIB

MANY = {"n_routed_experts": 24, "moe_intermediate_size": 128, "hc_sinkhorn_iters": 2}


@pytest.fixture(params=["fp4", "bf16"], scope="module")
def folder(request, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp(request.param)
    release = small_release(tmp_path / "release", request.param, drafter="mtp", **MANY)
    mlx_hyds.convert(release, tmp_path / "model", dtype="float32", quiet=True)
    return tmp_path / "model"


def streamed(folder, slots):
    model = load(folder, lazy=True)
    (kind,) = kinds_of(model.source.weights)
    model.pools = stream_experts(model, model.source, slots * kind.slot_bytes + 8)
    assert len(model.pools[0].residency.expert_in) == slots
    return model


def logits(model):
    tokens, cache = random_tokens(48), model.make_cache()
    pieces = mx.split(tokens, [40, 41, 42, 43], axis=1)
    return mx.concatenate([model(piece, cache) for piece in pieces], axis=1)


@pytest.mark.slow
def test_every_cache_size_gives_the_resident_logits(folder):
    expected = logits(load(folder))
    for slots in (1, 2, 3, 5, 17, 40, 72):
        model = streamed(folder, slots)
        assert relative_error(logits(model), expected) < 1e-5, slots
        assert model.pools[0].residency.evictions or slots > 17


def test_a_round_s_padding_gets_no_experts(folder):
    def verified(model):
        cache, ids = model.new_cache(), random_tokens(4, batch=2)
        with cache.advancing(ids.shape, ids) as step:
            step.live = mx.arange(4) < mx.array([[2], [1]])
            return model.forward(step)

    assert relative_error(verified(streamed(folder, 3)), verified(load(folder))) < 1e-5


def test_an_adapter_loads_unless_it_is_for_the_experts(folder, tmp_path):
    def adapted(**keys):
        model, lora = load(folder).freeze(), {"rank": 2, "scale": 1.0, "dropout": 0.0, **keys}
        linear_to_lora_layers(model, 1, lora)
        weights = {name: x + 0.1 for name, x in tree_flatten(model.trainable_parameters())}
        mx.save_safetensors(str(tmp_path / "adapters.safetensors"), weights)
        config = {"num_layers": 1, "lora_parameters": lora}
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
        return model.load_weights(weights, strict=False).eval()

    expected = logits(adapted(keys=["attn.wq_b", "self_attn.o_proj"]))
    model = utils.load_adapters(streamed(folder, 3), tmp_path).eval()
    assert relative_error(logits(model), expected) < 1e-5
    adapted()  # as `mlx_lm.lora` does by default
    with pytest.raises(InputError, match="stream from the disk cannot take an adapter"):
        utils.load_adapters(streamed(folder, 3), tmp_path)


def test_in_bfloat16_the_cache_size_changes_no_bit(tmp_path):
    folder = small_release(tmp_path, "fp4", **MANY)
    assert mx.array_equal(logits(streamed(folder, 1)), logits(streamed(folder, 60)))


@pytest.mark.slow
def test_on_the_expert_kernels(folder, metal):
    actual = logits(streamed(folder, 5))
    assert metal.launches["experts_up"] and metal.launches["experts_down"]
    assert relative_error(actual, logits(load(folder))) < 1e-5


@pytest.mark.slow
def test_a_chunk_in_two_waves_has_a_resident_model_s_bits(tmp_path, metal):
    config = MANY | {"num_hidden_layers": 1, "compress_ratios": [0] * 2}
    folder, tokens = small_release(tmp_path, "fp4", **config), random_tokens(88)
    model = streamed(folder, 24)
    model.pools[0].fetch(0, np.arange(22)[None])  # so that there are few misses
    actual = model(tokens)
    assert metal.launches["sorted_experts_up"] == 2
    assert mx.array_equal(actual, load(folder)(tokens))


def test_a_chunk_reads_each_expert_once_and_hash_layers_are_read_early(tmp_path):
    model = streamed(small_release(tmp_path, "fp4", num_hash_layers=3, **MANY), 24)
    (pool,), read = model.pools, []
    ranges = pool.ranges
    pool.ranges = lambda expert, slot: read.append(expert) or ranges(expert, slot)
    mx.eval(model(random_tokens(1)))
    assert (pool.residency.hits, pool.residency.misses) == (6, 2)
    read.clear()
    mx.eval(model(random_tokens(200)))
    assert len(read) == len(set(read)) > 60


def test_a_chunk_lets_go_of_each_layer_s_output(tmp_path):
    """Streamed layers are computed one by one. All of Flash's outputs would take 3.6 GB."""
    config = MANY | {"num_hidden_layers": 8, "compress_ratios": [0] * 9}
    model = streamed(small_release(tmp_path, "fp4", drafter="mtp", **config), 24)
    (pool,), request, held = model.pools, model.pools[0].request, []
    mx.eval(model.parameters())

    def measured(*args):
        mx.synchronize()
        held.append(mx.get_active_memory())
        return request(*args)

    pool.request, tokens = measured, random_tokens(256)
    model(tokens, model.make_cache())
    one_output = tokens.size * model.config.hc_mult * model.config.hidden_size * 2
    assert held[-1] - held[2] < 2 * one_output


def test_the_loader_streams_says_so_and_generates_the_same(folder, monkeypatch, capsys):
    def generate(model):
        return [token for token, _ in generate_step(random_tokens(9)[0], model, max_tokens=12)]

    monkeypatch.setenv("MLX_HYDS_DRAFT", "2")
    expected = generate(load(folder))
    size = sum(shard.stat().st_size for shard in folder.glob("*.safetensors"))
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", str(0.9 * size / GIB))
    model = load(folder)
    assert re.fullmatch(r"mlx_hyds: experts stream from the SSD .*\n", capsys.readouterr().err)
    assert generate(model) == expected and model.pools[0].residency.misses

    with pytest.raises(InputError, match="cannot save"):
        save_model(folder.parent / "saved", model)
    with pytest.raises(InputError, match="adapter"):
        model.load_weights([("model.layers.1.ffn.switch_mlp.up_proj.lora_a", mx.ones(1))], False)
    with pytest.raises(InputError, match="cannot be trained"):
        model.train()(random_tokens(2))


@pytest.mark.parametrize("damage", ["shrinks", "is edited"])
def test_a_damaged_file_is_named_and_a_mended_one_works_again(folder, damage, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "copy")
    expected, model = logits(load(folder)), streamed(folder, 4)
    mx.eval(model.parameters(), logits(model))
    shard = max(folder.glob("*.safetensors"), key=lambda path: path.stat().st_size)
    data, status = shard.read_bytes(), shard.stat()
    other = data[: len(data) // 3] if damage == "shrinks" else data[::-1]
    shard.write_bytes(other)
    with pytest.raises(OSError, match=f"cannot read an expert.*{shard.name}"):
        logits(model)
    shard.write_bytes(data)
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))  # as on a disk plugged back in
    assert relative_error(logits(model), expected) < 1e-5


def test_files_that_are_removed_go_on_serving_the_model_that_was_loaded(folder, tmp_path):
    model = streamed(shutil.copytree(folder, tmp_path / "copy"), 4)
    mx.eval(model.parameters())
    shutil.rmtree(tmp_path / "copy")
    assert relative_error(logits(model), logits(load(folder))) < 1e-5


@pytest.mark.parametrize("cut", ["admit", "ranges"])
def test_an_interrupt_leaves_no_slot_wrong_or_lost(cut, tmp_path):
    folder = small_release(tmp_path, "fp4", **MANY)
    model = streamed(folder, 40)
    (pool,), calls = model.pools, itertools.count()
    owner = pool if cut == "ranges" else pool.residency
    original = getattr(owner, cut)

    def interrupted(*args):
        result = original(*args)
        if next(calls) == 2:
            raise KeyboardInterrupt
        return result

    with mock.patch.object(owner, cut, interrupted), pytest.raises(KeyboardInterrupt):
        logits(model)
    assert mx.array_equal(logits(model), logits(streamed(folder, 40)))
    assert (pool.residency.expert_in >= 0).all()


def test_the_kernels_read_an_expert_once_for_many_rows_of_a_chunk(tmp_path):
    model = streamed(small_release(tmp_path, "fp4", **MANY), 20)
    with recording() as calls:
        model(random_tokens(100))
    for call in (call for call in calls if call.op.name == "mix_experts"):
        slots = np.array(call.args[1]).flatten()
        assert np.count_nonzero(np.diff(slots)) == len(set(slots)) - 1


def test_flash_says_what_it_needs_when_even_the_rest_does_not_fit(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", "8")
    with pytest.raises(InputError, match=r"needs 1\d\.?\d? GiB, and may use 8 GiB"):
        load(sparse_release(tmp_path, "flash", n_routed_experts=32))


def test_what_is_said_to_be_needed_is_enough(folder, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", "1e-6")
    with pytest.raises(InputError) as refusal:
        load(folder)
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", re.findall(r"needs (\S+) GiB", str(refusal.value))[0])
    assert load(folder).pools
    assert placement._gib(1461 * GIB) == "1470 GiB"


@pytest.mark.parametrize("share", [0.9, 2])
def test_a_limit_above_the_machine_s_memory_is_refused_if_it_would_swap(folder, share, monkeypatch):
    size = sum(shard.stat().st_size for shard in folder.glob("*.safetensors"))
    monkeypatch.setenv("MLX_HYDS_MEMORY_GB", str(share * size / GIB))
    monkeypatch.setattr(settings, "installed_memory", lambda: size // 2)
    with pytest.raises(InputError, match="MLX_HYDS_MEMORY_GB would put"):
        load(folder)
    monkeypatch.setattr(settings, "installed_memory", lambda: size)
    assert bool(load(folder).pools) == (share < 1)


def test_a_base_release_must_be_converted_to_stream(tmp_path):
    model = load(small_release(tmp_path, "base"), lazy=True)
    with pytest.raises(InputError, match="mlx_hyds convert"):
        stream_experts(model, model.source, 0)


def test_what_fit_makes_never_streams(tmp_path):
    plan = mlx_hyds.convert(
        sparse_release(tmp_path / "r", "flash", num_hidden_layers=4),
        tmp_path / "out",
        fit=24,
        context=1,
        dry_run=True,
        quiet=True,
    )
    least = budget.least_bytes(plan.source.config, plan.total_bytes)
    assert 0.8 * budget.usable_bytes(plan.mac.max_limit) < least <= plan.needed_bytes
    assert not plan.streams(plan.mac.max_limit)


def test_the_wired_limit_is_suggested_only_where_it_would_do(monkeypatch):
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 96 * GIB})
    monkeypatch.setattr(settings, "installed_memory", lambda: 128 * GIB)
    assert "iogpu.wired_limit_mb=102400" in placement._needs(95 * GIB, 96 * GIB)
    assert "iogpu.wired_limit_mb=122880" in placement._needs(95 * GIB, 96 * GIB, wanted=200 * GIB)
    assert "iogpu" not in placement._needs(115 * GIB, 96 * GIB)


def test_a_streamed_model_is_wired_for_good_and_stays_under_95_percent(folder, monkeypatch):
    total = sum(load(folder, lazy=True).source.sizes.values())
    limit = total * 9 // 10
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": limit})
    monkeypatch.setattr(mx, "set_wired_limit", (wired := []).append)
    model = load(folder)
    assert wired == [limit]
    parts = [model, *(pool.experts for pool in model.pools)]
    held = sum(array.nbytes for part in parts for _, array in tree_flatten(part.parameters()))
    reserved = budget.streaming_reserve(model.config, total, limit)
    assert 0.9 * limit < held + reserved <= 0.95 * limit


@pytest.mark.parametrize(("scan", "kept"), [(HALF_LIFE - 8, {7, 8}), (2 * HALF_LIFE, set())])
def test_often_used_experts_outlast_a_scan_until_their_uses_fade(scan, kept):
    residency = Residency(experts=10 + scan, slots=4, layers=1)
    for expert in [7, 7, 7, 8, 8, *range(10, 10 + scan)]:
        residency.use(used := np.array([expert]))
        if residency.slot_of[expert] < 0:
            residency.admit(used, ())
    assert {7, 8} & set(residency.expert_in) == kept
