"""A streamed model's decoding steps, traced block by block so that any block can run twice."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import ClassVar
from weakref import WeakKeyDictionary

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.cache.step import Step
from mlx_hyds.models.network import Passed, Trunk, run_block
from mlx_hyds.models.tracing import Replays
from mlx_hyds.offload.ahead import Run
from mlx_hyds.offload.streaming import Routed, unchecked
from mlx_hyds.offload.variants import Tuner
from mlx_hyds.ops.hyper_connection import Streams


class TracedBlocks:
    """The traces of each block of one trunk."""

    _all: ClassVar[WeakKeyDictionary[Replays, "TracedBlocks"]] = WeakKeyDictionary()

    def __init__(self) -> None:
        self.replays: dict[int, Replays] = defaultdict(Replays)
        self.tuner = Tuner()

    @classmethod
    def of(cls, replays: Replays) -> "TracedBlocks":
        """Those of the model that has these `replays`, with which they are dropped."""
        return cls._all.get(replays) or cls._all.setdefault(replays, cls())

    def walk(
        self, trunk: Trunk, choice: Hashable, embeddings: mx.array, step: Step
    ) -> Iterator[Passed]:
        """`Trunk.walk`, for a replayable step. It computes each block before it yields it."""
        store = step.store
        assert store is not None
        own: dict[str, dict] = defaultdict(dict)  # a trace takes all of a store's buffers as inputs
        for name, buffer in store.buffers.items():
            if name.startswith("layers."):
                own[name.split(".", 2)[1]][name] = buffer

        def build(number: int, passed: Passed) -> tuple[Passed, Routed | None]:
            given, buffers = (*passed[0][:4], passed[1], step.live), own[str(number)]
            reports: list[Routed] = []
            outer, step.store = unchecked.set(reports), replace(store, buffers=buffers)
            try:
                *streams, chosen = self.replays[number](
                    trunk.layers[number],
                    _run_block,
                    step,
                    choice,
                    *[array for array in given if array is not None],
                    present=(*[array is not None for array in given],),
                )
            finally:
                unchecked.reset(outer)
                step.store = store
                store.buffers.update(buffers)  # a first step makes them
            return (Streams(*streams), chosen), reports[-1] if reports else None

        run = Run(build, len(trunk.layers), self.tuner)
        return run.outputs((trunk.spread(embeddings), None), step.token_ids)


def _run_block(block: nn.Module, step: Step, *arrays: mx.array, present: tuple[bool, ...]) -> list:
    """`run_block` as a trace takes it: with only the arrays that are `present`."""
    rest = iter(arrays)
    *streams, chosen, step.live = (next(rest) if each else None for each in present)
    output, chosen = run_block(block, Streams(*streams), chosen, step)  # type: ignore[arg-type]
    return [*output[:4], chosen]
