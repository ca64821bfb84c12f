"""Flash's passes, as the calls that its layers make on a real pool and a simulated machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.cost_model.costs import Costs, Passes
from benchmarks.large_models.witness.machine import Machine, wait
from benchmarks.large_models.witness.routing import HASH_LAYERS
from mlx_hyds.models.parameters import in_drafter
from mlx_hyds.offload import pool as pools
from mlx_hyds.offload.streaming import kinds_of
from mlx_hyds.offload.uncached import ShardReader

# To build a token's graph, as `benchmarks.performance` measures it on Linux.
BUILD_SECONDS = 2.5e-3


class Work(NamedTuple):
    """A pass's seconds on the GPU. All but the head's are those of a mean layer."""

    attention: float  # everything up to the router
    shared: float
    routed: float
    head: float

    @classmethod
    def of(cls, passes: Passes, costs: Costs, tokens: int) -> "Work":
        work = passes.workload
        experts = [part for part in work.trunk if part.kernel.startswith("experts")]
        shared, routed = (
            passes.products([part for part in experts if part.routed == kind], tokens).total
            for kind in (False, True)
        )
        head = passes.products(work.head, 1).total if tokens == 1 else 0
        each = costs.total - shared - routed - head, shared, routed
        return cls(*(seconds / work.config.num_hidden_layers for seconds in each), head)


class Replay:
    """A pool of `slots` for a lazily loaded `model`, whose files need hold no data."""

    def __init__(self, model, slots: int, machine: Machine) -> None:
        self.machine, source = machine, model.source
        (kind,) = kinds_of(source.weights)
        layers = [name for name in kind.layers if not in_drafter(name)]  # as a plan leaves it out
        like = dict(model.named_modules())[layers[0]]

        def memory(array):
            return machine.disk.slots(slots, array.nbytes // slots)

        with patch.object(pools, "raw_bytes", memory):
            reader = ShardReader(source.folder, source.checkpoint.shards)
            self.pool = pools.Pool(like, layers, source, slots, reader)
        self.pool._threads = machine.disk

    @contextmanager
    def simulated(self) -> Iterator[None]:
        clock = SimpleNamespace(perf_counter=self.machine.clock)
        with (
            patch("os.preadv", self.machine.disk.preadv),
            patch.multiple(pools, time=clock, wait=wait),
        ):
            yield

    def forward(self, chosen: np.ndarray, work: Work) -> None:
        """One pass, in the order of `StreamedMoE`. `chosen` is [tokens, layers, k]."""
        machine, pool, layers = self.machine, self.pool, chosen.shape[1]
        machine.now += BUILD_SECONDS
        for layer in range(HASH_LAYERS):
            machine.run(pool.prefetch, np.unique(chosen[:, layer]) + layer * pool.per_layer)
        for layer in range(layers):
            machine.compute(work.attention)
            machine.await_gpu()
            machine.run(pool.fetch, layer, chosen[:, layer])
            machine.compute(work.shared + work.routed)
        machine.compute(work.head)
        machine.await_gpu()
