"""Compares a kernel with its definition."""

import mlx.core as mx

from devtools.tiny import relative_error
from mlx_hyds.checkpoint.formats import MXFP4, MXFP8, Affine, Dense
from mlx_hyds.ops.runtime.agreement import arrays_in
from mlx_hyds.ops.runtime.dispatch import plain

# Of the largest value: float32's summation order, and two steps of the narrow types.
TOLERANCES = {mx.float32: 2e-5, mx.float16: 2**-9, mx.bfloat16: 2**-6}


def formats(dtype):
    """Every kind of weight that kernels read, as a model of `dtype` would hold it."""
    affine = [(2, 32), (3, 128), (4, 64), (5, 32), (6, 64), (8, 128)]
    return [
        Dense(dtype),
        MXFP4,
        MXFP8,
        *(Affine(dtype, bits, group) for bits, group in affine),
    ]


def assert_close(actual, expected):
    for got, wanted in zip(arrays_in(actual), arrays_in(expected), strict=True):
        assert got.dtype == wanted.dtype
        if wanted.dtype in TOLERANCES:
            assert relative_error(got, wanted) < TOLERANCES[wanted.dtype]
        else:
            assert got.tolist() == wanted.tolist()


def assert_matches_definition(op, *args, **kwargs):
    """Returns the kernel's result."""
    assert op.launcher_for(*args, **kwargs) is not None
    actual = op(*args, **kwargs)
    with plain():
        assert_close(actual, op(*args, **kwargs))
    return actual


def assert_variants_match_definition(op, *args, **kwargs):
    """Returns each variant's result by its name."""
    results = {x.variant: x(*args, **kwargs) for x in op.launchers_for(*args, **kwargs)}
    assert results
    with plain():
        expected = {x: x(*args, **kwargs) for x in set(map(op.definition_of, results))}
    for variant, actual in results.items():
        assert_close(actual, expected[op.definition_of(variant)])
    return {variant.name: actual for variant, actual in results.items()}
