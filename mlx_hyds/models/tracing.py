"""Builds a decode or verify step a few times, and from then on has MLX copy its graph.

Building a token's graph in Python takes several times longer than copying it. Steps share a trace
if they agree in all that the host decides: shapes, the groups that close, and rounded lengths.
Weights, buffers and all that is derived from positions are inputs, so no trace goes stale.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from mlx_hyds.cache.cache import TOKENS
from mlx_hyds.cache.positions import Script
from mlx_hyds.cache.step import Step, Store

Forward = Callable[[Any, Step], mx.array]

# A trace costs about this many builds, so a kind of step must first show that it recurs. Those
# builds also check its kernels and make its buffers, neither of which a trace can do.
BUILDS_BEFORE_TRACING = 3
MAX_KINDS = 24  # each trace holds a few megabytes of kernel source

# Layers from anywhere else may expect to be called at every step, or read values on the host.
TRACEABLE = (
    "mlx.nn.",
    "mlx_lm.",
    "mlx_hyds.layers.",
    "mlx_hyds.models.",
    "mlx_hyds.plugin.",
    "mlx_hyds.parallel.tensor",
)


class _Untraceable(Exception):
    pass


@dataclass
class _Kind:
    builds: int = 0
    trace: Callable | None = None


class Replays:
    """The traces of one model."""

    def __init__(self) -> None:
        self._script: Script = {}
        self._kinds: dict[Hashable, _Kind] = {}  # least recently used first

    def __reduce__(self) -> tuple:
        return Replays, ()  # a copy of a model starts afresh

    def __call__(
        self, model: nn.Module, forward: Forward, step: Step, setting: Hashable
    ) -> mx.array:
        """`forward(model, step)`, for a `step.replayable`. `setting` is all else that it heeds."""
        store = step.store
        assert store is not None
        arrays, facts = step.prepare(self._script)
        buffers = {name: buffer for name, buffer in store.buffers.items() if name != TOKENS}
        parts = [buffer.parts for buffer in buffers.values()]
        key = setting, facts, (*buffers,), (*[group[0].size for group in parts],), store.packing
        # It goes back only after a step that ends well: MLX keeps an interrupted trace, half made.
        kind = self._kinds.pop(key, None) or _Kind()

        if kind.trace is not None:
            try:
                logits, parts = kind.trace(model, parts, arrays, step.tokens)
            except _Untraceable:
                kind.trace = None
            else:
                for buffer, group in zip(buffers.values(), parts, strict=True):
                    buffer.parts = group
                logits = step.after_writes(logits)
        if kind.trace is None:
            count = len(store.buffers)
            logits = forward(model, step)
            if step.note(self._script) or len(store.buffers) > count:
                return logits  # it needed more than the key says
            kind.builds += 1
            if kind.builds == BUILDS_BEFORE_TRACING:
                kind.trace = _trace(
                    model, forward, replace(store, buffers=buffers), self._script, facts
                )

        self._kinds[key] = kind
        if len(self._kinds) > MAX_KINDS:
            del self._kinds[next(iter(self._kinds))]
        return logits


def _trace(
    model: nn.Module, forward: Forward, store: Store, script: Script, facts: tuple
) -> Callable:
    """Holds neither the model nor its cache, which would keep gigabytes alive."""
    owner, empty = weakref.ref(model), _refilled(store, [[]] * len(store.buffers))

    def run(weights: dict, parts: list, arrays: list, tokens: mx.array) -> tuple[mx.array, list]:
        model: Any = owner()
        if not all(type(layer).__module__.startswith(TRACEABLE) for layer in model.modules()):
            raise _Untraceable
        # Not `parameters()`, which leaves out the arrays whose names begin with an underscore.
        store, real = _refilled(empty, parts), tree_map(lambda leaf: leaf, model)
        try:
            model.update(weights)
            logits = forward(model, Step.traced(script, facts, arrays, tokens, store))
        finally:
            model.update(real)
        return logits, [buffer.parts for buffer in store.buffers.values()]

    return mx.compile(run)


def _refilled(store: Store, parts: list[list[mx.array]]) -> Store:
    pairs = zip(store.buffers.items(), parts, strict=True)
    buffers = {name: replace(buffer, parts=list(group)) for (name, buffer), group in pairs}
    return replace(store, buffers=buffers)
