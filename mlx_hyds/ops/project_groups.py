"""A linear layer with a separate matrix for each head, or each group of heads."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.multiply_chunk import multiply_chunk
from mlx_hyds.ops.runtime.dispatch import Op, kernel_mode
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, Shape, ceil_div
from mlx_hyds.ops.runtime.launcher import Launcher, Trial
from mlx_hyds.ops.runtime.linears import (
    MATVEC_VARIANTS,
    MAX_OUTS,
    MAX_ROWS,
    SIMDGROUPS,
    Layout,
    example_rows,
    layout_of,
    sharers_for,
    tile_for,
    tiling,
)


def _gated(y: mx.array, gate: mx.array) -> mx.array:
    return (y * mx.sigmoid(gate.astype(mx.float32))).astype(y.dtype)


# For prefill: one launch, and no float32 copies. On a CPU, compiling would take seconds.
_gated_at_once = mx.compile(_gated, shapeless=True)


@Op
def project_groups(
    x: mx.array,
    linear: nn.Module,
    *,
    bypass: int = 0,
    gate: mx.array | None = None,
    int8: bool = False,
) -> mx.array:
    """[B, L, G, in + bypass] to [B, L, G, out + bypass], by a `MultiLinear` of [G, out, in].

    The last `bypass` channels are carried over unchanged. The result is multiplied by
    `sigmoid(gate)`, which has its shape. `int8` allows a prompt's product to round its inputs.
    """
    y = multiply_chunk(x[..., : x.shape[-1] - bypass], linear, int8)
    if bypass:
        y = mx.concatenate([y, x[..., -bypass:]], axis=-1)
    if gate is not None:
        y = _gated(y, gate) if kernel_mode() == "off" else _gated_at_once(y, gate)
    return y


@project_groups.launcher
class ProjectGroups(Launcher):
    @staticmethod
    def key(
        x: mx.array,
        linear: nn.Module,
        *,
        bypass: int = 0,
        gate: mx.array | None = None,
        int8: bool = False,
    ) -> tuple | None:
        shape = x.shape
        if not 0 < shape[0] * shape[1] <= MAX_ROWS:
            return None
        if (layout := layout_of(linear)) is None or layout.outputs < MAX_OUTS:
            return None
        return shape, x.dtype, layout, bypass, gate is not None

    @staticmethod
    def trial(shape: Shape, dtype: mx.Dtype, layout: Layout, bypass: int, gated: bool) -> Trial:
        return Trial(f"decode {layout}", MATVEC_VARIANTS)

    def __init__(
        self,
        shape: Shape,
        dtype: mx.Dtype,
        layout: Layout,
        bypass: int,
        gated: bool,
        outs: int,
        staged: bool,
        halved: str = "",
        packed: bool = True,
    ) -> None:
        batch, length, groups, _ = shape
        self.dtype, self.layout, self.bypass, self.gated = dtype, layout, bypass, gated
        rows = batch * length
        self.rows, sharers = rows, sharers_for(rows) if staged else 0
        tile, outs = tiling(rows, outs, halved)
        simdgroups = sharers or SIMDGROUPS
        self.sizes = mx.array([rows, groups, layout.outputs])
        self.shapes = [(batch, length, groups, layout.outputs + bypass)]
        self.groups = ceil_div(rows, tile), ceil_div(layout.outputs, outs * simdgroups), groups
        self.threads = simdgroups * LANES
        self.kernel = Kernel(
            "project_groups",
            ["x", "sizes", *layout.format.inputs("w"), *(["gate"] if gated else [])],
            ["out"],
            {"MATRICES": layout.format.reader("w"), "GATED": int(gated)},
            T=dtype,
            WIDTH=layout.width,
            BYPASS=bypass,
            TILE=tile,
            OUTS=outs,
            SIMDGROUPS=simdgroups,
            SHARERS=sharers,
            PACKED=packed and sharers > 0 and dtype == mx.bfloat16,
        )

    def __call__(
        self,
        x: mx.array,
        linear: nn.Module,
        *,
        bypass: int = 0,
        gate: mx.array | None = None,
        int8: bool = False,
    ) -> mx.array:
        inputs = [x, self.sizes, *self.layout.arrays(linear)]
        if gate is not None:
            inputs.append(gate)
        return self.kernel(inputs, self.shapes, [self.dtype], self.groups, self.threads)[0]

    def examples(self, draw: Draw) -> Iterator[Example]:
        groups, outputs, bypass = 3, 67, self.bypass
        linear = self.layout.example(draw, groups, outputs)
        for rows in example_rows(tile_for(self.rows)):
            x = draw.normal([1, rows, groups, self.layout.width + bypass], self.dtype)
            gate = draw.normal([1, rows, groups, outputs + bypass], self.dtype)
            yield Example(x, linear, bypass=bypass, gate=gate if self.gated else None)
