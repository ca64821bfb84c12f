"""Flash's passes through the real streamed layers, pool and reader, on a simulated machine.

Only the router and the kernels are stand-ins: one gives the recorded choices, and the others note
what they would cost the GPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from benchmarks.cost_model.costs import Costs, Passes
from benchmarks.large_models.witness.guesses import EarlyRouter
from benchmarks.large_models.witness.machine import Machine, wait
from benchmarks.large_models.witness.routing import HASH_LAYERS
from mlx_hyds.cache.step import Step, indices
from mlx_hyds.models.network import Passed
from mlx_hyds.models.parameters import in_drafter
from mlx_hyds.offload import ahead, streaming
from mlx_hyds.offload import pool as pools
from mlx_hyds.offload.streaming import HashLayers, Routed, StreamedMoE, kinds_of
from mlx_hyds.offload.uncached import ShardReader
from mlx_hyds.offload.variants import Tuner
from mlx_hyds.ops.hyper_connection import Streams

# The host's time for a token's graph, on Linux: building a resident one, as `performance` measures
# it, and building and scheduling a streamed one, as `large_models host` does.
BUILD_SECONDS, SCHEDULE_SECONDS = 2.5e-3, 19.6e-3
LOOKUP_SECONDS = 6e-6  # the launch that reads a layer's table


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


@dataclass
class Job:
    """Kernels that run once their `output` is queued. Experts that are not in `slots` are free."""

    output: mx.array
    seconds: float
    slots: mx.array | None = None
    seconds_a_slot: float = 0.0
    after: mx.array | None = None  # the output of another job, which this one reads
    end: float | None = None


class Replay:
    """A pool of `slots` for a lazily loaded `model`, whose files need hold no data."""

    def __init__(self, model, slots: int, machine: Machine, host: float = BUILD_SECONDS) -> None:
        self.machine, self.host, self.tuner, source = machine, host, Tuner(), model.source
        (kind,) = kinds_of(source.weights)
        layers = [name for name in kind.layers if not in_drafter(name)]  # as a plan leaves it out
        like = dict(model.named_modules())[layers[0]]

        def memory(array):
            return machine.disk.slots(slots, array.nbytes // slots)

        with patch.object(pools, "raw_bytes", memory):
            reader = ShardReader(source.folder, source.checkpoint.shards)
            self.pool = pools.Pool(like, layers, source, slots, reader)
        self.pool._threads, self.pool.experts = machine.disk, self._experts
        moe = SimpleNamespace(
            gate=SimpleNamespace(choose=self._choose), shared_experts=nn.Identity()
        )
        self._layers = [StreamedMoE(moe, self.pool, layer).eval() for layer in range(len(layers))]
        self._early = EarlyRouter()
        self._jobs: dict[int, Job] = {}  # by the id of their output

    @contextmanager
    def simulated(self) -> Iterator[None]:
        clock = SimpleNamespace(perf_counter=self.machine.clock)
        with (
            patch("os.preadv", self.machine.disk.preadv),
            patch.multiple(mx, async_eval=self._queue, eval=self._await),
            patch.multiple(pools, time=clock, wait=wait),
            patch.object(ahead, "time", clock),
            patch.object(streaming, "feed_forward", self._shared),
        ):
            yield

    def forward(self, chosen: np.ndarray, work: Work) -> None:
        """One pass. `chosen` is [tokens, layers, k], and a token's id is its place there."""
        machine, pool, self._work, self._jobs = self.machine, self.pool, work, {}
        tokens, x = mx.array([[*range(len(chosen))]]), mx.zeros((1, len(chosen), 1))
        step = Step([0], len(chosen), tokens)
        hashed = [(pool, chosen[:, n] + n * pool.per_layer) for n in range(HASH_LAYERS)]
        self._layers[0].hash_layers = hash_layers = HashLayers(hashed)

        class TimedRouted(Routed):
            def found(routed) -> list[int]:
                self._await(routed.slots)
                return super().found()

        def build(number: int, passed: Passed) -> tuple[Passed, Routed]:
            with machine.uncharged():
                self._chosen = chosen[:, number]
                if number >= HASH_LAYERS and self._lacks(passed[0].branch):
                    absent = pool.slots_of(number, np.arange(pool.per_layer)) < 0
                    self._chosen = self._early.choose(self._chosen[0], absent)[None]
                outer = streaming.unchecked.set(reports := [])
                output = self._layers[number](x, step)
                streaming.unchecked.reset(outer)
                routed = TimedRouted(*reports[0])
                seconds = work.attention + LOOKUP_SECONDS
                self._jobs[id(routed.slots)] = Job(routed.slots, seconds, after=passed[0].branch)
            machine.now += self.host / len(self._layers)
            return (Streams(x, branch=output), None), routed

        if len(chosen) == 1:
            run = ahead.Run(build, self._layers, self.tuner)
            machine.run(list, run.outputs((Streams(x), None), tokens))
        else:
            machine.now += self.host
            machine.run(hash_layers.prefetch, tokens)  # which does not wait for the first router
            for layer in self._layers:
                self._chosen = chosen[:, layer.layer]
                machine.compute(work.attention)
                machine.await_gpu()
                machine.run(layer, x, step)
        machine.compute(work.head)
        machine.await_gpu()

    def _choose(self, x: mx.array, step: Step) -> tuple[mx.array, mx.array]:
        return (experts := indices(self._chosen[None])), mx.ones(experts.shape)

    def _shared(self, _, x: mx.array) -> mx.array:
        return self._add(Job(mx.zeros(x.shape), self._work.shared))

    def _experts(self, x, slots, weights, shared, int8=False):
        with self.machine.uncharged():
            each = self._work.routed / len(np.unique(self._chosen))
        output = mx.zeros(x.shape)
        if shared is None:  # a wave, whose output is queued without its first axis
            return [self._add(Job(output[0], 0, slots, each))]
        return self._add(Job(output, self._work.shared, slots, each))

    def _add(self, job: Job) -> mx.array:
        self._jobs[id(job.output)] = job
        return job.output

    def _lacks(self, output: mx.array) -> bool:
        return bool((np.asarray(self._jobs[id(output)].slots) < 0).any())

    def _queue(self, output: mx.array | None) -> None:
        if (job := self._jobs.get(id(output))) and job.end is None:
            self._queue(job.after)
            with self.machine.uncharged():
                np.asarray(output)  # a lookup reads the table as it is now
                slots = () if job.slots is None else np.setdiff1d(np.asarray(job.slots), -1)
            job.end = self.machine.compute(job.seconds + job.seconds_a_slot * len(slots))

    def _await(self, outputs: mx.array | list | None) -> None:
        for output in outputs if isinstance(outputs, list) else [outputs]:
            if job := self._jobs.get(id(output)):
                self.machine.await_gpu(job.end)
