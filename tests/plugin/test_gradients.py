"""Gradients with kernels on, against MLX's own differentiation of the definitions."""

import copy
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.quant.dynamic_quant import estimate_sensitivities
from mlx_lm.tuner.trainer import grad_checkpoint

from devtools.metalsim import simulate
from devtools.tiny import CONFIGS, random_tokens, relative_error, tiny_model
from mlx_hyds.models.network import Network
from mlx_hyds.ops.runtime import slices
from mlx_hyds.ops.runtime.transforms import transforming

TOKENS = random_tokens(30, batch=2)


@pytest.fixture(autouse=True)
def trusted(monkeypatch):
    monkeypatch.setenv("MLX_HYDS_KERNELS", "on")


def gradients(model, forward):
    found = nn.value_and_grad(model, lambda: forward().square().mean())()[1]
    return dict(tree_flatten(found))


def assert_alike(actual, expected):
    assert sum(bool(x.any()) for x in expected.values()) > len(expected) / 2
    for name, wanted in expected.items():
        assert mx.abs(actual[name] - wanted).max() <= 1e-4 * mx.abs(wanted).max(), name


def test_every_transformation_is_noticed_on_its_own_thread_only():
    def noticed(x):
        with ThreadPoolExecutor(1) as other:
            seen.append((transforming(), other.submit(transforming).result()))
        return x.sum()

    seen, x = [], mx.ones((1, 1))
    for transform in (mx.grad, mx.vmap, mx.compile, lambda f: lambda x: mx.jvp(f, [x], [x])):
        transform(noticed)(x)
    assert seen == [(True, False)] * 4 and not transforming()


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("model_type", CONFIGS)
def test_in_eval_mode_and_in_slices(model_type, checkpointed, monkeypatch):
    model = tiny_model(model_type)
    expected = gradients(model, lambda: Network.__call__(model, TOKENS))
    monkeypatch.setattr(slices, "MAX_SCRATCH_ELEMENTS", 2**15)
    if checkpointed:
        block = type(model.layers[0])
        monkeypatch.setattr(block, "__call__", block.__call__)  # mlx-lm replaces it for good
        grad_checkpoint(model.layers[0])
    with simulate() as metal:
        assert_alike(gradients(model, lambda: model(TOKENS)), expected)
    assert not metal.launches


def test_for_embeddings_and_inside_a_compiled_step():
    model = tiny_model("hy_v4")
    embeddings = model.model.embed(TOKENS)
    expected = mx.grad(lambda x: Network.__call__(model, None, None, x).sum())(embeddings)
    gradient = mx.grad(lambda x, ids: model(ids, input_embeddings=x).sum())
    with simulate() as metal:
        assert relative_error(gradient(embeddings, TOKENS), expected) < 1e-4
        mx.enable_compile()
        assert mx.compile(gradient)(embeddings, TOKENS).shape == expected.shape  # only traced
    assert not metal.launches


@pytest.mark.slow
def test_of_a_decode_step_that_has_a_trace_and_drafts():
    model, (ids,) = tiny_model("hy_v4", drafter="mtp"), random_tokens(20)
    cache = model.make_cache()
    with simulate(checked=False):
        model(ids[None], cache)
        for token in ids:  # repeated text, so that rounds of drafts run ahead
            mx.eval(model(token.reshape(1, 1), cache))
        assert model.drafting.stats.rounds
        twin = copy.deepcopy(cache[0])
        actual = gradients(model, lambda: model(ids[None, :1], cache))
    assert_alike(actual, gradients(model, lambda: Network.__call__(model, ids[None, :1], twin)))


def test_the_drafters_own_training_calls():
    model = tiny_model("hy_v4", drafter="mtp")

    def logits():
        return model.drafter(model.drafter.read(TOKENS), TOKENS)[0]

    expected = gradients(model, logits)
    with simulate():
        assert_alike(gradients(model, logits), expected)


def test_dynamic_quant_finds_the_sensitivities_that_it_does_without_kernels():
    model = tiny_model("hy_v4")
    expected = dict(estimate_sensitivities(model, TOKENS[:1, :16], 2, 32, 8, 32))
    with simulate(checked=False) as metal:
        actual = dict(estimate_sensitivities(model, TOKENS[:1, :16], 2, 32, 8, 32))
    assert metal.launches  # for the targets
    assert any(expected.values()) and actual == pytest.approx(expected, rel=1e-2, abs=1e-4)
