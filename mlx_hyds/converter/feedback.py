"""Error feedback: round a row in runs, and let each run make up for the errors of those before it.

An error e in a row costs e H eᵀ, where H holds the second moments of the inputs. With H = R Rᵀ and
R upper triangular, that is |e R|², whose columns depend only on the errors up to their own. This is
GPTQ in the block form of QuIP#, which takes one Cholesky factorization and no inverse of H.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

# From a run's first column, its targets [blocks, rows, run] and their importance [blocks, run], to
# the rounded values and then any arrays that store them, each [blocks, rows, ...].
RoundRun = Callable[[int, mx.array, mx.array], tuple[mx.array, ...]]


@dataclass(frozen=True)
class Feedback:
    """What a batch of independent blocks of inputs needs, for any number of rows."""

    run: int
    moments: mx.array  # [blocks, n, n]
    carry: mx.array  # [blocks, n, n]: how far the error in one column moves a later one's target
    importance: mx.array  # [blocks, n]: the cost of the error that later runs cannot make up for

    @staticmethod
    def of(moments: mx.array, run: int) -> "Feedback":
        """`moments` must be positive definite. MLX factorizes on the CPU only."""
        upper = mx.linalg.cholesky(moments[:, ::-1, ::-1], stream=mx.cpu)[:, ::-1, ::-1]
        carry, importance = [], []
        for start in range(0, moments.shape[-1], run):
            columns = upper[..., start : start + run]
            own = mx.contiguous(columns[:, start : start + run])
            carry.append(columns @ mx.linalg.tri_inv(own, upper=True, stream=mx.cpu))
            importance.append(mx.square(own).sum(-1))
        found = Feedback(run, moments, mx.concatenate(carry, -1), mx.concatenate(importance, -1))
        mx.eval(found.carry, found.importance)
        return found

    def round(self, values: mx.array, round_run: RoundRun) -> list[mx.array]:
        """What `round_run` gives for each run of `values` [blocks, rows, n], joined."""
        stored = []

        # Halving moves the errors in a few large products, where a loop would rewrite all later
        # columns after every run.
        def rounded(start: int, targets: mx.array) -> mx.array:
            stop = start + targets.shape[-1]
            if stop - start == self.run:
                result, *arrays = round_run(start, targets, self.importance[:, start:stop])
                mx.eval(result, arrays)
                stored.append(arrays)
                return result
            half = (stop - start) // self.run // 2 * self.run
            middle = start + half
            first = rounded(start, targets[..., :half])
            moved = (values[..., start:middle] - first) @ self.carry[:, start:middle, middle:stop]
            return mx.concatenate([first, rounded(middle, targets[..., half:] + moved)], -1)

        result = rounded(0, values)
        return [result, *(mx.concatenate(runs, -1) for runs in zip(*stored, strict=True))]
