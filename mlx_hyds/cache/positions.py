"""Positions, known on the host, and the arrays that layers derive from them."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self, TypeVar

import mlx.core as mx
import numpy as np

T = TypeVar("T")
Rope = Callable[[np.ndarray], mx.array]
# How each value is derived from positions and, if it is positions too, what is derived from it.
Script = dict[Hashable, tuple[Callable[[Any], Any], "Script"]]


def indices(values: np.ndarray) -> mx.array:
    return mx.array(values.astype(np.int32))


class Positions:
    """Positions [B, L]. They reach the graph only through `derived`, so that it can be traced."""

    def __init__(self, on_host: np.ndarray) -> None:
        self.on_host = on_host
        self.batch, self.length = on_host.shape
        self._values: dict[Hashable, Any] = {}
        self._recipes: dict[Hashable, Callable[[Any], Any]] = {}

    def derived(self, key: Hashable, derive: Callable[[Self], T]) -> T:
        """The result of `derive(self)`, computed once: an array, a number or more positions.

        A trace calls `derive` again for later steps, so it must use no positions but its argument.
        """
        if key not in self._values:
            self._values[key], self._recipes[key] = derive(self), derive
        return self._values[key]

    @property
    def positions(self) -> mx.array:
        return self.derived("positions", lambda at: indices(at.on_host))

    def rotation(self, rope: Rope) -> mx.array:
        return self.derived(rope, lambda at: rope(at.on_host))

    def note(self, script: Script) -> bool:
        """Adds what has been derived here to `script`, and tells if any of it was new."""
        new = not self._recipes.keys() <= script.keys()
        for key, derive in self._recipes.items():
            _, inner = script.setdefault(key, (derive, {}))
            if isinstance(value := self._values[key], Positions):
                new |= value.note(inner)
        return new

    def follow(self, script: Script, arrays: list[mx.array]) -> tuple:
        """Derives all of `script`. Appends the arrays to `arrays`, and returns the other facts."""
        facts: list[Any] = [self.batch, self.length]
        for key, (derive, inner) in script.items() if self.length else ():
            value = self.derived(key, derive)
            if isinstance(value, mx.array):
                arrays.append(value)
                value = None
            facts.append(value.follow(inner, arrays) if isinstance(value, Positions) else value)
        return tuple(facts)

    def restore(self, script: Script, facts: tuple, arrays: Iterator[mx.array]) -> Self:
        """Undoes `follow`, for positions that have no `on_host`: nothing else can be derived."""
        self.batch, self.length, *values = facts
        self._values = {}
        for (key, (_, inner)), value in zip(script.items(), values, strict=False):
            if isinstance(value, tuple):
                value = object.__new__(Positions).restore(inner, value, arrays)
            self._values[key] = next(arrays) if value is None else value
        return self
