"""The bytes of weights and cache that a step reads, each once for every launch that reads it.

What MLX's primitives read follows from their shapes. A custom kernel is run in the simulator, at
its real size, on blank weights.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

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
            counts = _touched(node) if node.custom else _by_shape(node)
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


def _touched(node: Node) -> list[int]:
    touched = simulated(node, _whole).bytes_touched
    return [touched[name] for name in node.custom[0].input_names]


def _whole(kernel: Kernel, call: Call) -> Launch:
    launch = Launch(kernel.name, call.threadgroups, math.prod(call.group))
    execute(kernel, call, launch, checked=True, reverse=False)
    return launch


def _outputs(kernel: Kernel, call: Call) -> list[mx.array]:
    launch = Launch(kernel.name, call.threadgroups, math.prod(call.group))
    return execute(kernel, call, launch, checked=False, reverse=False)


_runs: dict[tuple, Any] = {}


def simulated(node: Node, run: Callable[[Kernel, Call], Any]) -> Any:
    """`run` on the node's call. Layers that make the same call share the result."""
    kernel, call = node.custom
    given = list(zip(node.inputs, call.inputs, strict=False))
    integers = [
        x.tolist() for array, x in given if array.owner.kind == "constant" and x.dtype == mx.int32
    ]
    shapes = [(array.shape, array.dtype) for array in node.inputs]
    key = run, kernel, repr((shapes, call.template, call.grid, integers))
    if key not in _runs:
        _runs[key] = run(kernel, replace(call, inputs=[_sample(node, *pair) for pair in given]))
    return _runs[key]


def _sample(node: Node, array: Array, given: mx.array) -> mx.array:
    """An input of `node`. Lengths and positions come from the host and are real.

    What a router passes on is its own kernel's choice among random scores, or from a random table.
    Other indices all differ, unless the queries choose more keys than the cache has rows.
    """
    if array.owner.kind == "constant":
        return given
    if array.owner.kind != "scratch":
        return blank(array.shape, array.dtype)
    if array.dtype not in (mx.int32, mx.uint32):
        if node.name.startswith("route"):
            return mx.random.normal(array.shape, array.dtype, key=mx.random.key(0))
        return blank(array.shape, array.dtype)
    maker = array.owner.maker
    if maker.custom and maker.name != "top_k" and array.size == array.owner.size:
        return simulated(maker, _outputs)[maker.outputs.index(array.owner)].reshape(array.shape)
    if node.name.startswith("route"):
        shape = *array.shape[:-1], node.inputs[0].shape[-1]
        order = np.random.default_rng(0).random(shape).argsort()
        return mx.array(order[..., : array.shape[-1]], array.dtype)
    cached = [x.shape[1] for x in node.inputs if x.owner.kind == "cache" and len(x.shape) == 3]
    limit = max(cached, default=2**31 - 1)
    return mx.arange(array.size, dtype=array.dtype).reshape(array.shape) % limit
