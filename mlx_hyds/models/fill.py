"""A pass over a chunk of a prompt that fills the cache, and computes nothing else."""

from collections.abc import Iterator
from itertools import groupby, islice

import numpy as np

from mlx_hyds.cache import Step
from mlx_hyds.models.network import Network, run_block
from mlx_hyds.ops.hyper_connection import Streams


def fill_cache(network: Network, step: Step) -> Iterator[Streams]:
    """Builds the writes of a one-row step, and yields the output of each block but the last.

    The caller may pause at each. MLX computes only the keys of the last block, except at the
    positions whose output a drafter needs.
    """
    trunk, drafter = network.model, network.drafter if network.draft_depth != 0 else None
    step.allow_int8(network.int8)
    embeddings = trunk.embed(step.token_ids)
    streams, chosen, outputs = trunk.spread(embeddings), None, {}
    last = len(trunk.layers) - 1
    for number, passed in enumerate(islice(trunk.walk(embeddings, step), last)):
        streams, chosen = passed
        if drafter is not None and number in drafter.blocks:
            outputs[number] = streams
        yield streams

    for span, observed in _spans(step, None if drafter is None else drafter.memory):
        part, keys = step.part(span), None if chosen is None else chosen[:, span]
        output, _ = run_block(trunk.layers[last], _sliced(streams, span), keys, part)
        if drafter is not None and observed:
            read = {n: _sliced(each, span) for n, each in outputs.items()} | {last: output}
            features = drafter.features(read, trunk.collapse(output))
            drafter.observe(features, embeddings[:, span], part)


def _spans(step: Step, memory: int | None) -> Iterator[tuple[slice, bool]]:
    """Cuts the step into spans, and says of each whether the drafter must observe it.

    It must observe the `memory` positions before the step's end and before each snapshot.
    """
    assert step.store is not None
    (positions,) = step.on_host
    until_needed = np.minimum(
        positions[-1] - positions, (-1 - positions) % step.store.snapshot_interval
    )
    start = 0
    for needed, run in groupby((until_needed < (memory or np.inf)).tolist()):
        yield slice(start, start := start + len(list(run))), needed


def _sliced(streams: Streams, span: slice) -> Streams:
    return Streams(*(None if x is None else x[:, span] for x in streams))  # type: ignore[arg-type]
