"""Tells whether the caller is inside `mx.grad`, `mx.vmap`, `mx.compile` or the like.

MLX cannot differentiate a Metal kernel, and has no function that answers this. But it refuses to
start evaluating an array that was made in a transformation while any transformation is running.
"""

import mlx.core as mx

# Made from a placeholder, so it can never be computed, and asking for that starts no work.
_traced: list[mx.array] = []


def _keep(x: mx.array) -> mx.array:
    _traced.append(mx.negative(x, stream=mx.cpu))
    return x


mx.vmap(_keep)(mx.array([0]))


def transforming() -> bool:
    try:
        mx.async_eval(_traced)
    except (ValueError, RuntimeError) as error:  # the second objects to the placeholder
        return isinstance(error, ValueError)
    return False
