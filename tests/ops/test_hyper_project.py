import mlx.core as mx
import pytest

from devtools.graphcount.scratch import rejecting
from devtools.tiny import random_tokens, tiny_model
from mlx_hyds.checkpoint.formats import MXFP8, Affine, Dense
from mlx_hyds.ops.hyper_project import hyper_project
from mlx_hyds.ops.project import Float32
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.agreement import arrays_in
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


def test_the_self_check_passes(unchecked_mac):
    launcher = hyper_project.launcher_for(*arguments(*CALLS["all 31 buffers"]))
    assert hyper_project.check(launcher) == verdicts.PASSED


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
