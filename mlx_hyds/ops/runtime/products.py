"""Matrix products without our kernels, for weights that MLX must first widen or decode.

That takes several times the weights' own memory, so it is done for a few outputs at a time.
"""

from collections.abc import Callable
from contextlib import suppress

import mlx.core as mx
import numpy as np

from mlx_hyds.checkpoint import trellis
from mlx_hyds.ops.runtime import slices
from mlx_hyds.ops.runtime.dispatch import lazily_plain
from mlx_hyds.ops.runtime.int8 import round_to_int8
from mlx_hyds.ops.runtime.slices import in_plain_slices


def multiply_in_float32(x: mx.array, weight: mx.array) -> mx.array:
    """Float32 x [..., width] times the transpose of a narrower `weight` [rows, width]."""

    def product(part: mx.array, _: slice, x: mx.array) -> mx.array:
        return x @ part[0].astype(mx.float32).T

    # Nothing reads the logits of a prompt's chunk.
    scratch = 4 * weight.shape[1]
    return in_plain_slices(product, weight[None], x, scratch=scratch, axis=-1, lazy=True)


def multiply_dense(x: mx.array, experts: mx.array, weight: mx.array, is_sorted: bool) -> mx.array:
    """Rows x [..., 1, width] times the transposed matrices that `experts` [...] name.

    It is for the CPU, whose `gather_mm` takes float32 only.
    """

    def product(x: mx.array, places: mx.array, weight: mx.array) -> mx.array:
        wide = weight.astype(mx.float32).swapaxes(-1, -2)
        return mx.gather_mm(x, wide, None, places, sorted_indices=is_sorted)

    return _by_chosen(product, x.astype(mx.float32), experts, weight).astype(x.dtype)


def multiply_trellis(
    x: mx.array,
    experts: mx.array,
    words: mx.array,
    scales: mx.array,
    channel_scales: mx.array,
    is_sorted: bool = False,
    int8: bool = False,
) -> mx.array:
    """Rows x [..., 1, width] times the transposed matrices that `experts` [...] name.

    The transformed rows are rounded to x's type, or to `int8`. Gradients do not reach `scales`.
    """
    width, dtype = channel_scales.shape[-1], x.dtype
    bits, group_size = 32 * words.shape[-1] // width, width // scales.shape[-1]

    def product(x: mx.array, places: mx.array, words: mx.array, scales: mx.array) -> mx.array:
        return mx.gather_qmm(
            x,
            *trellis.as_affine(words, mx.stop_gradient(scales), bits),
            rhs_indices=places,
            group_size=trellis.run_for(group_size),
            bits=8,
            sorted_indices=is_sorted,
        ).astype(dtype)

    def transform(x: mx.array, span: slice, channel_scales: mx.array) -> mx.array:
        scaled = x.astype(mx.float32) * channel_scales[experts.reshape(1, -1)[:, span], 0]
        mixed = trellis.hadamard(scaled, group_size)
        return round_to_int8(mixed, group_size) if int8 else mixed.astype(dtype)

    rows = mx.broadcast_to(x, shape := (*experts.shape, 1, width)).reshape(1, -1, width)
    transformed = in_plain_slices(transform, rows, channel_scales, scratch=4 * width).reshape(shape)
    return _by_chosen(product, transformed.astype(mx.float32), experts, words, scales)


def _by_chosen(
    product: Callable[..., mx.array], x: mx.array, experts: mx.array, *stacks: mx.array
) -> mx.array:
    """Joins `product(x, places, *parts)`, for `parts` that are some rows of the chosen matrices.

    `stacks` are [matrices, rows, ...], and `places` are `experts` as numbered in the parts.
    """
    first, *others = stacks
    count, rows, width = *first.shape[:2], x.shape[-1]
    chosen, places = _distinct(experts, count, rows * width)

    def work(part: mx.array, span: slice, x: mx.array) -> mx.array:
        parts = mx.depends([part, *(stack[:, span] for stack in others)], [part])
        return product(x, places, *(each if chosen is None else each[chosen] for each in parts))

    matrices = count if chosen is None else len(chosen)
    return in_plain_slices(work, first, x, scratch=matrices * width, axis=-1)


def _distinct(experts: mx.array, count: int, size: int) -> tuple[mx.array | None, mx.array]:
    """Which of `count` matrices of `size` weights to expand, or None for all, and their places.

    Shapes are the host's to decide. So it waits to read `experts` if there is much to save, and
    otherwise takes a matrix for each choice, or all if those are fewer.
    """
    if min(experts.size, count) * size > slices.MAX_SCRATCH_ELEMENTS and not lazily_plain():
        with suppress(ValueError):  # inside a trace they have no values
            mx.eval(experts)
            chosen, places = np.unique(experts, return_inverse=True)
            return mx.array(chosen), mx.array(places.reshape(experts.shape), mx.uint32)
    if experts.size < count:
        return experts.flatten(), mx.arange(experts.size).reshape(experts.shape)
    return None, experts
