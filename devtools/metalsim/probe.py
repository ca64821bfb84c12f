"""Whether this Mac's GPU has what our kernels need. A virtual one, as on a CI runner, may not."""

from functools import cache

import mlx.core as mx

from .kernels import run

_PRODUCT = """
simdgroup_bfloat8x8 twice(bfloat(2));
simdgroup_float8x8 product(0);
simdgroup_multiply_accumulate(product, twice, twice, product);
simdgroup_store(product, out);
"""


@cache
def runs_kernels() -> bool:
    """Whether it multiplies simdgroup matrices of bfloat."""
    try:
        return bool(
            mx.array_equal(run(_PRODUCT, threads=32, x=mx.ones(8)), 4 * mx.eye(8).flatten())
        )
    except RuntimeError:
        return False
