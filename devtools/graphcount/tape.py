"""A step's primitives with their shapes, from MLX's function export, in the order MLX runs them.

The export undoes `mx.compile`, so temporaries that fusion would save are still there.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import mlx.core as mx
from mlx.utils import tree_flatten

from devtools.metalsim.intercept import Call, Kernel

from .launches import VIEWS
from .placeholders import observing, tags

EVALUATION_WIDTH = 20  # MLX's default for MLX_BFS_MAX_WIDTH


@dataclass(eq=False)
class Array:
    shape: tuple[int, ...]
    dtype: mx.Dtype
    maker: "Node | None" = None
    base: "Array | None" = None  # whose buffer it shares
    contiguous: bool = True
    kind: str = "scratch"  # or weight, cache, constant

    @property
    def owner(self) -> "Array":
        return self.base or self

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Broadcasting adds none."""
        return min(self.size * self.dtype.size, self.owner.size * self.owner.dtype.size)


@dataclass(eq=False)
class Node:
    name: str
    inputs: list[Array]
    outputs: list[Array] = field(default_factory=list)
    custom: tuple[Kernel, Call] | None = None


def record(
    step: Callable[..., list[mx.array]], state: list[mx.array], kinds: list[str], waits: bool
) -> list[Node]:
    """The nodes of `step(*state)`. The last is a `Depends` on all of its results.

    With `waits`, there is a `Wait` wherever the step itself evaluates.
    """
    arrays: dict[str, Array] = {}
    labels: dict[Array, str] = {}
    calls: dict[str, tuple[Kernel, Call]] = {}
    results: list[str] = []
    awaited: list[mx.array] = []

    def with_waits(*state: mx.array) -> list[mx.array]:
        def wait(*trees: Any) -> None:
            asked = [leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array)]
            awaited.extend(mx.depends(asked[:1], asked))

        with patch.object(mx, "eval", wait):
            outputs = step(*state)
        return [*awaited, *outputs]

    def observe(kernel: Kernel, call: Call) -> str:
        calls[label := str(len(calls))] = kernel, call
        return label

    def collect(entry: dict) -> None:
        if entry["type"] == "inputs":
            for (name, shape, dtype), kind in zip(entry["inputs"], kinds, strict=True):
                arrays[name] = Array(shape, dtype, kind=kind)
        elif entry["type"] == "outputs":
            results.extend(name for name, _, _ in entry["outputs"])
        elif entry["type"] == "constants":
            known = list(tags)
            for name, value in entry["constants"]:
                arrays[name] = Array(value.shape, value.dtype, kind="constant")
                if value.shape == (1,) * 6:
                    labels[arrays[name]] = known[value.item()]
        elif entry["type"] == "primitive":
            node = Node(entry["name"], [arrays[name] for name, _, _ in entry["inputs"]])
            if node.inputs and (label := labels.get(node.inputs[-1])):
                node.inputs = node.inputs[len(entry["outputs"]) : -1]
                node.custom = calls.get(label)
                node.name = node.custom[0].name if node.custom else label
                if label == "Contiguous" and node.inputs[0].contiguous:
                    node.name = "Copy"
            for n, (name, shape, dtype) in enumerate(entry["outputs"]):
                arrays[name] = _output(node, n, shape, dtype)
                node.outputs.append(arrays[name])

    with observing(observe):
        mx.export_function(collect, with_waits if waits else step, *state)
    outputs, done = [arrays[name] for name in results], set()
    ends = [Node("Wait", [each]) for each in outputs[: len(awaited)]]
    ends.append(Node("Depends", outputs[len(awaited) :]))
    return [node for end in ends for node in _in_running_order(end, done)]


def _output(node: Node, n: int, shape: tuple[int, ...], dtype: mx.Dtype) -> Array:
    if node.name not in VIEWS:
        return Array(shape, dtype, node)
    source = node.inputs[n if node.name == "Depends" else 0]
    contiguous = source.contiguous and _keeps_contiguity(node.name, source.shape, shape)
    return Array(shape, dtype, node, source.owner, contiguous)


def _keeps_contiguity(view: str, before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    if view in ("Slice", "Split"):
        cut = [
            axis for axis, (old, new) in enumerate(zip(before, after, strict=True)) if old != new
        ]
        return not cut or math.prod(after[: cut[-1]]) == 1
    if view in ("Transpose", "Broadcast"):
        return [n for n in before if n > 1] == [n for n in after if n > 1]
    return True


def _in_running_order(last: Node, done: set[Node]) -> list[Node]:
    """As `mx.eval` schedules: breadth first from the results, up to a width, and then reversed.

    It leaves out the nodes that are `done`, and adds its own to those.
    """

    def makers(node: Node) -> list[Node]:
        return [array.maker for array in node.inputs if array.maker and array.maker not in done]

    readers: Counter[Node] = Counter()
    unvisited = [last]
    while unvisited:
        for maker in makers(unvisited.pop()):
            readers[maker] += 1
            if readers[maker] == 1:
                unvisited.append(maker)

    order, postponed, expanded = [last], [], 0
    while expanded < len(order) or postponed:
        if expanded < len(order):
            waiting = makers(order[expanded])[::-1]
            expanded += 1
        else:
            waiting = postponed.pop()
        while waiting and len(order) - expanded < EVALUATION_WIDTH:
            readers[maker := waiting.pop()] -= 1
            if not readers[maker]:
                order.append(maker)
        if waiting:
            postponed.append(waiting)
    done.update(order)
    return order[::-1]
