"""Expert dispatch: gate, up and clamp; then down, weight and sum."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, Shape, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import Launcher
from mlx_hyds.ops.runtime.linears import MAX_ROWS, SIMDGROUPS, THREADS, Layout, layout_of, tiling
from mlx_hyds.ops.runtime.samples import Draw, Sample
from mlx_hyds.ops.sum_experts import sum_experts
from mlx_hyds.ops.swiglu import swiglu

# MLX shares an expert's weights between rows only if the rows are sorted, which pays from here.
SORTED_FROM_ROWS = 64
# And only with this many rows per expert. Below that it runs a matvec per choice, as we do.
SHARED_FROM_ROWS_PER_EXPERT = 4
# Past this, MLX's sorted affine matmul has returned garbage on M5 (ml-explore/mlx#3856).
MAX_SORTED_ROWS = 32768
MAX_SLOTS = 15  # a simdgroup each, and one for the shared expert, in 512 threads

# The layouts of gate, up and down, and the limit.
FeedForward = tuple[Layout, Layout, Layout, float]


def _feed_forward(mlp: nn.Module, x: mx.array, *experts: mx.array, **options: bool) -> mx.array:
    gate, up = mlp.gate_proj(x, *experts, **options), mlp.up_proj(x, *experts, **options)
    return mlp.down_proj(swiglu(gate, up, mlp.limit), *experts, **options)


def _routed(mlp: nn.Module, x: mx.array, experts: mx.array) -> tuple[mx.array, mx.array]:
    """Outputs [T x k, D] for tokens [T, D] and their experts [T, k], and the row of each choice."""
    real = mx.maximum(experts, 0)
    if experts.size < SORTED_FROM_ROWS:
        outputs, places = _feed_forward(mlp, x[:, None, None], real), mx.arange(experts.size)
    else:
        order = mx.argsort(real.flatten())
        rows = x[order // experts.shape[1], None]
        outputs = _feed_forward(mlp, rows, real.flatten()[order], sorted_indices=True)
        places = mx.put_along_axis(order, order, mx.arange(order.size), axis=0).astype(mx.int32)
    places = mx.where(experts >= 0, places.reshape(experts.shape), -1)
    return outputs.reshape(experts.size, -1).astype(x.dtype), places


@Op
def mix_experts(
    x: mx.array, experts: mx.array, weights: mx.array, routed: nn.Module, shared: nn.Module | None
) -> mx.array:
    """The weighted sum of each token's `experts` [B, L, k], plus the shared expert, in float32.

    x is [B, L, D]. `routed` and `shared` have `gate_proj`, `up_proj`, `down_proj` and `limit`.
    An expert of -1 is skipped.
    """
    tokens, weights = x.flatten(0, 1), weights.flatten(0, 1)
    experts = mx.stop_gradient(experts).flatten(0, 1)

    def mix(span: slice) -> mx.array:
        outputs, places = _routed(routed, tokens[span], experts[span])
        always = None if shared is None else _feed_forward(shared, tokens[span])
        return sum_experts(outputs, places, weights[span], always)

    most = MAX_SORTED_ROWS // experts.shape[1]
    parts = [mix(slice(start, start + most)) for start in range(0, len(tokens), most)]
    return mx.concatenate(parts).reshape(x.shape)


def _describe(mlp: nn.Module) -> Any:
    gate, up, down = mlp["gate_proj"], mlp["up_proj"], mlp["down_proj"]
    return layout_of(gate), layout_of(up), layout_of(down), mlp.limit


@mix_experts.launcher
class MixExperts(Launcher):
    """Two launches. Within each tile of up to 8 rows, every chosen expert is read once."""

    @staticmethod
    def key(
        x: mx.array,
        experts: mx.array,
        weights: mx.array,
        routed: nn.Module,
        shared: nn.Module | None,
    ) -> tuple | None:
        shape = batch, length, top_k = experts.shape
        many, one = _describe(routed), shared and _describe(shared)
        if top_k > MAX_SLOTS or None in many or (one and None in one):
            return None
        rows = batch * length
        if rows > MAX_ROWS and rows * top_k >= SHARED_FROM_ROWS_PER_EXPERT * many[0].shape[0]:
            return None
        return shape, x.dtype, many, one

    def __init__(
        self, shape: Shape, dtype: mx.Dtype, routed: FeedForward, shared: FeedForward | None
    ) -> None:
        batch, length, top_k = shape
        self.top_k, self.dtype, self.routed, self.shared = top_k, dtype, routed, shared
        rows, dims, hidden = batch * length, routed[0].width, routed[0].outputs
        self.tile, outs = tiling(rows)
        tiles, extra = ceil_div(rows, self.tile), int(shared is not None)
        self.tokens = scalar(rows)

        constants: dict[str, Any] = {"T": dtype, "DIMS": dims, "TOP_K": top_k}
        constants |= {"TILE": self.tile, "OUTS": outs, "SIMDGROUPS": SIMDGROUPS}
        macros: dict[str, str | int] = {"SHARED": extra}
        ups: list[str] = []
        downs: list[str] = []
        between = []
        for prefix, mlp in (("", routed), ("shared_", shared))[: 1 + extra]:
            assert mlp is not None
            for name, layout in zip(("gate", "up", "down"), mlp[:3], strict=True):
                (downs if name == "down" else ups).extend(layout.format.inputs(prefix + name))
                macros[(prefix + name).upper()] = layout.format.reader(prefix + name)
            constants[f"{prefix.upper()}HIDDEN"] = mlp[0].outputs
            constants[f"{prefix.upper()}LIMIT"] = float(mlp[3])
            between.append(f"{prefix}hidden")
        self.up = Kernel(
            "experts_up", ["x", "experts", "tokens", *ups], between, macros, **constants
        )
        inputs = [*between, "experts", "weights", "tokens", *downs]
        self.down = Kernel("experts_down", inputs, ["out"], macros, **constants)

        shapes = [(rows, top_k, hidden), *([(rows, shared[0].outputs)] if shared else [])]
        channels = ceil_div(max(shape[-1] for shape in shapes), outs * SIMDGROUPS)
        choices = min(rows, self.tile) * top_k + extra
        self.up_launch = shapes, [dtype] * len(shapes), (channels, choices, tiles), THREADS
        threads = (top_k + extra) * LANES
        self.down_launch = [(batch, length, dims)], [dtype], (dims // outs, tiles, 1), threads

    def __call__(
        self,
        x: mx.array,
        experts: mx.array,
        weights: mx.array,
        routed: nn.Module,
        shared: nn.Module | None,
    ) -> mx.array:
        ups, downs = [x, experts, self.tokens], [experts, weights, self.tokens]
        for mlp, layouts in ((routed, self.routed), (shared, self.shared)):
            if mlp and layouts:
                ups += layouts[0].arrays(mlp["gate_proj"])
                ups += layouts[1].arrays(mlp["up_proj"])
                downs += layouts[2].arrays(mlp["down_proj"])
        hidden = self.up(ups, *self.up_launch)
        return self.down(hidden + downs, *self.down_launch)[0]

    def samples(self, draw: Draw) -> Iterator[Sample]:
        def like(layouts: FeedForward, *stack: int) -> nn.Module:
            mlp = nn.Module()
            mlp.gate_proj, mlp.up_proj, mlp.down_proj = (
                layout.sample(draw, *stack, layout.outputs) for layout in layouts[:3]
            )
            mlp.limit = layouts[3]
            return mlp

        count = 3  # real ones are large. So few also make rows share experts and repeat them
        routed, shared = like(self.routed, count), self.shared and like(self.shared)
        rows = self.tile if self.tile == 1 else self.tile - 1
        experts = draw.integers([1, rows, self.top_k], -1, count)
        experts[0, 0, 0] = count - 1
        x = draw.normal([1, rows, self.routed[0].width], self.dtype, min(self.routed[3], 10))
        yield Sample(x, experts, draw.normal(experts.shape), routed, shared)
