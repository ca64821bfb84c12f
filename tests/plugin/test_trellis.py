"""A folder with trellis experts, wherever experts run, against the same weights as plain floats."""

import itertools
import warnings

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import dequantize_model, save_config, save_model

from devtools.graphcount.scratch import rejecting
from devtools.metalsim import simulate
from devtools.releases import load, read_checkpoint, save_checkpoint, small_release
from devtools.tiny import random_tokens, relative_error
from mlx_hyds.checkpoint import trellis
from mlx_hyds.checkpoint.formats import Trellis
from mlx_hyds.checkpoint.parameters import Cut
from mlx_hyds.errors import InputError
from mlx_hyds.offload.streaming import kinds_of, stream_experts
from mlx_hyds.ops.experts import mix_experts
from mlx_hyds.ops.route import route
from mlx_hyds.ops.runtime import slices
from mlx_hyds.ops.runtime.dispatch import KernelWarning, recording
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.linears import ExampleLinear

SMALL = {"num_hidden_layers": 2, "compress_ratios": [0, 0], "num_hash_layers": 1}
EXPERTS = "model.layers.1.ffn.switch_mlp"
BITS = {"gate_proj": 2, "up_proj": 3, "down_proj": 4}
LORA = {"rank": 2, "scale": 1.0, "dropout": 0.0}
TOKENS = random_tokens(9)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The model with random trellis experts, and with their values as floats."""
    root = tmp_path_factory.mktemp("trellis")
    release = small_release(root / "release", "fp4", moe_intermediate_size=64, **SMALL)
    model = dequantize_model(load(release))
    model.set_dtype(mx.float32)
    config = read_checkpoint(release)[0]
    del config["quantization_config"]
    coded, floats, draw = *(dict(tree_flatten(model.parameters())) for _ in range(2)), Draw()
    for layer, (projection, bits) in itertools.product(range(2), BITS.items()):
        path = f"model.layers.{layer}.ffn.switch_mlp.{projection}"
        form = Trellis(mx.float32, bits, 32)
        linear = ExampleLinear(draw, floats[f"{path}.weight"].shape, form)
        if projection == "up_proj":
            linear.channel_scales = coded[f"{path.replace('up_', 'gate_')}.channel_scales"]
        coded |= {f"{path}.{name}": array for name, array in linear.items()}
        floats[f"{path}.weight"] = trellis.dequantize(*linear.values(), bits)
    save_checkpoint(root / "coded", config | {"trellis_version": 1}, coded)
    save_checkpoint(root / "floats", config, floats)
    return root / "coded", root / "floats"


def test_it_gives_the_logits_of_its_dequantized_weights(folders):
    coded, floats = map(load, folders)
    assert relative_error(coded(TOKENS), floats(TOKENS)) < 1e-4


@pytest.mark.parametrize("slots", [1, 5])
def test_its_experts_stream(folders, slots):
    model = load(folders[0], lazy=True)
    (kind,) = kinds_of(model.source.weights)
    model.pools = stream_experts(model, model.source, slots * kind.slot_bytes)
    assert relative_error(model(TOKENS), load(folders[1])(TOKENS)) < 1e-4


@pytest.mark.slow
def test_streamed_and_traced_over_the_kernels_it_gives_the_same_bits(folders, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_KERNELS", "on")
    monkeypatch.setenv("MLX_HYDS_DRAFT", "0")
    resident, model = load(folders[0]), load(folders[0], lazy=True)
    (kind,) = kinds_of(model.source.weights)
    (pool,) = model.pools = stream_experts(
        model, model.source, model.config.n_routed_experts * kind.slot_bytes + 8
    )
    resident.replays, caches = None, [model.make_cache(), resident.make_cache()]
    assert model.replays is not None
    with simulate(checked=False, traced=True):
        for seed in range(7):
            ids = random_tokens(1, batch=2, seed=seed)
            assert mx.array_equal(model(ids, caches[0]), resident(ids, caches[1]))
    assert pool.residency.evictions


@pytest.mark.parametrize("axis", range(3))
def test_a_rank_reads_its_part_of_the_same_weights(folders, axis):
    name = f"{EXPERTS}.down_proj.weight"
    part = load(folders[0], lazy=True).source.read(name, Cut(axis, 1, 2))
    expected = read_checkpoint(folders[1])[1][name].split(2, axis)[1]
    assert mx.array_equal(trellis.dequantize(*part.values(), 4), expected)


def test_adapters_on_other_layers_get_their_gradients_and_fuse(folders, tmp_path):
    gradients = []
    for model in reversed(models := [load(folder) for folder in folders]):
        model.freeze()
        mx.random.seed(0)
        linear_to_lora_layers(model, 2, LORA | {"keys": ["attn.wq_b"]})
        step = nn.value_and_grad(model.train(), lambda model=model: model(TOKENS).square().mean())
        gradients.append(step()[1]["model"]["layers"][0]["attn"]["wq_b"]["lora_b"])
    assert relative_error(*gradients) < 1e-3

    model = models[0].eval()
    model.layers[0].attn.wq_b.lora_b = gradients[0]
    fused = [(name, each.fuse()) for name, each in model.named_modules() if hasattr(each, "fuse")]
    model.update_modules(tree_unflatten(fused))
    save_model(tmp_path, dequantize_model(model))
    save_config(read_checkpoint(folders[0])[0], tmp_path / "config.json")
    assert mx.array_equal(load(tmp_path)(TOKENS), model(TOKENS))


def test_an_adapter_on_the_shared_expert_leaves_the_routed_ones_to_the_kernels(folders):
    models = [load(folder) for folder in folders]
    for model in models:
        mx.random.seed(0)
        linear_to_lora_layers(model, 2, LORA | {"keys": ["ffn.shared_experts.up_proj"]})
        adapter = model.layers[0].ffn.shared_experts.up_proj
        adapter.lora_b = mx.ones_like(adapter.lora_b)
    with recording() as calls:
        logits = models[0](TOKENS)
    assert relative_error(logits, models[1](TOKENS)) < 1e-4
    keys = [call.op.key(*call.args) for call in calls if call.op is mix_experts]
    assert len(keys) == 2 and all(keys)


def test_the_experts_themselves_take_no_adapter_and_no_training(folders):
    model = load(folders[0])
    with pytest.raises(ValueError, match="TrellisLinear to LoRA"):
        linear_to_lora_layers(model, 2, LORA | {"keys": ["ffn.switch_mlp.up_proj"]})
    linear_to_lora_layers(model, 2, LORA)
    adapted = [name for name, _ in tree_flatten(model.parameters()) if name.endswith("lora_a")]
    assert adapted and not any("switch_mlp" in name for name in adapted)
    model.layers[0].ffn.switch_mlp.unfreeze()
    for training in (True, False):
        with pytest.raises(InputError, match="cannot be trained"):
            nn.value_and_grad(model.train(training), lambda: model(TOKENS).sum())()


def test_streamed_experts_refuse_a_gradient(folders):
    model = load(folders[0], lazy=True)
    model.pools = stream_experts(model, model.source, 2**20)
    with pytest.raises(InputError, match="cannot be trained"):
        nn.value_and_grad(model, lambda: model(TOKENS).sum())()


@pytest.mark.parametrize("slots", [None, 16])
def test_without_kernels_only_the_chosen_experts_are_decoded(folders, slots, monkeypatch):
    model = load(folders[0], lazy=True)
    if slots:
        (kind,) = kinds_of(model.source.weights)
        model.pools = stream_experts(model, model.source, slots * kind.slot_bytes)
    tokens = mx.full((1, 40), 7)
    expected, decoded, as_affine = load(folders[1])(tokens), [], trellis.as_affine
    monkeypatch.setattr(slices, "MAX_SCRATCH_ELEMENTS", 2**13)
    monkeypatch.setattr(
        trellis, "as_affine", lambda w, *rest: decoded.append(w.shape[:2]) or as_affine(w, *rest)
    )
    with recording() as calls:
        assert relative_error(model(tokens), expected) < 1e-4
    chosen = [set(call.result[0].flatten().tolist()) for call in calls if call.op is route]
    assert sum(map(len, chosen)) < 8
    assert sum(count * rows for count, rows in decoded) == sum(map(len, chosen)) * 3 * 64


@pytest.mark.parametrize(
    ("mode", "lost", "remedy"),
    [
        ("off", [], "Unset MLX_HYDS_KERNELS"),
        ("on", ["mix_experts", "sorted_experts"], "mlx_hyds doctor"),
        ("on", ["mix_experts"], None),
        ("on", ["sorted_experts"], None),
    ],
)
def test_loading_says_so_if_they_would_crawl(folders, mode, lost, remedy, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_KERNELS", mode)
    with simulate(), rejecting(lost), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for folder in folders:  # the floats never crawl
            load(folder)
    messages = [str(each.message) for each in said if each.category is KernelWarning]
    assert [remedy in message for message in messages] == [True] * bool(remedy)


def test_what_the_kernels_would_misread_is_refused(folders, tmp_path):
    (config, coded), (_, floats) = map(read_checkpoint, folders)
    up, down = f"{EXPERTS}.up_proj.channel_scales", f"{EXPERTS}.down_proj"
    mixed = {name: array for name, array in coded.items() if not name.startswith(down)}
    form = Trellis(mx.float32, 2, 32)
    head = ExampleLinear(Draw(), floats["lm_head.weight"].shape, form)
    cases = {
        "trellis_version is 2": (config | {"trellis_version": 2}, coded),
        "channel scales": (config, coded | {up: -coded[up]}),
        "must be too": (config, mixed | {f"{down}.weight": floats[f"{down}.weight"]}),
        "no routed expert": (config, coded | {f"lm_head.{key}": x for key, x in head.items()}),
    }
    for message, checkpoint in cases.items():
        save_checkpoint(tmp_path / message, *checkpoint)
        with pytest.raises(InputError, match=message):
            load(tmp_path / message)
