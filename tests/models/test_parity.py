"""Both models against transformers, on the plain path and through the kernels."""

import functools
import math
from dataclasses import replace

import mlx.core as mx
import pytest
import torch

from devtools.tiny import CONFIGS, random_tokens, relative_error, tiny_model
from mlx_hyds.ops import hyper_connection
from mlx_hyds.ops.runtime.dispatch import forcing, recording
from tests.oracle import transformers_logits

TOLERANCE = 1e-4
LENGTH = 270  # past top-k, and past two heavily compressed groups
CHUNKS = {
    "one pass": [LENGTH],
    "ragged chunks": [1, 3, 41, 7, 2, 70, 5, 33, 1, 107],
    # Until the rings have wrapped, and around the end of each heavily compressed group.
    "token by token": [*[1] * 44, 78, *[1] * 12, 116, *[1] * 20],
}
both_models = pytest.mark.parametrize("model_type", CONFIGS)


@functools.cache
def expected(model_type):
    return transformers_logits(tiny_model(model_type), CONFIGS[model_type], random_tokens(LENGTH))


def in_chunks(model, tokens, sizes):
    cache, logits = model.make_cache(), []
    for chunk in mx.split(tokens, mx.cumsum(mx.array(sizes))[:-1].tolist(), axis=1):
        logits.append(model(chunk, cache))
        mx.eval(logits[-1])
    return mx.concatenate(logits, axis=1)


@pytest.fixture(autouse=True)
def no_drafts(monkeypatch):
    monkeypatch.setenv("MLX_HYDS_DRAFT", "0")


@both_models
def test_without_a_cache(model_type):
    logits = tiny_model(model_type)(random_tokens(LENGTH))
    assert relative_error(logits, expected(model_type)) < TOLERANCE


@both_models
@pytest.mark.parametrize("chunks", CHUNKS)
def test_plain_path(model_type, chunks):
    logits = in_chunks(tiny_model(model_type), random_tokens(LENGTH), CHUNKS[chunks])
    assert relative_error(logits, expected(model_type)) < TOLERANCE


@both_models
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param([30, 1, 1], id="a short prompt"),
        *(pytest.param(sizes, id=name, marks=pytest.mark.slow) for name, sizes in CHUNKS.items()),
    ],
)
def test_kernels(model_type, sizes, metal):
    logits = in_chunks(tiny_model(model_type), random_tokens(LENGTH)[:, : sum(sizes)], sizes)
    assert relative_error(logits, expected(model_type)[:, : sum(sizes)]) < TOLERANCE
    launched = " ".join(metal.launches)
    for kernel in ("attend", "index_scores", "top_k", "route", "hyper"):
        assert kernel in launched


def test_as_many_sinkhorn_rounds_as_the_releases_have():
    twenty, tokens = {"hc_sinkhorn_iters": 20}, random_tokens(20)
    model = tiny_model("deepseek_v4", **twenty)
    theirs = transformers_logits(model, CONFIGS["deepseek_v4"] | twenty, tokens)
    assert relative_error(model(tokens), theirs) < TOLERANCE


def bfloat16_errors(model_type, index_topk=4096):
    """Ours and transformers'. By default all is selected: a flipped choice would drown the rest."""
    everything = {"index_topk": index_topk, "num_experts_per_tok": 8}
    raw, tokens = CONFIGS[model_type] | everything, random_tokens(140)
    model = tiny_model(model_type, dtype=mx.bfloat16, **everything)
    exact = transformers_logits(model, raw, tokens)
    rounded = transformers_logits(model, raw, tokens, torch.bfloat16)
    ours = in_chunks(model, tokens, [120, 8, *[1] * 12])
    return [mx.sqrt(mx.square(logits - exact).mean()).item() for logits in (ours, rounded)]


@both_models
def test_bfloat16_on_the_plain_path(model_type):
    ours, theirs = bfloat16_errors(model_type)
    assert ours < 1.5 * theirs


@pytest.mark.slow
@both_models
def test_bfloat16_on_the_kernels(model_type, metal):
    ours, theirs = bfloat16_errors(model_type)
    assert ours < 1.5 * theirs


@pytest.mark.slow
@both_models
def test_bfloat16_on_tensor_units_with_the_indexer_choosing(model_type, metal):
    with forcing(tensor_units=True):
        ours, theirs = bfloat16_errors(model_type, CONFIGS[model_type]["index_topk"])
    assert ours < 1.5 * theirs
    assert metal.launches["index_scores"]


