"""With `simulate(traced=True)` or `traces`, MLX really traces. In other simulations a trace's
function runs each time, on what the trace would be given."""

import copy
import operator
import shutil
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.lora import LoRALinear

from devtools.metalsim import simulate
from devtools.releases import load, small_release
from devtools.tiny import random_tokens, relative_error, tiny_model
from mlx_hyds.cache.buffers import Packing
from mlx_hyds.checkpoint.formats import raw_bytes
from mlx_hyds.models import network, tracing
from mlx_hyds.models.network import Network
from mlx_hyds.models.tracing import TracingWarning
from mlx_hyds.ops.runtime import slices
from mlx_hyds.ops.runtime.dispatch import recording


@pytest.fixture
def builds(monkeypatch):
    """For each pass through the layers, whether it was a trace's."""
    if mx.default_device() == mx.cpu and not shutil.which("g++"):
        pytest.skip("on the CPU, MLX traces nothing without g++")
    passes, build = [], Network._pass

    def counted(self, step, *rest):
        passes.append(not hasattr(step, "on_host"))
        return build(self, step, *rest)

    monkeypatch.setattr(Network, "_pass", counted)
    return passes


@pytest.fixture
def traces(monkeypatch, builds):
    monkeypatch.setenv("MLX_HYDS_KERNELS", "off")
    monkeypatch.setattr(network, "kernel_choice", lambda: "as if on Metal")
    return builds


class Twins:
    """A model that replays and one that does not, each with its cache."""

    def __init__(self, model):
        self.models = [model, copy.deepcopy(model)]
        self.models[1].replays = None
        self.caches = [model.new_cache(), model.new_cache()]
        self.fed = 0

    def error(self, *lengths, batch=1):
        """The largest over steps of these lengths, or NaN if any is."""
        found = []
        for length in lengths:
            self.fed += 1
            tokens = random_tokens(length, batch=batch, seed=self.fed)
            pairs = zip(self.models, self.caches, strict=True)
            found.append(relative_error(*(Network.__call__(m, tokens, c) for m, c in pairs)))
        return np.max(found)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "drafter"), [("deepseek_v4", "dspark"), ("hy_v4", "mtp")])
def test_replayed_kernels_give_the_same_bits(monkeypatch, builds, model_type, drafter):
    monkeypatch.setenv("MLX_HYDS_KERNELS", "on")
    twins = Twins(tiny_model(model_type, drafter=drafter))
    with simulate(checked=False):
        assert twins.error(110, *[1] * 24, *[4] * 5) == 0
        for cache in twins.caches:
            cache.trim(3)
        assert twins.error(4, 1) == 0
    assert sum(builds) > 10
    for name, buffer in twins.caches[1].store.buffers.items():
        assert mx.array_equal(buffer.parts[0], twins.caches[0].store.buffers[name].parts[0])


@pytest.mark.parametrize("model_type", ["deepseek_v4", "hy_v4"])
def test_real_traces_over_kernels_give_the_same_bits(monkeypatch, builds, model_type):
    """This pair is the default on a Mac. The last steps have other positions than the traced."""
    monkeypatch.setenv("MLX_HYDS_KERNELS", "on")
    layers = {"compress_ratios": [4]} if model_type == "deepseek_v4" else {}
    twins = Twins(tiny_model(model_type, num_hidden_layers=1, **layers))
    with simulate(checked=False, traced=True):
        assert twins.error(40, *[1] * 12, *[4] * 6) == 0
    assert builds.count(True) == 2 * 2  # each kind is surveyed for its launches, and traced once
    assert builds.count(False) <= 2 * 19 - 6


@pytest.mark.slow
def test_a_trace_gives_a_loaded_model_its_own_parameters_back(traces, tmp_path):
    """They are of a subclass of `mx.array`."""
    layers = {"num_hidden_layers": 1, "indexer_types": ["full"]}
    model = load(small_release(tmp_path, "bf16", **layers))
    before, cache = tree_flatten(model.parameters()), model.new_cache()
    for _ in range(7):
        mx.eval(Network.__call__(model, random_tokens(1), cache))
    assert any(traces)
    assert all(x[1] is y[1] for x, y in zip(before, tree_flatten(model.parameters()), strict=True))


