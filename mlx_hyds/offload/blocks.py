"""A streamed model's decoding steps, traced block by block so that any block can run twice."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.cache.step import Step, Store
from mlx_hyds.models.network import Passed, Trunk, run_block
from mlx_hyds.models.tracing import Replays
from mlx_hyds.offload.ahead import Run
from mlx_hyds.offload.streaming import Routed, StreamedMoE, unchecked
from mlx_hyds.offload.variants import Tuner
from mlx_hyds.ops.hyper_connection import Streams


def walk_ahead(
    trunk: Trunk, replays: Replays, choice: Hashable, tuner: Tuner, embeddings: mx.array, step: Step
) -> Iterator[Passed]:
    """`Trunk.walk`, for a replayable step. It queues the blocks as it goes."""
    store, blocks = step.store, trunk.layers
    assert store is not None
    own: dict[str, dict] = defaultdict(dict)  # a trace takes all of its store's buffers as inputs
    for name, buffer in store.buffers.items():
        if name.startswith("layers."):
            own[name.split(".", 2)[1]][name] = buffer

    def build(number: int, passed: Passed) -> tuple[Passed, Routed | None]:
        given, buffers = (*passed[0][:4], passed[1], step.live), own[str(number)]
        arrays, present = [x for x in given if x is not None], (*[x is not None for x in given],)
        reports: list[Routed] = []
        outer = unchecked.set(reports)
        step.store = Store(store.snapshot_interval, buffers, store.packing)
        try:
            *streams, chosen = replays.pieces[number](
                blocks[number], _run_block, step, choice, *arrays, present=present
            )
        finally:
            unchecked.reset(outer)
            step.store = store
            store.buffers.update(buffers)  # a first step makes them
        return (Streams(*streams), chosen), reports[-1] if reports else None

    layers = [next((x for x in block.values() if type(x) is StreamedMoE), None) for block in blocks]
    return Run(build, layers, tuner).outputs((trunk.spread(embeddings), None), step.token_ids)


def _run_block(block: nn.Module, step: Step, *arrays: mx.array, present: tuple[bool, ...]) -> list:
    """`run_block` as a trace takes it: with only the arrays that are `present`."""
    rest = iter(arrays)
    *streams, chosen, step.live = (next(rest) if each else None for each in present)
    output, chosen = run_block(block, Streams(*streams), chosen, step)  # type: ignore[arg-type]
    return [*output[:4], chosen]
