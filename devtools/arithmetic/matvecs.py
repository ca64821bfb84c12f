"""Operations per weight of our matvec kernels, and of MLX's, from the headers in its wheel."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from devtools.metalsim.intercept import Call, Kernel, intercept
from mlx_hyds.checkpoint.formats import MXFP4, MXFP8, Affine, Dense, Format, Trellis
from mlx_hyds.ops.experts import mix_experts
from mlx_hyds.ops.project import project
from mlx_hyds.ops.runtime.dispatch import forcing
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.linears import ExampleLinear, Layout, MlpLayout

from .counting import UNROLL, counting, registers_of
from .instructions import Counts

DTYPE = mx.bfloat16
FORMATS = {
    "bfloat16": Dense(DTYPE),
    "mxfp4": MXFP4,
    "mxfp8": MXFP8,
    **{f"affine {bits}": Affine(DTYPE, bits, 64) for bits in (2, 3, 4, 5, 6, 8)},
}
TRELLIS_FORMATS = {f"trellis {bits}": Trellis(DTYPE, bits, 512) for bits in (2, 3, 4)}
WIDTH = 1024  # of Flash's `wq_b`, the narrowest of the large matrices
OUTPUTS = 1024
HEADERS = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"


class PerWeight(NamedTuple):
    """`loop` is all that grows with the width: the counts at twice `WIDTH` less those at `WIDTH`.

    `whole` is the launch at `WIDTH`, with the work before and after its loops.
    """

    loop: Counts
    whole: Counts


def example_experts(draw: Draw, form: Format, count: int, dims: int, hidden: int) -> nn.Module:
    wide, narrow = Layout(form, (hidden, dims)), Layout(form, (dims, hidden))
    return MlpLayout(wide, wide, narrow, 10.0).example(draw, count)


def of_project(form: Format, rows: int, normed: bool = False) -> PerWeight:
    def run(width: int) -> int:
        draw = Draw()
        norm = draw.norm(width, DTYPE, 1e-6) if normed else None
        arguments = (
            draw.normal([1, rows, width], DTYPE),
            ExampleLinear(draw, (OUTPUTS, width), form),
        )
        project.launcher_for(*arguments, norm=norm)(*arguments, norm=norm)
        return OUTPUTS * width

    return _per_weight(run)


def registers_of_project(form: Format, rows: int, **variant: object) -> float:
    """The most registers that a thread of this variant fills at once."""
    draw, peaks = Draw(), []

    def note(kernel: Kernel, call: Call) -> list[mx.array]:
        peaks.append(registers_of(kernel, call))
        return [*map(mx.zeros, call.output_shapes, call.output_dtypes)]

    arguments = draw.normal([1, rows, WIDTH], DTYPE), ExampleLinear(draw, (OUTPUTS, WIDTH), form)
    with intercept(note), forcing(**variant):
        project.launcher_for(*arguments)(*arguments)
    return max(peaks)


def of_experts(form: Format, rows: int) -> PerWeight:
    """Of `experts_up`, for an expert that all the `rows` chose. `experts_down` has its loop."""

    def run(width: int) -> int:
        draw, hidden = Draw(), max(128, form.group_size)
        mlp = example_experts(draw, form, 1, width, hidden)
        x, experts = draw.normal([1, rows, width], DTYPE), mx.zeros((1, rows, 1), mx.int32)
        arguments = x, experts, mx.ones(experts.shape), mlp, None
        mix_experts.launcher_for(*arguments)(*arguments)
        return 2 * hidden * width

    return _per_weight(run, "experts_up")


def of_mlx(form: Format) -> PerWeight:
    """Of `qmv_fast`, which multiplies one row by a quantized matrix."""
    affine = form.mode == "affine"
    function = "qmv_fast_impl" if affine else "fp_qmv_fast_impl"
    sizes = f"{form.group_size}, {form.bits}{'' if affine else ', false'}"
    source = f"""{function}<bfloat16_t, {sizes}>(
        w, scales, {"biases" if affine else "nullptr"}, x, y, width, outputs,
        threadgroup_position_in_grid, simdgroup_index_in_threadgroup, thread_index_in_simdgroup);"""
    inputs = ["x", "width", "outputs", "w", "scales", "biases"][: 5 + affine]
    header = _mlx_header("quantized.h" if affine else "fp_quantized.h", function)
    kernel = mx.fast.metal_kernel("qmv_fast", inputs, ["y"], source, header)

    def run(width: int) -> int:
        draw, outputs = Draw(), 64
        x, linear = draw.normal([1, width], DTYPE), ExampleLinear(draw, (outputs, width), form)
        arrays = [linear[name] for name in ("weight", "scales", "biases") if name in linear]
        kernel(
            inputs=[x, mx.array(width), mx.array(outputs), *arrays],
            output_shapes=[(1, outputs)],
            output_dtypes=[DTYPE],
            grid=(64, outputs // 8, 1),
            threadgroup=(64, 1, 1),
        )
        return outputs * width

    return _per_weight(run)


def _mlx_header(name: str, last: str) -> str:
    """MLX's header up to the function `last`. Loops of fixed length are unrolled, as ours are."""
    text = (HEADERS / name).read_text()
    text = text[: text.index("\n}\n", text.index(f" {last}(")) + 3]
    text = re.sub(r'#include ".*/(.*)"', lambda path: (HEADERS / path[1]).read_text(), text)
    text = re.sub(r"#pragma .*|.*function_constant.*|(?<=\)) thread(?= \{)", "", text)
    fixed = r"for \(int \w+ = 0; \w+ < \(?(values_per_thread|results_per_simdgroup)"
    unused = "float quad_sum(float);\n"  # which the shim lacks
    return unused + re.sub(fixed, lambda loop: f"{UNROLL} {loop[0]}", text)


def _per_weight(run: Callable[[int], int], only: str | None = None) -> PerWeight:
    """`run(width)` launches kernels and returns the number of weights that they read."""
    totals = []
    for width in (WIDTH, 2 * WIDTH):
        with counting() as launches:
            weights = run(width) * WIDTH // width
        totals.append(Counts())
        for name, counts in launches:
            if only in (None, name):
                totals[-1].update({kind: count / weights for kind, count in counts.items()})
    narrow, wide = totals
    wide.subtract(narrow)
    return PerWeight(wide, narrow)
