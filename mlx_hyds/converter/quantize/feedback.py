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


def factorize(matrices: mx.array, run: int) -> tuple[mx.array, mx.array, mx.array]:
    """The upper triangular R with R Rᵀ = `matrices` [B, n, n], which must be positive definite.

    Returns R, the blocks [n / run, B, run, run] along its diagonal, and their inverses. MLX does
    this on the CPU only, which can take seconds. It is finished before the GPU gets the result,
    because macOS ends a command buffer that waits so long.
    """
    mx.eval(matrices)
    mx.eval(lower := mx.linalg.cholesky(matrices[:, ::-1, ::-1], stream=mx.cpu))
    upper = lower[:, ::-1, ::-1]
    diagonal = mx.stack([upper[:, each, each] for each in _runs(matrices.shape[-1], run)])
    mx.eval(inverses := mx.linalg.tri_inv(diagonal, upper=True, stream=mx.cpu))
    return upper, diagonal, inverses


def _runs(width: int, run: int) -> list[slice]:
    return [slice(start, start + run) for start in range(0, width, run)]


@dataclass(frozen=True)
class Feedback:
    """Factorized moments of independent blocks of inputs, for rounding any rows that read them."""

    run: int
    moments: mx.array  # [blocks, n, n]
    carry: mx.array  # [blocks, n, n]: how far the error in one column moves a later one's target
    importance: mx.array  # [blocks, n]: the cost of the error that later runs cannot make up for

    @staticmethod
    def of(moments: mx.array, run: int) -> "Feedback":
        """From positive definite `moments` [blocks, n, n], for runs of `run` columns."""
        upper, diagonal, inverses = factorize(moments, run)
        runs = _runs(moments.shape[-1], run)
        carry = mx.concatenate([upper[..., each] @ inverses[i] for i, each in enumerate(runs)], -1)
        importance = mx.square(diagonal).sum(-1).swapaxes(0, 1).flatten(1)
        mx.eval(carry, importance)
        return Feedback(run, moments, carry, importance)

    def round(self, values: mx.array, round_run: RoundRun) -> list[mx.array]:
        """Rounds `values` [blocks, rows, n] run by run, and concatenates `round_run`'s results."""
        result, stored = self._round(values, round_run, 0, values)
        return [result, *(mx.concatenate(list(runs), -1) for runs in zip(*stored, strict=True))]

    def _round(
        self, values: mx.array, round_run: RoundRun, start: int, targets: mx.array
    ) -> tuple[mx.array, list[list[mx.array]]]:
        """The rounded `targets`, which begin at column `start`, and what stores each of their runs.

        Halving moves the errors in a few large products, where a loop would rewrite all later
        columns after every run.
        """
        stop = start + targets.shape[-1]
        if stop - start == self.run:
            result, *arrays = round_run(start, targets, self.importance[:, start:stop])
            mx.eval(result, arrays)
            return result, [arrays]
        half = (stop - start) // self.run // 2 * self.run
        middle = start + half
        first, stored = self._round(values, round_run, start, targets[..., :half])
        moved = (values[..., start:middle] - first) @ self.carry[:, start:middle, middle:stop]
        second, more = self._round(values, round_run, middle, targets[..., half:] + moved)
        return mx.concatenate([first, second], -1), stored + more