def test_a_recording_sees_every_step(metal):
    model = tiny_model("hy_v4", num_hidden_layers=1)
    cache, counts = model.new_cache(), []
    for _ in range(7):
        with recording() as calls:
            Network.__call__(model, random_tokens(1), cache)
        counts.append(len(calls))
    assert len(set(counts)) == 1 and not model.replays._functions


@pytest.mark.slow
def test_traces_are_few_while_buffers_grow_and_groups_close(traces):
    layers = {"num_hidden_layers": 1, "compress_ratios": [4], "hc_sinkhorn_iters": 1}
    twins = Twins(tiny_model("deepseek_v4", **layers))
    assert twins.error(990, *[1] * 70, batch=2) < 1e-4
    assert sum(traces) == 4  # closing a group or not, before and after 256 entries
    assert len(traces) < 71 + 30


def test_a_trace_follows_weights_adapters_and_packing(traces):
    twins = Twins(tiny_model("hy_v4", num_hidden_layers=1))
    assert twins.error(20, *[1] * 6) < 1e-4 and sum(traces) == 1
    for model in twins.models:
        model.update(tree_map(lambda weight: weight * 1.5, model.parameters()))
    assert twins.error(1) < 1e-4 and sum(traces) == 1

    for model in twins.models:
        attention = model.model.layers[0].self_attn
        attention.o_proj = adapter = LoRALinear.from_base(attention.o_proj).eval()
        adapter.lora_a, adapter.lora_b = (
            mx.full(x.shape, 0.1) for x in (adapter.lora_a, adapter.lora_b)
        )
    assert twins.error(*[1] * 5) < 1e-4 and sum(traces) == 2

    for cache in twins.caches:
        cache.pack(Packing(32, 8))
    assert twins.error(*[1] * 6) < 1e-2 and sum(traces) == 3

    dropped = weakref.ref(twins.models[0])
    del twins, model
    assert dropped() is None


def test_a_trace_writes_in_place_and_serves_another_thread(traces):
    model = tiny_model("hy_v4", num_hidden_layers=1)

    def addresses():
        cache, seen = model.new_cache(), set()
        Network.__call__(model, random_tokens(20), cache)
        for _ in range(8):
            mx.eval(Network.__call__(model, random_tokens(1), cache))
            mx.synchronize()
            seen.add(tuple(np.asarray(array).ctypes.data for array in cache.arrays()))
        return seen

    assert len(addresses()) == 1 and sum(traces) == 1
    with ThreadPoolExecutor(1) as thread:
        assert len(thread.submit(addresses).result()) == 1
    assert sum(traces) == 2  # MLX keeps traces by thread


