"""Routes custom-kernel calls to whoever is listening: the simulator or the graph counter.

Importing this module replaces `mx.fast.metal_kernel` for good, because programs keep the kernels
that they make. With nobody listening, a kernel is MLX's own.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest.mock import patch

import mlx.core as mx

HAS_GPU = mx.metal.is_available()
_metal_kernel = mx.fast.metal_kernel


@dataclass
class Call:
    """The arguments of one kernel call."""

    inputs: Sequence[Any]
    output_shapes: Sequence[Sequence[int]]
    output_dtypes: Sequence[mx.Dtype]
    grid: tuple[int, int, int]
    threadgroup: tuple[int, int, int]
    template: Sequence[tuple[str, Any]] | None = None
    init_value: float | None = None
    verbose: bool = False
    stream: Any = None

    def __post_init__(self) -> None:
        self.inputs = [x if isinstance(x, mx.array) else mx.array(x) for x in self.inputs]

    @property
    def group(self) -> tuple[int, ...]:
        """The threadgroup as launched: MLX clips it to the grid."""
        return tuple(max(1, min(pair)) for pair in zip(self.grid, self.threadgroup, strict=True))

    @property
    def threadgroups(self) -> int:
        return math.prod(-(-n // size) for n, size in zip(self.grid, self.group, strict=True))


class Kernel:
    """Stands in for the result of `mx.fast.metal_kernel`."""

    def __init__(
        self,
        name: str,
        input_names: Sequence[str],
        output_names: Sequence[str],
        source: str,
        *more: Any,
        **options: Any,
    ) -> None:
        self.name = name
        self.input_names, self.output_names = list(input_names), list(output_names)
        self._rest, self._options = (source, *more), options

    @cached_property
    def real(self) -> Callable[..., list[mx.array]]:
        names = self.name, self.input_names, self.output_names
        return _metal_kernel(*names, *self._rest, **self._options)

    def __call__(self, **arguments: Any) -> list[mx.array]:
        if listener := _listeners[-1]:
            return listener(self, Call(**arguments))
        return self.real(**arguments)


Listener = Callable[[Kernel, Call], list[mx.array]]
_listeners: list[Listener | None] = [None]
mx.fast.metal_kernel = Kernel  # type: ignore[assignment]


@contextmanager
def intercept(listener: Listener | None) -> Iterator[None]:
    """Report Metal as available, and hand every kernel call to `listener`, or else to MLX."""
    _listeners.append(listener)
    try:
        with patch.object(mx.metal, "is_available", lambda: True):
            yield
    finally:
        _listeners.pop()