@both_models
@pytest.mark.parametrize("on_kernels", [False, True])
@pytest.mark.parametrize("length", [1, 40])
def test_float32_is_kept_where_it_matters_and_nowhere_else(model_type, on_kernels, length, request):
    if on_kernels:
        request.getfixturevalue("metal")
    model = tiny_model(model_type, dtype=mx.bfloat16)
    cache = model.make_cache()
    model(random_tokens(39), cache)
    with recording() as calls:
        logits = model(random_tokens(length), cache)

    def dtypes(op, pick):
        return {pick(call).dtype for call in calls if call.op.__name__ == op}

    assert logits.dtype == mx.float32
    assert dtypes("route", lambda call: call.args[0]) == {mx.float32}
    assert dtypes("route", lambda call: call.result[1]) == {mx.float32}
    assert dtypes("index_scores", lambda call: call.result) == {mx.float32}
    assert dtypes("hyper_connect", lambda call: call.result[0]) == {mx.bfloat16}
    assert dtypes("hyper_connect", lambda call: call.result[1].values) == {mx.bfloat16}
    assert dtypes("attend", lambda call: call.result) == {mx.bfloat16}
    assert dtypes("mix_experts", lambda call: call.result) == {mx.bfloat16}
    if model_type == "deepseek_v4":
        assert dtypes("compress_kv", lambda call: call.args[0]) == {mx.float32}


def change_modules(attribute, change):
    def remove(model, monkeypatch):
        modules = [module for module in model.modules() if hasattr(module, attribute)]
        assert modules
        for module in modules:
            setattr(module, attribute, change(getattr(module, attribute)))

    return remove


def change_limit(kind, limit):
    def remove(model, monkeypatch):
        for name, module in model.named_modules():
            if name.endswith(kind):
                module.limit = limit

    return remove


def without_overlap(model, monkeypatch):
    for module in model.modules():
        if getattr(module, "overlap", 0):
            module.ape[:, : module.ape.shape[1] // 2] = -1e9


def without_transpose(model, monkeypatch):
    sinkhorn = hyper_connection.sinkhorn
    monkeypatch.setattr(hyper_connection, "sinkhorn", lambda *a: sinkhorn(*a).swapaxes(-1, -2))


def without_gate(model, monkeypatch):
    for layer in model.layers:  # a gate of one half, doubled again
        layer.self_attn.linear_gate.weight *= 0
        layer.self_attn.o_proj.weight *= 2


no_sink = functools.partial(change_modules, change=lambda sinks: sinks - 1e9)
REMOVALS = {
    "deepseek_v4": {
        "sink": no_sink("attn_sink"),
        "routed clamp": change_limit("switch_mlp", math.inf),
        "shared clamp": change_limit("shared_experts", math.inf),
        "overlap": without_overlap,
        "inverse RoPE": change_modules("heads", lambda heads: replace(heads, unrotate=False)),
        "query norm": change_modules("heads", lambda heads: replace(heads, query_eps=None)),
        "YaRN": change_modules("rope", lambda rope: replace(rope, yarn=None)),
        "router bias": change_modules("e_score_correction_bias", mx.zeros_like),
        "Sinkhorn transpose": without_transpose,
        "indexer": change_modules("top_k", lambda _: 4096),
    },
    "hy_v4": {
        "sink": no_sink("learnable_sink_param"),
        "routed clamp": change_limit("switch_mlp", math.inf),
        "unclamped shared expert": change_limit("shared_experts", 0.8),
        "router bias": change_modules("e_score_correction_bias", mx.zeros_like),
        "gate": without_gate,
        "indexer": change_modules("top_k", lambda _: 4096),
    },
}


@pytest.mark.parametrize(
    ("model_type", "feature"), [(kind, name) for kind in REMOVALS for name in REMOVALS[kind]]
)
def test_parity_notices_a_missing_feature(model_type, feature, monkeypatch):
    monkeypatch.setenv("MLX_HYDS_KERNELS", "off")
    model = tiny_model(model_type)
    REMOVALS[model_type][feature](model, monkeypatch)
    assert relative_error(model(random_tokens(LENGTH)), expected(model_type)) > 100 * TOLERANCE
