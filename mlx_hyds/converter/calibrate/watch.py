"""Measuring the inputs of matrices while text runs through them."""

import contextlib
from collections.abc import Iterator, Mapping

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.converter.quantize.moments import Moments


class Inputs:
    """Running sums over the rows that each of a stack of matrices takes.

    With `feedback` they include the products of channels, which cost far more than the squares.
    """

    def __init__(self, matrices: int = 1, feedback: bool = False) -> None:
        self._matrices, self._feedback, self.rows = matrices, feedback, 0
        self._squares = mx.array(0.0)
        self._products: Moments | None = None

    def add(self, x: mx.array) -> None:
        """Adds the inputs `x` [matrices, ..., width]."""
        x = x.reshape(self._matrices, -1, x.shape[-1])
        self.rows += x.shape[1]
        self._squares = self._squares + mx.square(x).sum(axis=1)
        if self._feedback:
            new = Moments.of(x)
            self._products = new if self._products is None else self._products + new

    @property
    def sums(self) -> list[mx.array]:
        """What `add` leaves to be evaluated."""
        return [self._squares, *([] if self._products is None else [self._products.sums])]

    @property
    def mean_squares(self) -> mx.array:
        """Each input's mean square, [matrices, width]."""
        return self._squares / self.rows

    def moments(self) -> Moments:
        return Moments.diagonal(self.mean_squares) if self._products is None else self._products


class Watched(nn.Module):
    """A linear layer that adds what it is given to `inputs`."""

    traceable = False

    def __init__(self, linear: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.linear, self.inputs = linear, inputs

    def __call__(self, x: mx.array) -> mx.array:
        self.inputs.add(x)
        return self.linear(x)


@contextlib.contextmanager
def watching(network: nn.Module, inputs: Mapping[str, Inputs]) -> Iterator[None]:
    """Within the block, the linear layers whose weights `inputs` names add to them."""
    places = [
        (parent, key, child, inputs[name])
        for path, parent in network.named_modules()
        for key, child in parent.children().items()
        if (name := f"{path}.{key}.weight") in inputs and not isinstance(child, nn.Embedding)
    ]
    for parent, key, child, sums in places:
        parent[key] = Watched(child, sums)
    try:
        yield
    finally:
        for parent, key, child, _ in places:
            parent[key] = child
