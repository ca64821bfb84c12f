"""Inputs rounded to int8, which tensor units multiply at twice the rate of 16-bit floats."""

import mlx.core as mx

LARGEST_CODE = 127
_SMALLEST = 1e-30  # stands in for the largest value of a group of zeros


def round_to_int8(x: mx.array, group_size: int) -> mx.array:
    """The float32 values that x [..., width] has as int8, with a scale for each group of channels.

    A group's largest magnitude becomes 127, and ties go to the even code. A group that holds a NaN
    or an infinity becomes NaN.
    """
    groups = x.astype(mx.float32).reshape(*x.shape[:-1], -1, group_size)
    largest = mx.maximum(mx.abs(groups).max(axis=-1, keepdims=True), _SMALLEST)
    codes = mx.round(groups * (LARGEST_CODE / largest))
    return (codes * (largest / LARGEST_CODE)).reshape(x.shape)
