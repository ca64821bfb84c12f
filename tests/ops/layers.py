"""Random layers for kernel tests, and the widths of the real models."""

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_hyds.ops.runtime.agreement import arrays_in
from mlx_hyds.ops.runtime.linears import ExampleLinear

DTYPES = [mx.bfloat16, mx.float32]


class Widths(NamedTuple):
    dims: int
    latent: int
    hidden: int
    experts: int
    top_k: int


REAL = {
    "flash": Widths(4096, 1024, 2048, 256, 6),
    "pro": Widths(7168, 1536, 3072, 384, 6),
    "hy4": Widths(6144, 2048, 2048, 256, 8),
}


def feed_forward(draw, dims, hidden, forms, limit, *stack):
    mlp = nn.Module()
    shapes = [(hidden, dims), (hidden, dims), (dims, hidden)]
    mlp.gate_proj, mlp.up_proj, mlp.down_proj = (
        ExampleLinear(draw, (*stack, *shape), form)
        for shape, form in zip(shapes, forms, strict=True)
    )
    mlp.limit = limit
    return mlp


def assert_rows_stand_alone(run, *batched):
    """`run` gives each row of [B, L, ...] arguments the bits that it gives that row alone."""
    together = arrays_in(run(*batched))
    for row, column in np.ndindex(batched[0].shape[:2]):
        one = slice(row, row + 1), slice(column, column + 1)
        alone = arrays_in(run(*(array[one] for array in batched)))
        for whole, part in zip(together, alone, strict=True):
            assert mx.array_equal(whole[one], part)
