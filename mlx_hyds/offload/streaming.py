"""Runs a model whose routed experts stay on the SSD."""

from collections import UserList, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_unflatten

from mlx_hyds.cache.step import Step, indices
from mlx_hyds.checkpoint.formats import raw_bytes
from mlx_hyds.checkpoint.parameters import StoredParameters
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.errors import InputError
from mlx_hyds.layers.moe import MLP, PROJECTIONS, MoE
from mlx_hyds.models.network import Network
from mlx_hyds.models.parameters import is_routed
from mlx_hyds.models.tracing import pause
from mlx_hyds.offload.pool import LONG_CHUNK, Pool
from mlx_hyds.offload.uncached import ShardReader
from mlx_hyds.ops.experts import MAX_CHOICES
from mlx_hyds.ops.project import Float32
from mlx_hyds.ops.runtime.transforms import transforming
from mlx_hyds.ops.sum_experts import sum_experts
from mlx_hyds.ops.swiglu import feed_forward

Waves = Callable[[int, np.ndarray], Iterator[np.ndarray]]  # as `Pool.waves`


@dataclass(frozen=True, eq=False)
class HashLayers:
    """The layers whose experts follow from the tokens alone, and can be read before they run."""

    tables: list[tuple[Pool, np.ndarray]]  # the pool's numbers of each token's experts

    def prefetch(self, tokens: mx.array) -> int:
        """Starts to read the experts of `tokens`, and tells how many were absent."""
        ids = np.array(tokens)
        return sum(len(pool.prefetch(np.unique(table[ids]))) for pool, table in self.tables)


class Routed(NamedTuple):
    """The inputs of a streamed layer's experts in one step."""

    pool: Pool
    layer: int
    shared: MLP
    x: mx.array
    experts: mx.array
    weights: mx.array
    slots: mx.array  # as the GPU found them in the table: -1 for an absent expert

    def found(self) -> list[int]:
        """The `slots`, once the GPU has looked them up."""
        return np.asarray(self.slots).ravel().tolist()

    def chosen(self) -> np.ndarray:
        """The `experts` [tokens, k]."""
        return np.asarray(self.experts).reshape(-1, self.experts.shape[-1])

    def again(self) -> mx.array:
        """The layer's output from the same kernels, now that the pool has all its experts."""
        slots = self.pool.slots_of(self.layer, self.chosen()).reshape(self.experts.shape)
        return self.pool.experts(self.x, indices(slots), self.weights, self.shared)


# While this is set, a layer does not wait for absent experts. It leaves them out, and reports here.
unchecked: ContextVar[list[Routed] | None] = ContextVar("unchecked", default=None)


class StreamedMoE(nn.Module):
    """A MoE layer whose routed experts come from a `Pool`.

    It is a resident layer's graph, with slots in place of experts. In decoding the GPU looks those
    up, and `ahead.py` checks afterwards that none was absent. A prompt or a drafter pauses after
    the router, while the host reads what is absent and writes the slots' numbers into the graph.
    """

    def __init__(self, moe: MoE, pool: Pool, layer: int) -> None:
        super().__init__()
        self.gate, self.shared_experts = moe.gate, moe.shared_experts
        self.pool, self.layer = pool, layer  # among the pool's
        self.hash_layers: HashLayers | None = None  # in the first of them

    @property
    def first_layers(self) -> tuple[Float32]:
        return (Float32(self.gate),)

    def __call__(self, x: mx.array, step: Step, *projected: mx.array) -> mx.array:
        if self.training or (step.plain and transforming()):
            raise InputError("a model whose experts stream from the disk cannot be trained")
        pool = self.pool
        experts, weights = self.gate.choose(x, step, *projected)
        if unchecked.get() is not None:
            # The block's writes to the cache must not hang on an output that may be discarded.
            slots = step.after_writes(pool.tables.on_gpu[self.layer][experts])
            pause(partial(_report, self), x, experts, weights, slots)
            return pool.experts(x, slots, weights, self.shared_experts)
        if self.hash_layers is not None:
            pause(self.hash_layers.prefetch, step.token_ids)
        if min(experts.size, pool.per_layer) > pool.capacity:
            return self._in_waves(pool.waves, x, experts, weights, step)
        if not step.replayable and runs_hits_first(x.shape[0] * x.shape[1], experts.shape[2]):
            return self._in_waves(pool.hits_then_misses, x, experts, weights, step)
        slots = indices(np.full(experts.shape, -1))
        pause(partial(_fetch, pool, self.layer), experts, slots)
        # Otherwise a trace would take them for a constant, whose value it may bake in.
        (slots,) = mx.depends([slots], [experts])
        y = pool.experts(x, slots, weights, self.shared_experts, step.int8)
        pause(pool.queue, y)
        return y

    def _in_waves(
        self, waves: Waves, x: mx.array, experts: mx.array, weights: mx.array, step: Step
    ) -> mx.array:
        """Computes each choice alone and sums them last, so that all waves round as one would."""
        pool, chosen = self.pool, np.array(experts).reshape(-1, experts.shape[-1])
        tokens, outputs, places, done = x.flatten(0, 1), [], np.full_like(chosen, -1), 0
        shared = feed_forward(self.shared_experts, tokens)
        mx.async_eval(shared)

        for wave in waves(self.layer, chosen):
            pairs = np.argwhere(wave >= 0)
            # In order of expert: the kernels read one once only for the rows that lie together.
            token, choice = pairs[np.argsort(chosen[*pairs.T], kind="stable")].T
            # A chunk's few misses would otherwise go to the decode kernels, which round otherwise.
            padding = 0, max(min(chosen.size, MAX_CHOICES) - len(token), 0)
            slots = indices(np.pad(wave[token, choice], padding, constant_values=-1)[None, :, None])
            rows = tokens[indices(np.pad(token, padding))][None]
            y = pool.experts(rows, slots, mx.ones(slots.shape), None, step.int8)[0]
            pool.queue(y)
            places[token, choice] = done + np.arange(len(token))
            outputs.append(y)
            done += len(y)
        summed = sum_experts(
            mx.concatenate(outputs), indices(places), weights.flatten(0, 1), shared
        )
        return summed.reshape(x.shape)


