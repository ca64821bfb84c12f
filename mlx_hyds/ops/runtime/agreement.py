"""How close a kernel's result must be to its definition's."""

from typing import Any

import mlx.core as mx

# Of the largest expected value. These tell a broken kernel from a sound one on any Mac, where
# MLX's own float32 matmul may keep as few as 10 bits. The test suite asks for far more.
TOLERANCES = {mx.float32: 2**-8, mx.float16: 2**-7, mx.bfloat16: 2**-5}


def arrays_in(result: Any) -> list[mx.array]:
    if isinstance(result, tuple | list):
        return [array for item in result for array in arrays_in(item)]
    return [] if result is None else [result]


def disagreement(actual: Any, expected: Any) -> str | None:
    """What is wrong with `actual`, if anything. Integers and infinities must match exactly."""
    ours, theirs = arrays_in(actual), arrays_in(expected)
    if [(x.shape, x.dtype) for x in ours] != [(x.shape, x.dtype) for x in theirs]:
        return "its results have the wrong shapes or types"
    for index, (got, wanted) in enumerate(zip(ours, theirs, strict=True)):
        right = mx.equal(got, wanted)
        if (tolerance := TOLERANCES.get(wanted.dtype)) and wanted.size:
            got, wanted = got.astype(mx.float32), wanted.astype(mx.float32)
            largest = mx.where(mx.isfinite(wanted), mx.abs(wanted), 0).max()
            right = right | (mx.abs(got - wanted) <= tolerance * largest)
        if wrong := (~right).sum().item():
            return f"{wrong:,} of {wanted.size:,} values in result {index} are wrong"
    return None
