"""A mixture of experts after its router: gate, up and clamp; then down, weight and sum."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.choices import HadamardChoices, SortChoices
from mlx_hyds.ops.runtime.adapters import Adapter, LoraA, adapter_of, base_of
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import LANES, Kernel, Shape, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Trial, Variant
from mlx_hyds.ops.runtime.linears import (
    HALVED,
    MAX_ROWS,
    SIMDGROUPS,
    MlpLayout,
    mlp_layout_of,
    tile_for,
    tiling,
)
from mlx_hyds.ops.sorted_experts import sorted_experts
from mlx_hyds.ops.swiglu import feed_forward

# The outputs that `experts_down` can hold in threadgroup memory, the shared expert's included.
MAX_CHOICES = 256
# From about here, a matrix product takes fewer operations than a matvec for each row.
MAX_ROWS_PER_EXPERT = 4
MAX_DOWN_SIMDGROUPS = 9

LAYERS = ("gate", "up", "down")
Adapters = tuple[tuple[str, Adapter], ...]  # by the kernels' name for the layer, such as shared_up


@Op
def mix_experts(
    x: mx.array,
    experts: mx.array,
    weights: mx.array,
    routed: nn.Module,
    shared: nn.Module | None,
    int8: bool = False,
) -> mx.array:
    """The weighted sum of each token's `experts` [B, L, k], plus the shared expert, in float32.

    x is [B, L, D]. `routed` and `shared` have `gate_proj`, `up_proj`, `down_proj` and `limit`.
    An expert of -1 is skipped. `int8` allows a prompt's matrix products to round their inputs.
    """
    tokens, experts = x.flatten(0, 1), mx.stop_gradient(experts).flatten(0, 1)
    always = None if shared is None else feed_forward(shared, tokens)
    mixed = sorted_experts(tokens, experts, weights.flatten(0, 1), routed, always, int8)
    return mixed.reshape(x.shape)


def mix_on_our_kernels(
    x: mx.array,
    experts: mx.array,
    weights: mx.array,
    routed: nn.Module,
    shared: nn.Module | None,
    int8: bool = False,
) -> mx.array:
    """`mix_experts` for a format that MLX has no kernels for. It uses any of ours that works."""
    if shared and not mlp_layout_of(_bare(shared)):  # such as DoRA, which no kernel takes
        return mix_on_our_kernels(x, experts, weights, routed, None, int8) + feed_forward(shared, x)
    rows = x.shape[0] * x.shape[1]
    size = rows > 1 and rows_on_kernels(x, experts, weights, routed, shared)
    if not size or size == rows:
        return mix_experts(x, experts, weights, routed, shared, int8)
    x_rows, experts, weights = (each.flatten(0, 1)[None] for each in (x, experts, weights))
    parts = [
        mix_on_our_kernels(x_rows[:, span], experts[:, span], weights[:, span], routed, shared)
        for span in (slice(start, start + size) for start in range(0, rows, size))
    ]
    return mx.concatenate(parts, axis=1).reshape(x.shape)


def rows_on_kernels(
    x: mx.array, experts: mx.array, weights: mx.array, routed: nn.Module, shared: nn.Module | None
) -> int | None:
    """How many of this call's rows our kernels take at once, or None if they take none.

    That is all of them, unless the prefill kernel is lost and the decode kernel must stand in.
    """
    rows = x.shape[0] * x.shape[1]
    if mix_experts.launches(x, experts, weights, routed, shared):
        return rows
    x, experts, weights = (each.flatten(0, 1) for each in (x, experts, weights))
    if sorted_experts.launches(x, experts, weights, routed, None):
        return rows
    for size in (MAX_CHOICES // (experts.shape[1] + 1), MAX_ROWS, 4, 1):  # each of its tiles
        first = None, slice(size)
        if size < rows and mix_experts.launches(
            x[first], experts[first], weights[first], routed, shared
        ):
            return size
    return None


def _layers(routed: nn.Module, shared: nn.Module | None) -> dict[str, nn.Module]:
    """The linear layers, by the kernels' names for them."""
    mlps = {"": routed} | ({"shared_": shared} if shared else {})
    return {prefix + name: mlp[f"{name}_proj"] for prefix, mlp in mlps.items() for name in LAYERS}


def _bare(mlp: nn.Module) -> nn.Module:
    """`mlp` without its LoRA adapters."""
    if not any(adapter_of(mlp[f"{name}_proj"]) for name in LAYERS):
        return mlp
    bare = nn.Module()
    bare.gate_proj, bare.up_proj, bare.down_proj = (base_of(mlp[f"{x}_proj"]) for x in LAYERS)
    bare.limit = mlp.limit
    return bare