def test_an_interrupted_trace_leaves_the_model_whole(traces, monkeypatch):
    twins = Twins(tiny_model("hy_v4", num_hidden_layers=1))
    model, cache = twins.models[0], twins.caches[0]
    twins.error(20, *[1] * 4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Network, "logits", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        Network.__call__(model, random_tokens(1), cache)
    assert traces[-1]
    assert twins.error(*[1] * 6) < 1e-4


class Scaled(nn.Module):
    traceable = True

    def __init__(self, linear):
        super().__init__()
        self.linear, self.factors, self.table = linear, [1.0], np.ones(2)

    def __call__(self, x):
        return self.linear(x) * (self.factors[0] * self.table.sum().item())


class Negated(Scaled):
    traceable = True

    def __call__(self, x):
        return -super().__call__(x)


def attention_of(model):
    return model.model.layers[0].self_attn


CHANGES = {
    "an adapter's scale": lambda model: setattr(attention_of(model).o_proj, "scale", 0),
    "a norm's eps": lambda model: setattr(model.model.norm, "eps", 3.0),
    "a number in a list": lambda model: operator.setitem(model.lm_head.factors, 0, 2.0),
    "a NumPy array": lambda model: setattr(model.lm_head, "table", np.full(2, 3.0)),
    "a module with the same weights": lambda m: setattr(m, "lm_head", Negated(m.lm_head.linear)),
    "a class": lambda model: object.__setattr__(model.lm_head, "__class__", Scaled),
}


@pytest.mark.slow
def test_no_attribute_goes_stale(traces):
    model = tiny_model("hy_v4", num_hidden_layers=1)
    model.lm_head = Scaled(model.lm_head)
    attention_of(model).o_proj = adapter = LoRALinear.from_base(attention_of(model).o_proj).eval()
    adapter.lora_b = mx.full(adapter.lora_b.shape, 0.1)
    twins = Twins(model)
    twins.error(20, *[1] * 6)
    for count, (name, change) in enumerate(CHANGES.items(), 2):
        for model in twins.models:
            change(model)
        assert twins.error(*[1] * 5) < 1e-4 and sum(traces) == count, name


def test_a_model_that_never_holds_still_says_so(traces, monkeypatch):
    monkeypatch.setattr(tracing, "MAX_CHANGES", 4)
    model = tiny_model("hy_v4", num_hidden_layers=1)
    cache = model.new_cache()
    with pytest.warns(TracingWarning, match="changes at every step"):
        for model.lm_head.calls in range(4):
            Network.__call__(model, random_tokens(1), cache)


@pytest.mark.parametrize("marked", [False, True])
def test_a_layer_of_the_users_own_is_called_at_every_step(traces, marked):
    seen = []

    class Probe(Scaled):
        def __call__(self, x):
            seen.append(x.sum().item())
            return super().__call__(x)

    if marked:
        Probe.traceable = False
    model = tiny_model("hy_v4", num_hidden_layers=1)
    model.lm_head, cache = Probe(model.lm_head), model.new_cache()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(9):
            Network.__call__(model, random_tokens(1), cache)
    assert len(seen) == 9
    assert ["Probe" in str(each.message) for each in caught] == [True] * (not marked)


def test_any_function_of_a_step_can_be_traced(traces):
    def both(model, step, factor):
        logits = Network._pass(model, step)
        return [logits * factor, logits.argmax(-1)]

    twins = Twins(tiny_model("hy_v4", num_hidden_layers=1))
    (model, twin), (cache, twins_cache) = twins.models, twins.caches
    for seed in range(1, 8):
        token = random_tokens(1, seed=seed)
        with cache.advancing(token.shape, token, True) as step:
            results = model.replays(model, both, step, None, mx.array(seed))
        expected = Network.__call__(twin, token, twins_cache)
        assert relative_error(results[0], seed * expected) < 1e-4
        assert results[1] == expected.argmax()
    assert sum(traces) == 1


@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_the_first_trace_is_checked_against_a_build(traces, monkeypatch, fault):
    def faulty(self, step, *rest, build=Network._pass):
        logits = build(self, step, *rest)
        if traces[-1] and fault == "raises":
            raise RuntimeError("too many buffers")
        return -logits if traces[-1] and fault else logits

    monkeypatch.setattr(Network, "_pass", faulty)
    monkeypatch.setattr(tracing, "kernel_mode", lambda: "auto")
    twins = Twins(tiny_model("hy_v4", num_hidden_layers=1))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert twins.error(20, *[1] * 12) < 1e-4
    assert ["self-check" in str(each.message) for each in caught] == [True] * bool(fault)
    assert (traces.count(False) == 2 * 13) == bool(fault)


def test_a_replay_is_as_bulky_as_its_builds(traces, monkeypatch):
    model, heard = tiny_model("hy_v4"), []
    cache = model.new_cache()
    monkeypatch.setattr(slices, "BULKY_ELEMENTS", 0)
    for _ in range(8):
        heard.clear()
        with slices.on_bulky(lambda: heard.append(True)):
            Network.__call__(model, random_tokens(1), cache)
    assert len(traces) < 8 and heard


def test_a_build_that_waits_still_writes_the_cache_in_place(traces, monkeypatch):
    model = tiny_model("hy_v4")
    cache = model.new_cache()
    mx.eval(Network.__call__(model, random_tokens(20), cache))
    monkeypatch.setattr(slices, "MAX_SCRATCH_ELEMENTS", 1)

    def addresses():
        mx.synchronize()
        return [raw_bytes(array).ctypes.data for array in cache.arrays()]

    before = addresses()
    mx.eval(Network.__call__(model, random_tokens(2), cache))
    assert addresses() == before
