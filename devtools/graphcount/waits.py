"""Host waits: the reads at which a Mac's CPU could stand still until its GPU has caught up."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

READS = [
    *((mx.array, name) for name in ("item", "tolist", "__bool__", "__int__", "__float__")),
    (mx, "eval"),
    (np, "array"),
    (np, "asarray"),
]


@dataclass
class Waits:
    count: int = 0
    in_flight: bool = False  # whether work has been submitted since the last wait


@contextmanager
def counting_waits() -> Iterator[Waits]:
    """Counts each read that has something to compute, and the first read after a submission."""
    waits, submit = Waits(), mx.async_eval

    def async_eval(*trees: Any) -> None:
        waits.in_flight |= _unevaluated(_arrays(trees))
        submit(*trees)

    def counted(read: Callable) -> Callable:
        def wait(*arguments: Any, **named: Any) -> Any:
            if (arrays := _arrays(arguments)) and (waits.in_flight or _unevaluated(arrays)):
                waits.count, waits.in_flight = waits.count + 1, False
            return read(*arguments, **named)

        return wait

    with ExitStack() as stack:
        stack.enter_context(patch.object(mx, "async_eval", async_eval))
        for owner, name in READS:
            stack.enter_context(patch.object(owner, name, counted(getattr(owner, name))))
        yield waits


def _arrays(trees: tuple) -> list[mx.array]:
    return [leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array)]


def _unevaluated(arrays: list[mx.array]) -> bool:
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return "->" in graph.getvalue()