def runs_hits_first(tokens: int, top_k: int) -> bool:
    """Whether a chunk runs in two waves. A longer one finds its experts read ahead, and a shorter
    one takes the decode kernels, which sum all choices themselves."""
    return tokens * (top_k + 1) > MAX_CHOICES and tokens < LONG_CHUNK


def _report(moe: StreamedMoE, *arrays: mx.array) -> None:
    if (reports := unchecked.get()) is not None:
        reports.append(Routed(moe.pool, moe.layer, moe.shared_experts, *arrays))


def _fetch(pool: Pool, layer: int, experts: mx.array, slots: mx.array) -> None:
    """Writes where `experts` [B, L, k] are into the memory of `slots`."""
    found = pool.fetch(layer, np.asarray(experts).reshape(-1, experts.shape[-1]))
    raw_bytes(slots).view(np.int32)[:] = found.ravel()


@dataclass(frozen=True)
class ExpertGroup:
    """Layers whose experts are stored alike, and so can share slots."""

    layers: list[str]
    slot_bytes: int


def kinds_of(weights: dict[str, Weight]) -> list[ExpertGroup]:
    layers: dict[Hashable, list[str]] = defaultdict(list)
    sizes = {}
    for layer in dict.fromkeys(name.rsplit(".", 2)[0] for name in weights if is_routed(name)):
        matrices = [weights[f"{layer}.{projection}.weight"] for projection in PROJECTIONS]
        formats = tuple(weight.lossless for weight in matrices)
        layers[formats].append(layer)
        sizes[layer] = sum(weight.lossless.nbytes(weight.shape[1:]) for weight in matrices)
    return [ExpertGroup(names, sizes[names[0]]) for names in layers.values()]


def stream_experts(network: Network, source: StoredParameters, room: int) -> Sequence[Pool]:
    """Replaces the still unread experts by pools that take `room` bytes, and at least one slot."""
    for name, weight in source.weights.items():
        repacked = weight.pieces[0][0].block_scaled or weight.stored_format != weight.lossless
        if is_routed(name) and repacked:
            raise InputError(
                f"{source.folder} is too large for memory, and its experts can stream from the "
                "disk only once it is converted: run `mlx_hyds convert`"
            )
    modules, kinds = dict(network.named_modules()), kinds_of(source.weights)
    spare = room - sum(kind.slot_bytes for kind in kinds)
    per_layer = spare / sum(kind.slot_bytes * len(kind.layers) for kind in kinds)
    pools, streamed, reader = [], {}, ShardReader(source.folder, source.checkpoint.shards)
    for kind in kinds:
        slots = 1 + int(max(per_layer, 0) * len(kind.layers))
        slots = min(slots, network.config.n_routed_experts * len(kind.layers))
        pools.append(pool := Pool(modules[kind.layers[0]], kind.layers, source, slots, reader))
        for number, layer in enumerate(kind.layers):
            name = layer.removesuffix(".switch_mlp")
            streamed[name] = StreamedMoE(modules[name], pool, number)
    if hashed := [moe for moe in streamed.values() if "tid2eid" in moe.gate]:
        hashed[0].hash_layers = HashLayers(
            [(x.pool, np.array(x.gate.tid2eid) + x.layer * x.pool.per_layer) for x in hashed]
        )
    if any(pool.capacity < pool.per_layer for pool in pools):
        network.replays = None  # a step may need waves, whose number no trace can know
    network.update_modules(tree_unflatten(streamed))
    network.train(network.training)
    return UserList(pools)  # a module would take a list for parameters, and a trace for inputs
