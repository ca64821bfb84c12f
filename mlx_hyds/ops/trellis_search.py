"""The encoder of the trellis code: Viterbi's search for the symbols nearest to runs of weights."""

import itertools
from collections.abc import Iterator

import mlx.core as mx

from mlx_hyds.checkpoint import trellis
from mlx_hyds.ops.runtime.dispatch import Op
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import Kernel, ceil_div, scalar
from mlx_hyds.ops.runtime.launcher import Launcher

THREADS = 64

# The subset on each branch, by [path bit three ago, two ago, one ago, now]. The last three are the
# state that the branch enters, and the first three the state that it leaves.
BRANCHES = [trellis.subset(*path[::-1]) for path in itertools.product((0, 1), repeat=4)]


@Op
def trellis_search(targets: mx.array, importance: mx.array, bits: int) -> tuple[mx.array, mx.array]:
    """The uint8 symbols, and their levels, that minimise `sum(importance * (level - target)²)`.

    `targets` [M, rows, run] are float32 weights over their scales, and `importance` is [M, run].
    """
    columns = mx.contiguous(targets.moveaxis(-1, 0))
    nearest = _nearest_by_subset(columns, bits)
    errors = mx.square(nearest - columns) * importance.T[..., None]

    cost = mx.where(mx.arange(trellis.STATES) == 0, 0.0, mx.inf)[:, None, None]
    subsets, left, choices = mx.array(BRANCHES), mx.arange(len(BRANCHES)) // 2, []
    for t in range(len(columns)):
        zero, one = (cost[left] + errors[:, t][subsets]).split(2)
        cost = mx.minimum(zero, one)
        choices.append(one < zero)

    state, branches = cost.argmin(0, keepdims=True).astype(mx.uint8), []
    for choice in reversed(choices):
        branches.append(state | mx.take_along_axis(choice, state, 0).view(mx.uint8) << 3)
        state = branches[-1] >> 1
    path = mx.concatenate(branches[::-1])
    subset = trellis.subset(*(path >> ago & 1 for ago in range(4)))
    levels = mx.take_along_axis(nearest, subset[None], 0)[0]
    high = sum((levels.abs() >= size).view(mx.uint8) for size in trellis.magnitudes(bits)[4::4])
    symbols = path & 1 | (levels < 0).view(mx.uint8) << 1 | high << 2
    return symbols.moveaxis(0, -1), levels.moveaxis(0, -1)


def _nearest_by_subset(x: mx.array, bits: int) -> mx.array:
    """[4, ...]: the level of each subset that is nearest to x."""
    sizes = trellis.magnitudes(bits)
    ascending, nearest = [-size for size in sizes[::-1]] + sizes, []
    for subset in range(4):
        best = mx.array(ascending[subset])
        for below, above in itertools.pairwise(ascending[subset::4]):
            best = mx.where(x > (below + above) / 2, above, best)
        nearest.append(best)
    return mx.stack(nearest)


@trellis_search.launcher
class TrellisSearch(Launcher):
    @staticmethod
    def key(targets: mx.array, importance: mx.array, bits: int) -> tuple | None:
        return (
            (bits, targets.shape[-1]) if targets.dtype == importance.dtype == mx.float32 else None
        )

    def __init__(self, bits: int, run: int) -> None:
        self.bits, self.run = bits, run
        inputs, outputs = ["targets", "importance", "rows"], ["symbols", "levels"]
        self.kernel = Kernel("trellis_search", inputs, outputs, BITS=bits, RUN=run)

    def __call__(
        self, targets: mx.array, importance: mx.array, bits: int
    ) -> tuple[mx.array, mx.array]:
        matrices, rows, _ = targets.shape
        inputs = [targets, mx.broadcast_to(importance, (matrices, self.run)), scalar(rows)]
        groups, dtypes = (ceil_div(rows, THREADS), matrices, 1), [mx.uint8, mx.float32]
        symbols, levels = self.kernel(inputs, [targets.shape] * 2, dtypes, groups, THREADS)
        return symbols, levels

    def examples(self, draw: Draw) -> Iterator[Example]:
        # On this grid every sum is exact, so the kernel must break each tie as the definition does.
        targets = draw.integers([2, THREADS + 3, self.run], -128, 129) / 16
        yield Example(targets, draw.integers([2, self.run], 0, 5).astype(mx.float32), self.bits)
