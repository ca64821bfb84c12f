"""Launches and their longest chain, from MLX's DOT export, which shows what `mx.compile` fused."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx

from .placeholders import tags

# These share their input's buffer.
VIEWS = {
    *("AsStrided", "Broadcast", "BroadcastAxes", "Copy", "Depends", "ExpandDims", "Flatten"),
    *("Reshape", "Slice", "Split", "Squeeze", "StopGradient", "Transpose", "Unflatten", "View"),
    "Wait",  # no primitive, and no launch either: see `tape.record`
}
_LINE = re.compile(r'label ="(\w+)|^"(.*)" -> |-> "(.*)"$', re.M)


@dataclass
class Launches:
    by_name: Counter[str]
    chain: int  # the most launches of which each waits for the one before

    @property
    def total(self) -> int:
        return self.by_name.total()


def count_launches(outputs: list[mx.array], earlier: mx.array) -> Launches:
    """What evaluating `outputs` takes, once all that `earlier` depends on is there."""
    text = io.StringIO()
    named = {f"#{label}": tag for label, tag in tags.items() if not label.isdecimal()}
    mx.export_to_dot(text, *outputs, earlier=earlier, **named)
    nodes = list(_nodes(text.getvalue()))

    done = {"earlier"}
    for _, inputs, results in reversed(nodes):
        if not done.isdisjoint(results):
            done.update(inputs, results)

    by_name: Counter[str] = Counter()
    depth: dict[str, int] = {}
    for name, inputs, results in nodes:
        if results[0] in done:
            continue
        if name == "Depends" and inputs[-1].startswith("#"):
            name = inputs[-1][1:]
        if name not in VIEWS:
            by_name[name] += len(inputs) if name == "Concatenate" else 1
        reached = max((depth.get(array, 0) for array in inputs), default=0) + (name not in VIEWS)
        depth.update(dict.fromkeys(results, reached))
    return Launches(by_name, max(depth.values(), default=0))


def _nodes(dot: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each primitive with its inputs and outputs. Inputs come before what reads them."""
    node = None
    for name, source, result in _LINE.findall(dot):
        if name:
            if node:
                yield node
            node = ("Compiled" if name.startswith("Compiled") else name, [], [])
        else:
            node[1 if source else 2].append(source or result)
    if node:
        yield node
