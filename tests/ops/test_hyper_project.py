import mlx.core as mx
import mlx.nn as nn
import pytest

from devtools.graphcount.scratch import rejecting
from devtools.tiny import random_tokens, tiny_model
from mlx_hyds.checkpoint.formats import MXFP8, Affine, Dense
from mlx_hyds.ops.hyper_connection import hyper_connect
from mlx_hyds.ops.hyper_project import hyper_project
from mlx_hyds.ops.project import Float32
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.agreement import arrays_in
from mlx_hyds.ops.runtime.dispatch import recording
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.linears import ExampleLinear
from mlx_hyds.tools.inspection import inspect
from tests.ops.test_hyper_connection import INDEPENDENT, SINKHORN, parameters, pending

BF16 = mx.bfloat16


def arguments(rows, dims, dtype, parts, *results):
    """Each of `results` is a layer's outputs and format, or a list of those for a `Float32`."""
    draw = Draw()

    def layer(outputs, form):
        return ExampleLinear(draw, (outputs, dims), form)

    linears = [Float32(*(layer(*x) for x in r)) if type(r) is list else layer(*r) for r in results]
    rule, norm = SINKHORN if parts == 3 else INDEPENDENT, draw.norm(dims, dtype, 1e-6)
    streams = pending(draw, rows, 4, dims, dtype, parts == 3)
    return streams, *parameters(draw, 4, dims, parts), rule, norm, *linears


EIGHT = Affine(BF16, 8, 32)
CALLS = {
    "Flash's router": ((1, 2), 4096, BF16, 3, [(256, Dense(BF16))]),
    "all 31 buffers": (
        (2, 2),
        160,
        BF16,
        3,
        (401, EIGHT),
        (37, EIGHT),
        [(70, EIGHT)] * 4,
        [(5, EIGHT)],
    ),
    "no mixing": ((1, 1), 96, mx.float32, 2, (130, MXFP8), [(9, Dense(mx.float32))]),
}


@pytest.mark.parametrize("call", CALLS)
def test_has_the_bits_of_the_three_launches_that_it_replaces(metal, call):
    args = arguments(*CALLS[call])
    fused = hyper_project(*args)
    assert metal.launches == {"hyper_mix": 1, "hyper_collapse": 1}
    separate = hyper_project.definition(*args)
    assert metal.launches["project"] == 1
    for ours, theirs in zip(arrays_in(fused), arrays_in(separate), strict=True):
        assert ours.dtype == theirs.dtype and mx.array_equal(ours, theirs)


def with_last_layer(rows, dims, dtype, parts, form):
    """The arguments of `hyper_project`, for streams that wait for a layer of this format."""
    streams, *rest = arguments(rows, dims, dtype, parts, [(9, Dense(dtype))])
    draw = Draw()
    layer = ExampleLinear(draw, (dims, 544), form)
    return streams.add(draw.normal([*rows, 544], dtype), layer), *rest


@pytest.mark.parametrize(
    ("op", "call", "every_variant"),
    [
        (hyper_project, ((1, 1), 2176, BF16, 3, MXFP8), False),  # more slices than lanes
        (hyper_connect, ((1, 3), 64, BF16, 3, EIGHT), True),
        (hyper_connect, ((2, 7), 128, mx.float32, 2, Dense(mx.float32)), False),
    ],
)
def test_a_last_layer_has_the_bits_of_its_own_launch(metal, op, call, every_variant):
    streams, *rest = with_last_layer(*call)
    rest = rest if op is hyper_project else rest[:-1]
    separate = arrays_in(op(streams.projected(), *rest))
    for launcher in op.launchers_for(streams, *rest)[: None if every_variant else 1]:
        metal.launches.clear()
        fused = arrays_in(launcher(streams, *rest))
        assert metal.launches == {"hyper_mix": 1, "hyper_collapse": 1}
        for ours, theirs in zip(fused, separate, strict=True):
            assert ours.dtype == theirs.dtype and mx.array_equal(ours, theirs)


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __call__(self, *args):
        return 2 * self.inner(*args)


def test_a_wrapper_or_subclass_of_an_attention_sees_its_whole_output():
    model, tokens = tiny_model("deepseek_v4"), random_tokens(3)
    block = model.model.layers[0]
    attention, kind = block.attn, type(block.attn)
    with recording() as calls:
        usual = model(tokens)
    assert any(x.op is hyper_project and x.args[0].last_layer is attention.wo_b for x in calls)

    block.attn = Doubled(attention)
    wrapped = model(tokens)
    block.attn = attention
    members = {"__call__": lambda self, *args: 2 * kind.__call__(self, *args)}
    object.__setattr__(attention, "__class__", type("Subclass", (kind,), members))
    subclassed = model(tokens)
    object.__setattr__(attention, "__class__", kind)
    attention.wo_b.weight = 2 * attention.wo_b.weight
    expected = model(tokens)
    assert not mx.allclose(expected, usual, atol=1e-3)
    assert mx.allclose(wrapped, expected, atol=1e-5)
    assert mx.allclose(subclassed, expected, atol=1e-5)


@pytest.mark.parametrize("last_layer", [False, True])
def test_the_self_check_passes(unchecked_mac, last_layer):
    args = arguments(*CALLS["all 31 buffers"])
    if last_layer:
        args = with_last_layer((1, 2), 128, BF16, 3, EIGHT)
    assert hyper_project.check(hyper_project.launcher_for(*args)) == verdicts.PASSED


def test_it_stops_where_repeating_would_cost_more_than_a_launch():
    def fuses(rows):
        return hyper_project.key(*arguments((1, rows), *CALLS["Flash's router"][1:])) is not None

    assert fuses(4) and not fuses(5)


def test_a_model_fuses_only_what_project_would_run(metal):
    model, tokens = tiny_model("hy_v4", num_hidden_layers=2), random_tokens(2)
    fused = inspect(model, tokens)
    assert len(fused.hidden_states) == 3
    launched = metal.launches["project"]
    with rejecting(["hyper_project"]):
        separate = inspect(model, tokens)
    assert metal.launches["project"] == 2 * launched + 1  # the router of the second layer
    assert len(separate.hidden_states) == 3 and mx.array_equal(separate.logits, fused.logits)
    metal.log.clear()
    with rejecting(["project"]):
        model(tokens)
    assert {x.threadgroups for x in metal.log if x.name == "hyper_collapse"} == {4, 2}
