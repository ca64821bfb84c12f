"""An op with three variants and no Metal, for testing the choice between them."""

import shutil
from contextlib import contextmanager

from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import OPS, Op, forget_verdicts
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Trial, Variant

VARIANTS = [Variant(tile="units", optional=True), Variant(tile="wide"), Variant(tile="narrow")]


class Toy:
    def __init__(self):
        self.log, self.broken, self.uneven = [], (), ()
        self.trouble = lambda tile: None  # called ahead of each launch, and may raise
        toy = self

        @Op
        def doubled(x):
            self.trouble("plain")
            self.log.append(("plain", x.shape[1]))
            return 2 * x

        @doubled.launcher
        class Doubled(Launcher):
            key = staticmethod(lambda x: ("decode" if x.shape[1] <= 8 else "prefill",))
            trial = staticmethod(lambda phase: Trial(phase, [*VARIANTS, PLAIN]))

            def __init__(self, phase, tile):
                self.phase, self.tile, self.digest = phase, tile, phase + tile

            def __call__(self, x):
                toy.trouble(self.tile)
                toy.log.append((self.tile, x.shape[1]))
                drift = 1e-6 * x.shape[1] * (self.tile in toy.uneven)
                return x * (3 if self.tile in toy.broken else 2 + drift)

            def examples(self, draw):
                yield Example(draw.normal([1, 3 if self.phase == "decode" else 9, 4]))

        self.op = doubled

    def runs(self, rows=1):
        self.op(Draw().normal([1, rows, 4]))
        return self.log[-1][0]

    def raise_in(self, tile, message):
        def trouble(launched):
            if launched == tile:
                raise RuntimeError(message)

        self.trouble = trouble

    def recover(self):
        """As in a new process, with the trouble gone."""
        self.trouble = lambda tile: None
        forget_verdicts()

    def break_down(self, *tiles):
        """As on another Mac, where these variants give wrong results."""
        self.broken = tiles
        shutil.rmtree(verdicts.folder(), ignore_errors=True)
        forget_verdicts()


@contextmanager
def toy_op():
    made = Toy()
    try:
        yield made
    finally:
        del OPS[made.op.name]
