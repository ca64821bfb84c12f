"""The bytes of weights and cache that a step reads, each once for every launch that reads it.

What MLX's primitives read follows from their shapes. A custom kernel is run in the simulator, at
its real size, on blank weights.
"""

import math
from dataclasses import dataclass, replace

import mlx.core as mx

from devtools.metalsim.intercept import Call, Kernel
from devtools.metalsim.launch import Launch, execute

from .launches import VIEWS
from .placeholders import blank
from .sizes import STATE, UPDATES
from .tape import Array, Node


@dataclass
class Traffic:
    """Of one launch."""

    name: str
    threadgroups: int | None  # of a custom kernel
    weight: int = 0
    cache: int = 0


def measure_traffic(tape: list[Node]) -> list[Traffic]:
    """Call `measure_sizes` on the tape first, which follows the cache through its updates."""
    launches = []
    for node in tape:
        if node.name in VIEWS or node.name in UPDATES:
            continue
        read = dict.fromkeys(STATE, 0)
        if any(array.owner.kind in STATE for array in node.inputs):
            counts = _simulated(node) if node.custom else _by_shape(node)
            for array, count in zip(node.inputs, counts, strict=False):
                if array.owner.kind in STATE:
                    read[array.owner.kind] += count
        launches.append(Traffic(node.name, node.custom and node.custom[1].threadgroups, **read))
    return launches


def _by_shape(node: Node) -> list[int]:
    whole = [array.nbytes for array in node.inputs]
    if node.name in ("Gather", "GatherAxis"):
        return [min(whole[0], node.outputs[0].nbytes), *whole[1:]]
    if node.name in ("GatherMM", "GatherQMM"):
        # As if all the chosen experts differ, which for one token they do.
        experts, chosen = math.prod(node.inputs[1].shape[:-2]), node.inputs[-1].size
        return [count * min(chosen, experts) // experts for count in whole]
    return whole


_runs: dict[tuple, list[int]] = {}


def _simulated(node: Node) -> list[int]:
    kernel, call = node.custom
    cached = [x.shape[1] for x in node.inputs if x.owner.kind == "cache" and len(x.shape) == 3]
    rows = max(cached, default=2**31 - 1)
    inputs = [_sample(array, x, rows) for array, x in zip(node.inputs, call.inputs, strict=False)]
    integers = [x.tolist() for x in inputs if x.dtype == mx.int32 and x.size <= 8]
    key = (
        kernel,
        repr([(x.shape, x.dtype) for x in inputs]),
        repr((call.template, call.grid, integers)),
    )
    if key not in _runs:
        _runs[key] = _run(kernel, replace(call, inputs=inputs))
    return _runs[key]


def _run(kernel: Kernel, call: Call) -> list[int]:
    launch = Launch(kernel.name, call.threadgroups, math.prod(call.group))
    execute(kernel, call, launch, checked=True, reverse=False)
    return [launch.bytes_touched[name] for name in kernel.input_names]


def _sample(array: Array, given: mx.array, rows: int) -> mx.array:
    """Lengths and positions come from the host and are real. Indices are made up.

    They all differ, unless the tokens of a verify choose more keys than the cache has `rows`.
    """
    if array.owner.kind == "constant":
        return given
    if array.owner.kind == "scratch" and array.dtype in (mx.int32, mx.uint32):
        return mx.arange(array.size, dtype=array.dtype).reshape(array.shape) % rows
    return blank(array.shape, array.dtype)
