"""The second moments of a matrix's inputs, which say what each rounding error costs."""

import math
from dataclasses import dataclass, field

import mlx.core as mx

from mlx_hyds.checkpoint import trellis
from mlx_hyds.checkpoint.formats import Format
from mlx_hyds.converter.quantize.feedback import Feedback

MAX_BLOCK = 4096  # inputs whose products are kept: 64 MB, and 23 GFLOP to factorize
FLOOR = 0.1  # of the average mean square, added to each: no input is taken to be always 0
# Correlations count for half when there are this many tokens for each input of a block.
TOKENS_FOR_HALF = 2
MAX_TRUST = 0.95
BALANCE = 0.15  # a trellis matrix divides each input by this power of its mean square


@dataclass(frozen=True, eq=False)
class Moments:
    """For M matrices, sums of x xᵀ over tokens, in blocks along the diagonal.

    Blocks of one input are mean squares alone. Keep the object for all rows that read the same
    inputs, because it remembers its factorization.
    """

    sums: mx.array  # float32 [M, blocks, n, n]
    tokens: int
    _feedback: dict[object, Feedback] = field(default_factory=dict, repr=False)

    @staticmethod
    def of(x: mx.array) -> "Moments":
        """From inputs [M, tokens, width] or [tokens, width]."""
        x = x.astype(mx.float32)
        tokens, width = x.shape[-2:]
        sizes = range(trellis.group_for(width), MAX_BLOCK + 1, trellis.group_for(width))
        size = max(size for size in sizes if width % size == 0)
        blocks = x.reshape(math.prod(x.shape[:-2]), tokens, width // size, size).swapaxes(1, 2)
        return Moments(blocks.swapaxes(2, 3) @ blocks, tokens)

    @staticmethod
    def diagonal(mean_squares: mx.array) -> "Moments":
        """From mean squares [M, width] or [width]."""
        sums = mean_squares.astype(mx.float32).reshape(-1, mean_squares.shape[-1], 1, 1)
        return Moments(sums, 1)

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.sums + other.sums, self.tokens + other.tokens)

    def __len__(self) -> int:
        return len(self.sums)

    @property
    def is_diagonal(self) -> bool:
        return self.sums.shape[-1] == 1

    @property
    def mean_squares(self) -> mx.array:
        """Each input's mean square, [M, width]."""
        return self._squares() / max(self.tokens, 1)

    def channel_scales(self, dtype: mx.Dtype) -> mx.array:
        """What a trellis matrix multiplies its inputs by before the Hadamard, [M, width].

        The Hadamard spreads errors evenly over a group, so large inputs are scaled down and their
        weights up. Random signs keep it from gathering a regular row into one spike.
        """
        logs = mx.log(self._squares() / self._average() + FLOOR)
        signs = mx.where(mx.random.bernoulli(shape=logs.shape[1:], key=mx.random.key(0)), 1, -1)
        return (signs * mx.exp(BALANCE * (logs.mean(-1, keepdims=True) - logs))).astype(dtype)

    def feedback(self, target: Format) -> Feedback:
        """The factorized moments for rounding to `target`, with M x blocks as their first axis.

        For a trellis they are those of the inputs after the channel scales and the Hadamard.
        """
        key, group = (target.mode, target.group_size, target.dtype), target.group_size
        if key not in self._feedback:
            moments = self._estimate(group)
            if target.hadamard:
                scales = self.channel_scales(target.dtype).reshape(len(moments), 1, -1)
                for _ in range(2):
                    moments = trellis.hadamard(moments * scales, group).swapaxes(1, 2)
            self._feedback[key] = Feedback.of(moments, target.run)
        return self._feedback[key]

    def _squares(self) -> mx.array:
        return mx.diagonal(self.sums, axis1=2, axis2=3).flatten(1)

    def _average(self) -> mx.array:
        average = self._squares().mean(-1, keepdims=True)
        return mx.where(average > 1e-30, average, 1)

    def _estimate(self, group: int) -> mx.array:
        """Positive definite moments [M x blocks, n, n], with a diagonal near 1 and n ≥ `group`.

        An expert sees fewer tokens than it has inputs. Feedback would push errors into directions
        that those tokens happened to miss, so correlations are shrunk, the more the fewer tokens.
        """
        size = group if self.is_diagonal else self.sums.shape[-1]
        squares = (self._squares() / self._average() + FLOOR).reshape(len(self), -1, 1, size)
        others: mx.array | float = 0.0
        if not self.is_diagonal:
            trust = MAX_TRUST * self.tokens / (self.tokens + TOKENS_FOR_HALF * size)
            others = self.sums * (trust / self._average())[..., None, None]
        return mx.where(mx.eye(size, dtype=mx.bool_), squares, others).flatten(0, 1)