@mix_experts.launcher
class MixExperts(Launcher):
    """Matvecs, for decoding, verifying and short chunks: two launches.

    An expert is read once for every 8 rows that chose it. A Hadamard format takes two more
    launches, and a sort if there are several rows. LoRA adapters take one for each input that
    they read, and the matvecs add their terms.
    """

    @staticmethod
    def key(
        x: mx.array,
        experts: mx.array,
        weights: mx.array,
        routed: nn.Module,
        shared: nn.Module | None,
        int8: bool = False,
    ) -> tuple | None:
        shape = batch, length, top_k = experts.shape
        rows = batch * length
        many, one = mlp_layout_of(_bare(routed)), shared and mlp_layout_of(_bare(shared))
        if many is None or (shared and one is None) or rows * (top_k + 1) > MAX_CHOICES:
            return None
        if rows > MAX_ROWS and rows * top_k >= MAX_ROWS_PER_EXPERT * many.gate.shape[0]:
            return None
        named = ((name, adapter_of(layer)) for name, layer in _layers(routed, shared).items())
        return shape, x.dtype, many, one, tuple(pair for pair in named if pair[1])

    @staticmethod
    def trial(
        shape: Shape,
        dtype: mx.Dtype,
        routed: MlpLayout,
        shared: MlpLayout | None,
        adapters: Adapters,
    ) -> Trial:
        plain = [PLAIN] if routed.gate.format.portable else []  # if MLX has kernels too
        ours = [Variant(outs=4), Variant(outs=2), *(Variant(outs=4, halved=x) for x in HALVED)]
        return Trial(f"decode {routed} {shared}{' adapted' if adapters else ''}", [*ours, *plain])

    def __init__(
        self,
        shape: Shape,
        dtype: mx.Dtype,
        routed: MlpLayout,
        shared: MlpLayout | None,
        adapters: Adapters,
        outs: int,
        halved: str = "",
    ) -> None:
        batch, length, top_k = shape
        self.top_k, self.dtype, self.routed, self.shared = top_k, dtype, routed, shared
        rows, dims, extra = batch * length, routed.gate.width, int(shared is not None)
        self.adapters, self.rows = dict(adapters), rows
        self.tile, outs = tiling(rows, outs, halved)
        self.sorter = SortChoices(top_k, self.tile) if rows > 1 and routed.hadamard else None
        self.grouping, tiles = rows > 1 and not self.sorter, rows * top_k
        if self.sorter:
            tiles = self.sorter.max_tiles(tiles, routed.gate.shape[0])
        self.tokens, self.tile_count = scalar(rows), scalar(tiles)

        constants: dict[str, Any] = {"T": dtype, "DIMS": dims, "TOP_K": top_k}
        constants |= {"TILE": self.tile, "OUTS": outs}
        macros: dict[str, str | int] = {"SHARED": extra, "HADAMARD": int(routed.hadamard)}
        ups, downs, between = [], [], []
        for prefix, mlp in (("", routed), ("shared_", shared)):
            if mlp is not None:
                ups += mlp.up_inputs(prefix)
                downs += mlp.down_inputs(prefix)
                macros |= mlp.readers(prefix)
                constants[f"{prefix.upper()}HIDDEN"] = mlp.gate.outputs
                constants[f"{prefix.upper()}LIMIT"] = float(mlp.limit)
                between.append(f"{prefix}hidden")

        if routed.hadamard:
            self.before_up = HadamardChoices(routed.gate, dtype, self.tile, by_token=True)
            self.before_down = HadamardChoices(routed.down, dtype, self.tile, by_token=False)
            ups.append("transformed")

        self.before = self._plan_adapters()
        for name in (*LAYERS, *(f"shared_{name}" for name in LAYERS)):
            adapter = self.adapters.get(name)
            macros[f"{name.upper()}_LORA"] = adapter.reader(name) if adapter else "NoLora{}"
            if adapter:
                (downs if name.endswith("down") else ups).extend(adapter.inputs(name))

        macros["GROUPING"] = int(self.grouping)
        inputs = ["x", "chosen", "tokens", *ups]
        outputs = between + ["tiles", "places"] * self.grouping
        self.up = Kernel("experts_up", inputs, outputs, macros, SIMDGROUPS=SIMDGROUPS, **constants)
        shapes = [(rows * top_k, routed.gate.outputs)]
        shapes += [(rows, shared.gate.outputs)] if shared else []
        channels = ceil_div(max(shape[-1] for shape in shapes), outs * SIMDGROUPS)
        groups = channels, tiles + extra * ceil_div(rows, self.tile), 1
        dtypes = [dtype] * len(shapes) + [mx.int32, mx.int32] * self.grouping
        shapes += [(tiles, 3), (rows, top_k)] * self.grouping
        self.up_launch = shapes, dtypes, groups, SIMDGROUPS * LANES

        inputs = [*between, "tiles", "places", "weights", "tokens", "tile_count", *downs]
        simdgroups = min(self.tile * top_k + extra, MAX_DOWN_SIMDGROUPS)
        constants |= {
            "SIMDGROUPS": simdgroups,
            "MAX_CHOICES": MAX_CHOICES if rows > 1 else top_k + 1,
        }
        self.down = Kernel("experts_down", inputs, ["out"], macros, **constants)
        self.down_launch = (
            [(batch, length, dims)],
            [dtype],
            (dims // outs, 1, 1),
            simdgroups * LANES,
        )

    def _plan_adapters(self) -> dict[str, LoraA]:
        """A launch for each input that adapters read, by the last layer that reads it."""
        launches = {}
        for prefix, mlp in (("", self.routed), ("shared_", self.shared)):
            for readers in (("gate", "up"), ("down",)):
                names = [prefix + name for name in readers]
                if mlp and (own := {n: self.adapters[n] for n in names if n in self.adapters}):
                    width = getattr(mlp, readers[0]).width
                    sharing = self.top_k if "up" in names else 1  # a token's choices
                    tile = self.tile if "down" in names else 1  # `hidden` is sorted
                    launches[names[-1]] = LoraA(own, self.dtype, width, None, sharing, tile)
        return launches

    @property
    def kernels(self) -> list[Kernel]:
        return [*super().kernels, *self.before.values()]

    def __call__(
        self,
        x: mx.array,
        experts: mx.array,
        weights: mx.array,
        routed: nn.Module,
        shared: nn.Module | None,
        int8: bool = False,
    ) -> mx.array:
        layers, routed, shared = _layers(routed, shared), _bare(routed), shared and _bare(shared)

        def reduced(name: str, x: mx.array, tiles: mx.array | None = None) -> list[mx.array]:
            return self.before[name].reduce(x, layers, tiles) if name in self.before else []

        tiles = sources = places = experts
        if self.sorter:
            tiles, sources, places = self.sorter.sort(experts, self.routed.gate.shape[0])
        ups = [x, tiles, self.tokens, *self.routed.up_arrays(routed)]
        downs = [weights, self.tokens, self.tile_count, *self.routed.down_arrays(routed)]
        if shared and self.shared:
            ups += self.shared.up_arrays(shared)
            downs += self.shared.down_arrays(shared)
        if self.routed.hadamard:
            ups += self.before_up.transform(x, routed["gate_proj"], tiles, sources)
        ups += reduced("up", x, experts) + reduced("shared_up", x)
        hidden = self.up(ups, *self.up_launch)
        if self.grouping:
            *hidden, tiles, places = hidden
        if self.routed.hadamard:
            hidden[:1] = self.before_down.transform(hidden[0], routed["down_proj"], tiles, sources)
        downs += reduced("down", hidden[0], tiles) + reduced("shared_down", hidden[-1])
        return self.down([*hidden, tiles, places, *downs], *self.down_launch)[0]

    def examples(self, draw: Draw) -> Iterator[Example]:
        count = 3  # real ones are large. So few also make rows share experts and overflow tiles
        routed, shared = self.routed.example(draw, count), self.shared and self.shared.example(draw)
        for name, adapter in self.adapters.items():
            mlp, layer = shared if name.startswith("shared_") else routed, name.split("_")[-1]
            assert mlp is not None
            shape = getattr(self.routed if mlp is routed else self.shared, layer).shape[-2:]
            stack = (count,) if adapter.stacked else ()
            mlp[f"{layer}_proj"] = adapter.example(draw, mlp[f"{layer}_proj"], (*stack, *shape))
        rows = min({1: 1, 4: 3, 8: 11}[tile_for(self.rows)], MAX_CHOICES // (self.top_k + 1))
        experts = draw.integers([1, rows, self.top_k], -1, count)
        experts[0, 0, 0] = count - 1
        x = draw.normal([1, rows, self.routed.gate.width], self.dtype, min(self.routed.limit, 10))
        yield Example(x, experts, draw.normal(experts.shape), routed, shared)
