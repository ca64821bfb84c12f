"""What the loop of metal/gemm.h, or of gemm_int8.h, issues on tensor units for each weight."""

import mlx.core as mx

from mlx_hyds.checkpoint.formats import Format
from mlx_hyds.ops.runtime.dispatch import forcing, plain
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.linears import Layout, MlpLayout
from mlx_hyds.ops.sorted_experts import sorted_experts

from .counting import counting
from .instructions import Counts

DTYPE = mx.float16  # the simulator rounds to bfloat16 in software, which would be counted
TILE_ROWS, WIDTH, HIDDEN = 64, 512, 32


def of_tile(form: Format, rows: int = TILE_ROWS, *, int8: bool) -> Counts:
    """With so many `rows` in a tile of 64: the counts at twice `WIDTH`, less those at `WIDTH`.

    They are of `sorted_experts_up`. The other kernels on these headers have the same loop.
    """
    total, form = Counts(), form.with_dtype(DTYPE)
    variant = {"rows": TILE_ROWS, "tensor_units": True} | ({"int8": True} if int8 else {})
    for sign, width in ((-1, WIDTH), (1, 2 * WIDTH)):
        draw, wide = Draw(), Layout(form, (HIDDEN, width))
        narrow = Layout(form.for_width(HIDDEN), (width, HIDDEN))
        routed = MlpLayout(wide, wide, narrow, 10.0).example(draw, 1)
        experts = mx.zeros((rows, 1), mx.int32)
        arguments = draw.normal([rows, width], DTYPE), experts, experts + 1.0, routed, None, int8
        with counting() as launches, plain(), forcing(**variant):
            sorted_experts.launcher_for(*arguments)(*arguments)
        counts = dict(launches)["sorted_experts_up"]
        total.update({kind: sign * n / (2 * HIDDEN * WIDTH) for kind, n in counts.items()})
    return total
