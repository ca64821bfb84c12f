"""Runs a model whose routed experts stay on the SSD."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_unflatten

from mlx_hyds.cache.step import Step, indices
from mlx_hyds.checkpoint.parameters import StoredParameters
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.errors import InputError
from mlx_hyds.layers.moe import PROJECTIONS, MoE
from mlx_hyds.models.network import Network
from mlx_hyds.models.parameters import is_routed
from mlx_hyds.offload.pool import Pool
from mlx_hyds.ops.runtime.transforms import transforming
from mlx_hyds.ops.sum_experts import sum_experts


@dataclass(frozen=True)
class HashPrefetch:
    """A hash layer, whose experts follow from the tokens alone."""

    table: np.ndarray
    pool: Pool
    first: int

    def prefetch(self, tokens: mx.array) -> None:
        self.pool.prefetch(self.first + np.unique(self.table[np.array(tokens)]))


class StreamedMoE(nn.Module):
    """A MoE layer whose routed experts come from a `Pool`.

    Each choice is computed alone and all are summed last, so hits and misses round alike.
    """

    traceable = False

    def __init__(self, moe: MoE, pool: Pool, first: int) -> None:
        super().__init__()
        self.gate, self.shared_experts = moe.gate, moe.shared_experts
        self.pool, self.first = pool, first  # the pool's number for this layer's expert 0
        self.hash_prefetches: list[HashPrefetch] = []

    def __call__(self, x: mx.array, step: Step) -> mx.array:
        if self.training or (step.plain and transforming()):
            raise InputError("a model whose experts stream from the disk cannot be trained")
        pool = self.pool
        experts, weights = self.gate.choose(x, step)
        for layer in self.hash_prefetches:
            layer.prefetch(step.token_ids)
        chosen = np.array(experts).reshape(-1, experts.shape[-1])
        live = chosen[:, 0] >= 0  # a round's padding has no experts
        chosen[live] += self.first
        shared = self.shared_experts(x, step).flatten(0, 1)
        mx.async_eval(shared)

        tokens, outputs, places, done = x.flatten(0, 1), [], np.full_like(chosen, -1), 0
        for wave in pool.waves(chosen[live]):
            pairs = np.argwhere(np.isin(chosen, wave))
            # In order of expert: the kernels read one once only for the rows that lie together.
            token, choice = pairs[np.argsort(chosen[*pairs.T], kind="stable")].T
            slots = indices(pool.residency.slot_of[chosen[token, choice]].reshape(1, -1, 1))
            y = pool.experts(tokens[indices(token)][None], slots, mx.ones(slots.shape), None)[0]
            pool.in_use.append(y)
            mx.async_eval(y)
            places[token, choice] = done + np.arange(len(token))
            outputs.append(y)
            done += len(token)
        summed = sum_experts(
            mx.concatenate(outputs), indices(places), weights.flatten(0, 1), shared
        )
        return summed.reshape(x.shape)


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


def stream_experts(network: Network, source: StoredParameters, room: int) -> list[Pool]:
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
    pools, streamed = [], {}
    for kind in kinds:
        slots = 1 + int(max(per_layer, 0) * len(kind.layers))
        slots = min(slots, network.config.n_routed_experts * len(kind.layers))
        pools.append(pool := Pool(modules[kind.layers[0]], kind.layers, source, slots))
        for number, layer in enumerate(kind.layers):
            name = layer.removesuffix(".switch_mlp")
            streamed[name] = StreamedMoE(modules[name], pool, number * pool.per_layer)
    hashed = [moe for moe in streamed.values() if "tid2eid" in moe.gate]
    for moe in hashed:
        hashed[0].hash_prefetches.append(
            HashPrefetch(np.array(moe.gate.tid2eid), moe.pool, moe.first)
        )
    network.update_modules(tree_unflatten(streamed))
    network.train(network.training)
    return pools
