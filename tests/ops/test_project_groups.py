import mlx.core as mx
import pytest
from mlx_lm.models.mla import MultiLinear

from mlx_hyds.checkpoint.formats import MXFP8, Affine, Dense
from mlx_hyds.ops.multiply_chunk import multiply_chunk
from mlx_hyds.ops.project_groups import project_groups
from mlx_hyds.ops.runtime.dispatch import Overrides, override, usable_gpu
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.linears import ExampleLinear
from tests.ops.compare import assert_matches_definition, assert_variants_match_definition
from tests.ops.layers import DTYPES, assert_rows_stand_alone


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "form", "bypass", "gated"),
    [
        ((2, 1024, 4096), MXFP8, 0, False),
        ((4, 512, 192), Dense(mx.bfloat16), 64, False),
        ((4, 256, 512), MXFP8, 0, True),
    ],
    ids=["wo_a", "embed_q", "unembed_out"],
)
def test_real_sizes(metal, shape, form, bypass, gated, dtype):
    draw, (groups, outputs, width) = Draw(), shape
    x = draw.normal([1, 1, groups, width + bypass], dtype)
    gate = draw.normal([1, 1, groups, outputs], dtype) if gated else None
    linear = ExampleLinear(draw, shape, form)
    assert_matches_definition(project_groups, x, linear, bypass=bypass, gate=gate)


@pytest.mark.parametrize("rows", [3, 13])
@pytest.mark.parametrize("bits", [None, 6])
def test_ragged_rows_with_bypass_and_gate(metal, rows, bits):
    draw, linear = Draw(), MultiLinear(96, 21, 3)
    linear = linear.to_quantized(32, bits) if bits else linear
    x, gate = draw.normal([rows, 1, 3, 96 + 38]), draw.normal([rows, 1, 3, 21 + 38])
    assert_matches_definition(project_groups, x, linear, bypass=38, gate=gate)
    assert metal.log[0].bytes_read.get("w", 0) <= linear.weight.nbytes * 24 / 21 * -(-rows // 8)
    assert_rows_stand_alone(
        lambda x, gate: project_groups(x, linear, bypass=38, gate=gate), x, gate
    )


@pytest.mark.parametrize(
    ("form", "tensor_units"),
    [(MXFP8, False), (Affine(mx.bfloat16, 5, 32), usable_gpu().tensor_units)],
    ids=str,
)
def test_a_prompts_groups_are_multiplied_where_they_lie(form, tensor_units, metal):
    draw, before = Draw(), override(Overrides(gpu=usable_gpu()._replace(tensor_units=tensor_units)))
    linear, x = ExampleLinear(draw, (3, 160, 96), form), draw.normal([2, 35, 3, 96], mx.bfloat16)
    try:
        assert_variants_match_definition(multiply_chunk, x, linear, False)
    finally:
        override(before)
    assert metal.launches == {"multiply_chunk": 2}
    assert not multiply_chunk.launches(x, linear, False)  # until it has won its trial
