"""Linear layers with results in float32, such as routers and compressors, on many rows."""

from collections.abc import Iterator, Sequence
from itertools import chain

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Race
from mlx_hyds.ops.runtime.layer_table import LayerTable, fits_one_launch
from mlx_hyds.ops.runtime.linears import MAX_ROWS, Layout, layout_of
from mlx_hyds.ops.runtime.samples import Draw, Sample
from mlx_hyds.ops.runtime.tensor_units import tile_variants

# MLX first copies inputs and weights to float32, in several launches a layer. In a longer step
# than this, that is small beside the products.
MAX_TURN = 1024
ROWS, OWNED, SIMDGROUPS = 32, 32, 4  # of a threadgroup


@Op
def project_float32(x: mx.array, *groups: Sequence[nn.Module]) -> list[mx.array]:
    """For each group of linear layers, their outputs on x [B, L, D] joined end to end."""
    wide = x.astype(mx.float32)
    return [mx.concatenate([linear(wide) for linear in group], axis=-1) for group in groups]


def _factor_type(dtype: mx.Dtype, groups: Sequence[Sequence[Layout]]) -> mx.Dtype:
    """The inputs' type if it holds every weight exactly, and otherwise float32."""
    forms = [layout.format for layout in chain(*groups)]
    dense = all(form.mode == "dense" and form.dtype == dtype for form in forms)
    return dtype if dense else mx.float32


@project_float32.launcher
class ProjectFloat32(Launcher):
    @staticmethod
    def key(x: mx.array, *groups: Sequence[nn.Module]) -> tuple | None:
        if not MAX_ROWS < x.shape[0] * x.shape[1] <= MAX_TURN:
            return None
        layouts = [(*map(layout_of, group),) for group in groups]
        flat = list(chain(*layouts))
        if not flat or None in flat or not fits_one_launch(len(flat), len(groups)):
            return None
        return x.dtype, *layouts

    @staticmethod
    def race(dtype: mx.Dtype, *groups: Sequence[Layout]) -> Race:
        name = f"short prefill {', '.join(map(str, chain(*groups)))}"
        return Race(name, [*tile_variants(_factor_type(dtype, groups)), PLAIN])

    def __init__(self, dtype: mx.Dtype, *groups: Sequence[Layout], tensor_units: bool) -> None:
        self.dtype, self.groups, self.table = dtype, groups, LayerTable(groups)
        self.width = groups[0][0].width
        self.kernel = Kernel(
            "project_float32",
            ["x", "tokens", *self.table.inputs],
            self.table.outputs,
            {"LAYERS": self.table.macro, "TENSOR_UNITS": int(tensor_units)},
            T=dtype,
            Factor=_factor_type(dtype, groups),
            WIDTH=self.width,
            ROWS=ROWS,
            SIMDGROUPS=SIMDGROUPS,
        )

    def __call__(self, x: mx.array, *groups: Sequence[nn.Module]) -> list[mx.array]:
        batch, length, _ = x.shape
        inputs = [x, scalar(batch * length), *self.table.arrays(chain(*groups))]
        shapes = [(batch, length, width) for width in self.table.widths]
        grid = ceil_div(batch * length, ROWS), self.table.threadgroups(OWNED), 1
        return self.kernel(inputs, shapes, [mx.float32] * len(shapes), grid, SIMDGROUPS * LANES)

    def samples(self, draw: Draw) -> Iterator[Sample]:
        groups = [[layout.sample(draw, OWNED + 11) for layout in group] for group in self.groups]
        yield Sample(draw.normal([1, ROWS + 5, self.width], self.dtype, 3.0), *groups)
