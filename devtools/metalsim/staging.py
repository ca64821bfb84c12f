"""Lets MLX really trace a function that launches kernels, and evaluates the trace.

A simulated kernel needs values, which a trace does not have. So each launch becomes a hole in the
trace: its inputs are further results, and its outputs are further arguments. The compiled graph
is then copied once for each launch, with one more hole filled each time. The step's pauses run
before the launches that follow them.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_hyds.models.tracing import traced_pauses

from .intercept import Call, Kernel, Listener, intercept

_compile = mx.compile


def staged(function: Callable, run: Listener, **options: Any) -> Callable:
    """Stands in for `mx.compile(function)`, with `run` executing the kernels."""
    if options:  # MLX's and mlx-lm's own functions, which launch none of ours
        return _compile(function, **options)
    plans: dict[str, tuple[list[tuple[Kernel, Call]], Callable]] = {}

    def with_holes(args: tuple, holes: list[list[mx.array]]) -> tuple[Any, list]:
        outputs, inputs = iter(holes), []

        def hole(_: Kernel, call: Call) -> list[mx.array]:
            inputs.append((list(traced_pauses.get() or ()), list(call.inputs)))
            return next(outputs)

        with intercept(hole):
            return function(*args), inputs

    def compiled(*args: Any) -> Any:
        if (key := repr(list(_describe(args)))) not in plans:
            plans[key] = _launches(function, args), _compile(with_holes)
        launches, graph = plans[key]
        holes, done = [_blanks(call) for _, call in launches], 0
        for index, (kernel, call) in enumerate(launches):
            pauses, inputs = graph(args, holes)[1][index]
            for action, arrays in pauses[done:]:
                action(*arrays)
            holes[index], done = run(kernel, replace(call, inputs=inputs)), len(pauses)
        return graph(args, holes)[0]

    return compiled


def _launches(function: Callable, args: tuple) -> list[tuple[Kernel, Call]]:
    """Those that `function` makes, without their inputs."""
    found = []

    def note(kernel: Kernel, call: Call) -> list[mx.array]:
        found.append((kernel, replace(call, inputs=[])))
        return _blanks(call)

    with intercept(note):
        function(*args)
    return found


def _blanks(call: Call) -> list[mx.array]:
    return [mx.zeros(*pair) for pair in zip(call.output_shapes, call.output_dtypes, strict=True)]


def _describe(args: tuple) -> Iterator[tuple]:
    """All that would make MLX trace again."""
    for path, leaf in tree_flatten(args):
        yield (path, leaf.shape, leaf.dtype) if isinstance(leaf, mx.array) else (path, leaf)
