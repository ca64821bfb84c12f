"""Chooses between an op's plain definition and its Metal kernel."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Call(NamedTuple):
    op: "Op"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


_plain: ContextVar[bool] = ContextVar("plain", default=False)
_calls: ContextVar[list[Call] | None] = ContextVar("calls", default=None)


class Op(Generic[P, R]):
    """Decorates a plain definition, which is the specification, the CPU and the training path."""

    def __init__(self, definition: Callable[P, R]) -> None:
        self.definition = definition
        functools.update_wrapper(self, definition)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result = self.definition(*args, **kwargs)
        if (calls := _calls.get()) is not None:
            calls.append(Call(self, args, kwargs, result))
        return result


@contextmanager
def plain(wanted: bool = True) -> Iterator[None]:
    """Runs every op by its definition. Kernels have no gradients, so training needs this."""
    token = _plain.set(wanted or _plain.get())
    try:
        yield
    finally:
        _plain.reset(token)


@contextmanager
def recording() -> Iterator[list[Call]]:
    """Collects every op call in order, which lets tools look inside a model from outside."""
    calls: list[Call] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)
