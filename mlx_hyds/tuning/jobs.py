"""Finds the work to time: real calls of each op, from a few layers of a model."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_hyds.cache.step import Step, Store
from mlx_hyds.models import budget
from mlx_hyds.models.network import Network
from mlx_hyds.ops.runtime.dispatch import Call, Key, Op, recording
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.linears import MAX_ROWS
from mlx_hyds.ops.runtime.slices import sketching

MAX_LAYERS = 5
# Steps of other tokens choose other experts. Between them, these read more than a cache holds.
DECODE_STEPS = 4


class Pass(NamedTuple):
    """One pass through a model: `rows` tokens that end at `context`."""

    rows: int
    context: int
    weight: float = 1.0  # how much its time counts in choosing a winner

    @property
    def decoding(self) -> bool:
        return self.rows <= MAX_ROWS


@dataclass(eq=False)
class Job:
    """Calls of one op that are alike in key and in every shape, and so take the same time."""

    op: Op
    key: Key
    rows: int
    calls: list[Example] = field(default_factory=list)  # with different values
    counts: Counter[Pass] = field(default_factory=Counter)  # how many each pass makes, in all


def find_jobs(network: Network, passes: Sequence[Pass]) -> list[Job]:
    """Runs one layer of each kind on random tokens. The other layers' weights are never read."""
    plans = {each: _kinds_by_layer(network, each) for each in passes}
    layers, draw = _covering_layers(network, list(plans.values())), Draw()
    jobs: dict[tuple, Job] = {}
    for each, plan in plans.items():
        counts = Counter(kind for layer in plan for kind in layer)
        if counts.keys() - jobs.keys():
            with _only(network, layers):
                steps = list(_run(network, each, draw))
            for calls in steps:
                for kind, call in {_kind(call): call for call in calls}.items():
                    if kind is None:
                        continue
                    job = jobs.setdefault(kind, Job(call.op, kind[1], each.rows))
                    if len(job.calls) < len(steps):
                        job.calls.append(Example(*call.args, **call.kwargs))
        for known in counts.keys() & jobs.keys():
            jobs[known].counts[each] = counts[known]
    return [job for job in jobs.values() if job.counts]


def _kind(call: Call) -> tuple[Op, Key, tuple] | None:
    """Equal for the calls of one job. None if no kernel could serve the call."""
    if (key := call.op.key(*call.args, **call.kwargs)) is None:
        return None
    leaves = dict(tree_flatten([call.args, call.kwargs, call.result])).values()
    return call.op, key, tuple(leaf.shape for leaf in leaves if isinstance(leaf, mx.array))


def _step(each: Pass, tokens: mx.array, store: Store) -> Step:
    return Step([each.context - each.rows], each.rows, tokens, store)


def _kinds_by_layer(network: Network, each: Pass) -> list[list[tuple]]:
    """The kinds of call in each layer, then in a decode step's head. The pass is only built."""
    tokens, store = mx.zeros((1, each.rows), mx.uint32), Store(network.config.snapshot_interval)
    ends = [0]
    with _only(network, network.model.layers), sketching(), recording() as calls:
        network.forward(_step(each, tokens, store), watch=lambda *_: ends.append(len(calls)))
    if each.decoding:  # nothing reads a chunk's logits
        ends.append(len(calls))
    return [[*filter(None, map(_kind, calls[start:end]))] for start, end in pairwise(ends)]


def _covering_layers(network: Network, plans: list[list[list[tuple]]]) -> list[nn.Module]:
    """The first layer, and those that make a new kind of call, as far as memory allows."""
    chosen: list[nn.Module] = []
    seen: set[Hashable] = set()
    room = budget.usable_bytes() // 2
    for index, layer in enumerate(network.model.layers):
        kinds = {kind for plan in plans for kind in plan[index]}
        size = sum(array.nbytes for array in dict(tree_flatten(layer.parameters())).values())
        if not chosen or (kinds - seen and size <= room and len(chosen) < MAX_LAYERS):
            chosen.append(layer)
            seen |= kinds
            room -= size
    return chosen


@contextmanager
def _only(network: Network, layers: list[nn.Module]) -> Iterator[None]:
    """Makes the network one of these layers, without a drafter."""
    before = network.model.layers, network.draft_depth
    network.model.layers, network.draft_depth = layers, 0
    try:
        yield
    finally:
        network.model.layers, network.draft_depth = before


def _run(network: Network, each: Pass, draw: Draw) -> Iterator[list[Call]]:
    """The op calls of a few steps, evaluated, on a cache of random values.

    On a cache of zeros all keys would tie, and attention would read neighbouring ones.
    """

    def tokens() -> mx.array:
        return draw.integers([1, each.rows], 0, network.config.vocab_size).astype(mx.uint32)

    store = Store(network.config.snapshot_interval)
    with sketching():
        network.forward(_step(each, tokens(), store))  # only built, to make the buffers
    for buffer in store.buffers.values():
        buffer.parts = [draw.normal(part.shape, part.dtype) for part in buffer.parts]
    for _ in range(DECODE_STEPS if each.decoding else 1):
        with recording() as calls:
            network.forward(_step(each, tokens(), store), watch=lambda _, streams: mx.eval(streams))
        yield calls
