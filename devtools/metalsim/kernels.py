"""Launches a snippet of Metal, for the simulator's own tests."""

import mlx.core as mx


def run(source, *, header="", threads=64, group=64, size=64, dtype=mx.float32, **arguments):
    """Array arguments are the kernel's inputs; its output is `out`, and its thread `i`."""
    inputs = {name: x for name, x in arguments.items() if isinstance(x, mx.array)}
    options = {name: x for name, x in arguments.items() if name not in inputs}
    body = f"uint i = thread_position_in_grid.x;\n{source}"
    kernel = mx.fast.metal_kernel("snippet", list(inputs), ["out"], body, header)
    (out,) = kernel(
        inputs=list(inputs.values()),
        output_shapes=[(size,)],
        output_dtypes=[dtype],
        grid=(threads, 1, 1),
        threadgroup=(group, 1, 1),
        **options,
    )
    return out
