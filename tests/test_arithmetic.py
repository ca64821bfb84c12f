"""The counter of operations, and the limits that it holds the kernels to."""

import mlx.core as mx
import pytest

from devtools.arithmetic import counting
from devtools.arithmetic.experts import of_chunk
from devtools.arithmetic.instructions import cost_of
from devtools.arithmetic.matvecs import (
    FORMATS,
    TRELLIS_FORMATS,
    of_experts,
    of_mlx,
    of_project,
    registers_of_project,
)
from devtools.arithmetic.registers import peak_registers
from devtools.metalsim.intercept import HAS_GPU
from devtools.metalsim.kernels import run
from mlx_hyds.ops.runtime.dispatch import forcing

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the counter runs in the simulator")


def test_a_loop_costs_what_its_source_says():
    source = """
        float sum = 0.0f;
        for (int k = 0, n = steps; k < n; k++) sum = fma(sum, float(x[k]), simd_shuffle(sum, 1));
        out[i] = sum;
    """
    with counting() as launches:
        for steps in (8, 9):
            run(source, x=mx.ones(16, mx.bfloat16), steps=mx.array(steps))
    step = launches[1][1] - launches[0][1]
    # The product, the loop's count and its test; the widening; the shuffle.
    assert step == {"alu": 3 * 64, "shift": 64, "simd": 2 * 64, "loaded_bytes": 2 * 64}


def test_an_unknown_instruction_is_not_free():
    with pytest.raises(ValueError, match="no cost"):
        cost_of("  %1 = tail call float @erff(float %0)")


@pytest.mark.slow
def test_a_value_holds_its_register_through_a_loop_that_precedes_its_use():
    function = """
  %2 = load float, ptr %0
  %3 = load half, ptr %0
  br label %4
4:
  %5 = phi i32 [ 0, %1 ], [ %7, %4 ]
  %6 = load i64, ptr %0
  store i64 %6, ptr %0
  %7 = add i32 %5, 1
  %8 = icmp eq i32 %7, 9
  br i1 %8, label %9, label %4
9:
  %10 = fpext half %3 to float
  %11 = fadd float %2, %10
  store float %11, ptr %0
"""
    assert peak_registers(function) == 1 + 0.5 + 1 + 2


@pytest.mark.parametrize("side", ["outs", "rows"])
def test_a_halved_tile_takes_fewer_registers(side):
    form = FORMATS["mxfp8"]
    assert registers_of_project(form, 8, halved=side) <= registers_of_project(form, 8) - 16


def test_packing_spares_a_row_much_of_its_loads():
    def loaded(**variant):
        with forcing(**variant):
            two, four = (of_project(FORMATS["mxfp8"], n).loop["loaded_bytes"] for n in (2, 4))
        return (four - two) / 2

    assert loaded() < 0.6 * loaded(packed=False)


@pytest.mark.parametrize(("rows", "most"), [(4, 8), (6, 10.5)])
@pytest.mark.parametrize("name", ["affine 4", "affine 5", "mxfp8"])
def test_a_verify_is_not_bound_by_arithmetic(name, rows, most):
    assert rows < of_project(FORMATS[name], rows, normed=True).loop.operations <= most


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if form.bits])
def test_one_row_takes_no_more_than_mlx(name):
    assert 1 < of_project(FORMATS[name], 1).loop.operations <= of_mlx(FORMATS[name]).loop.operations


@pytest.mark.parametrize("name", TRELLIS_FORMATS)
def test_a_trellis_weight_takes_few_operations(name):
    loop, whole = of_experts(TRELLIS_FORMATS[name], 1)
    assert 1 < loop.operations < whole.operations <= 6.5


@pytest.mark.parametrize("tokens", [32, 128, 512])
def test_a_short_chunk_reads_its_experts_about_once(tokens):
    assert 1 <= of_chunk(tokens, 6, skew=1.0).weight_bytes <= 1.1


def test_a_chunk_multiplies_little_padding():
    assert 1 <= of_chunk(2048, 6, skew=1.0, rows=32, tensor_units=False).flops <= 1.15
