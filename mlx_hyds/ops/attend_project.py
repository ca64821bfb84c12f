"""Attention, and the layer by groups of heads that reads its result."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.attend import Attend, AttentionLayout, Heads, attend
from mlx_hyds.ops.attend_keys import Entries, Window
from mlx_hyds.ops.multiply_chunk import MIN_OUTPUTS, ROWS, MultiplyChunk, multiply_chunk
from mlx_hyds.ops.project_groups import project_groups
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Trial, Variant
from mlx_hyds.ops.runtime.linears import Layout
from mlx_hyds.ops.runtime.tensor_units import int8_variants

MAX_GROUP = 64  # of inputs that share a scale: a simdgroup of `attend` has that many channels


@Op
def attend_project(
    q: mx.array,
    rotation: mx.array,
    sinks: mx.array,
    heads: Heads,
    window: Window | None,
    entries: Entries | None,
    linear: nn.Module,
    group_width: int,
    int8: bool,
) -> mx.array:
    """[B, L, G, out]: `project_groups` on the result of `attend`, in groups of `group_width`."""
    out = attend(q, rotation, sinks, heads, window, entries)
    return project_groups(out.reshape(*q.shape[:2], -1, group_width), linear, int8=int8)


@attend_project.on_int8
def _on_rounded_inputs(
    q: mx.array,
    rotation: mx.array,
    sinks: mx.array,
    heads: Heads,
    window: Window | None,
    entries: Entries | None,
    linear: nn.Module,
    group_width: int,
    int8: bool,
) -> mx.array:
    out = attend(q, rotation, sinks, heads, window, entries).reshape(*q.shape[:2], -1, group_width)
    return multiply_chunk.definition_of(Variant(int8=True))(out, linear, int8)


@attend_project.launcher
class AttendProject(Launcher):
    """For int8, two launches instead of three, with the same bits: attention itself rounds.

    Its result is a prompt's widest array, and then passes through memory only once, as bytes.
    """

    @staticmethod
    def key(
        q: mx.array,
        rotation: mx.array,
        sinks: mx.array,
        heads: Heads,
        window: Window | None,
        entries: Entries | None,
        linear: nn.Module,
        group_width: int,
        int8: bool,
    ) -> tuple | None:
        # As for one matrix, which gets a key only if its inputs may be rounded.
        product = MultiplyChunk.key_for((*q.shape[:2], group_width), q.dtype, linear, int8)
        if not product or not (attention := attend.key(q, rotation, sinks, heads, window, entries)):
            return None
        (_, layer, long, _), (layout, _, shareable) = product, attention
        fits = layer.int8_group <= MAX_GROUP and heads.value_dims % layer.int8_group == 0
        return (layout, shareable, layer, long) if fits else None

    @staticmethod
    def trial(layout: AttentionLayout, shareable: bool, layer: Layout, long: bool) -> Trial:
        name = f"{'long' if long else 'short'} {Attend.trial(layout, False, shareable).name}"
        sharing = (1, 2) if shareable else (1,)
        fused = [each for n in sharing for each in int8_variants(layout.dtype, queries=n)]
        return Trial(f"{name}, into {layer}", [PLAIN, *fused])

    def __init__(
        self,
        layout: AttentionLayout,
        shareable: bool,
        layer: Layout,
        long: bool,
        queries: int,
        **tiles: bool,
    ) -> None:
        self.attention = Attend(
            layout, False, shareable, queries=queries, rounded_for=layer, **tiles
        )
        self.product = MultiplyChunk(layout.dtype, layer, long, True, max(ROWS), **tiles)
        self.first, self.second = self.attention.kernel, self.product.kernel  # for `kernels`

    def __call__(
        self,
        q: mx.array,
        rotation: mx.array,
        sinks: mx.array,
        heads: Heads,
        window: Window | None,
        entries: Entries | None,
        linear: nn.Module,
        group_width: int,
        int8: bool,
    ) -> mx.array:
        def multiply(codes: mx.array, scales: mx.array) -> mx.array:
            by_group = codes.reshape(*codes.shape[:2], -1, group_width)
            return self.product.multiply(linear, by_group, scales)

        return self.attention.sliced(q, rotation, sinks, window, entries, multiply)

    def examples(self, draw: Draw) -> Iterator[Example]:
        layout, layer = self.attention.layout, self.product.layout
        groups = layout.head_count * layout.heads.value_dims // layer.width
        linear = layer.example(draw, groups, MIN_OUTPUTS)
        for example in self.attention.examples(draw):
            yield Example(*example.args, linear, layer.width, True)
