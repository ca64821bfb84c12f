"""Tells a model which checkpoint it is being loaded from."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mlx_hyds.checkpoint.files import LocalFiles
    from mlx_hyds.checkpoint.shards import Shards


class Loading(NamedTuple):
    files: "LocalFiles"
    shards: "Shards"
    lazy: bool
    strict: bool


_loading: ContextVar[Loading | None] = ContextVar("loading", default=None)


def loading() -> Loading | None:
    """The `load_model` call under way for one of our models, which mlx-lm keeps from it."""
    return _loading.get()


@contextmanager
def under_way(call: Loading) -> Iterator[None]:
    """Makes `call` what `loading()` returns inside the block."""
    previous = _loading.set(call)
    try:
        yield
    finally:
        _loading.reset(previous)
