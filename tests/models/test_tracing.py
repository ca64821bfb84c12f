"""The simulator turns `mx.compile` off, so there a trace's function runs each time, on what the
trace would be given. The tests with `traces` have MLX really trace, on the plain ops."""

import copy
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_map
from mlx_lm.tuner.lora import LoRALinear

from devtools.metalsim import simulate
from devtools.tiny import random_tokens, relative_error, tiny_model
from mlx_hyds.cache.buffers import Packing
from mlx_hyds.models import network
from mlx_hyds.models.network import Network
from mlx_hyds.ops.runtime.dispatch import recording


@pytest.fixture
def builds(monkeypatch):
    """For each pass through the layers, whether it was a trace's."""
    passes, build = [], Network._pass

    def counted(self, step, *rest):
        passes.append(not hasattr(step, "on_host"))
        return build(self, step, *rest)

    monkeypatch.setattr(Network, "_pass", counted)
    return passes


@pytest.fixture
def traces(monkeypatch, builds):
    if mx.default_device() == mx.cpu and not shutil.which("g++"):
        pytest.skip("on the CPU, MLX traces nothing without g++")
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

    def errors(self, *lengths, batch=1):
        found = []
        for length in lengths:
            self.fed += 1
            tokens = random_tokens(length, batch=batch, seed=self.fed)
            pairs = zip(self.models, self.caches, strict=True)
            found.append(relative_error(*(Network.__call__(m, tokens, c) for m, c in pairs)))
        return found


@pytest.mark.parametrize(("model_type", "drafter"), [("deepseek_v4", "dspark"), ("hy_v4", "mtp")])
def test_replayed_kernels_give_the_same_bits(monkeypatch, builds, model_type, drafter):
    monkeypatch.setenv("MLX_HYDS_KERNELS", "on")
    twins = Twins(tiny_model(model_type, drafter=drafter))
    with simulate(checked=False):
        assert not any(twins.errors(110, *[1] * 24, *[4] * 5))
        for cache in twins.caches:
            cache.trim(3)
        assert not any(twins.errors(4, 1))
    assert sum(builds) > 10
    for name, buffer in twins.caches[1].store.buffers.items():
        assert mx.array_equal(buffer.parts[0], twins.caches[0].store.buffers[name].parts[0])


def test_a_recording_sees_every_step(metal):
    model = tiny_model("hy_v4", num_hidden_layers=1)
    cache, counts = model.new_cache(), []
    for _ in range(7):
        with recording() as calls:
            Network.__call__(model, random_tokens(1), cache)
        counts.append(len(calls))
    assert len(set(counts)) == 1 and not model.replays._kinds


def test_traces_are_few_while_buffers_grow_and_groups_close(traces):
    layers = {"num_hidden_layers": 1, "compress_ratios": [4], "hc_sinkhorn_iters": 1}
    twins = Twins(tiny_model("deepseek_v4", **layers))
    assert max(twins.errors(990, *[1] * 70, batch=2)) < 1e-4
    assert sum(traces) == 4  # closing a group or not, before and after 256 entries
    assert len(traces) < 71 + 30


def test_a_trace_follows_weights_adapters_and_packing(traces):
    twins = Twins(tiny_model("hy_v4", num_hidden_layers=1))
    assert max(twins.errors(20, *[1] * 6)) < 1e-4 and sum(traces) == 1
    for model in twins.models:
        model.update(tree_map(lambda weight: weight * 1.5, model.parameters()))
    assert max(twins.errors(1)) < 1e-4 and sum(traces) == 1

    for model in twins.models:
        attention = model.model.layers[0].self_attn
        attention.o_proj = adapter = LoRALinear.from_base(attention.o_proj).eval()
        adapter.lora_a, adapter.lora_b = (
            mx.full(x.shape, 0.1) for x in (adapter.lora_a, adapter.lora_b)
        )
    assert max(twins.errors(1, 1)) < 1e-4 and sum(traces) == 2

    for cache in twins.caches:
        cache.pack(Packing(32, 8))
    assert max(twins.errors(*[1] * 6)) < 1e-2 and sum(traces) == 3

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
    twins.errors(20, *[1] * 4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Network, "logits", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        Network.__call__(model, random_tokens(1), cache)
    assert traces[-1]
    assert max(twins.errors(*[1] * 6)) < 1e-4


def test_a_layer_of_the_users_own_is_called_at_every_step(traces):
    seen = []

    class Probe(nn.Linear):
        def __call__(self, x):
            seen.append(x.sum().item())
            return super().__call__(x)

    model = tiny_model("hy_v4", num_hidden_layers=1)
    model.lm_head, cache = Probe(64, 320), model.new_cache()
    for _ in range(9):
        Network.__call__(model, random_tokens(1), cache)
    assert len(seen) == 9
