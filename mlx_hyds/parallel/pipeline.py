"""Each rank runs some of the layers. As in mlx-lm, rank 0 has the last ones.

Rank 0 also has the head and the drafter, and gives every rank the logits.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.cache import Step
from mlx_hyds.errors import InputError
from mlx_hyds.models import Config, architecture_of
from mlx_hyds.models.network import Network
from mlx_hyds.models.parameters import EMBEDDING
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.runtime.linears import MAX_ROWS
from mlx_hyds.parallel.ranks import Group

Passed = tuple[Streams, mx.array | None]


def layer_bytes(config: Config, sizes: Mapping[str, int]) -> list[int]:
    """What comes with each layer, from the size of each parameter."""
    layers = [0] * config.num_hidden_layers
    for name, size in sizes.items():
        layers[int(name.split(".")[2]) if name.startswith("model.layers.") else -1] += size
    layers[0] += sizes[EMBEDDING]  # the last stage has it too, for the drafter
    return layers


def divide_layers(
    config: Config, memories: Sequence[int], sizes: Sequence[int] | None = None
) -> list[range]:
    """Each rank's layers, so that the fullest rank is as empty as it can be.

    Without `sizes` all layers weigh the same, and a drafter as much as a layer per stage.
    """
    layers, ranks = config.num_hidden_layers, len(memories)
    targets = architecture_of(config).drafter_inputs(config)
    latest = min(targets, default=layers - 1)  # a drafter must be with the layers that it reads
    if latest + 1 < ranks:
        raise InputError(
            f"this model's layers fill a pipeline of at most {latest + 1} ranks, not {ranks}"
        )
    before = [0, *accumulate(sizes or [*[1] * (layers - 1), 1 + (len(targets) or 1)])]

    def fullness(stages: list[range]) -> list[float]:
        pairs = zip(stages, memories[-len(stages) :], strict=True)
        return sorted(
            ((before[s.stop] - before[s.start]) / room for s, room in pairs), reverse=True
        )

    @cache
    def best(stop: int, count: int) -> list[range]:
        """The layers up to `stop`, on the last `count` ranks."""
        if count == 1:
            return [range(stop)]
        starts = range(count - 1, min(stop, latest + 1))
        return min(([range(n, stop), *best(n, count - 1)] for n in starts), key=fullness)

    return best(layers, ranks)


class RemoteLayer(nn.Module):
    """Stands for a block on another rank."""

    traceable = False

    def __call__(self, streams: Streams, chosen: mx.array | None, step: Step) -> Passed:
        if streams.branch is None:  # blocks return one, though nothing will read this
            streams = Streams(streams.values, mx.zeros(streams.values.shape[:3]))
            streams = streams.add(streams.values[:, :, 0])
        return streams, chosen


class Unused(nn.Module):
    """Stands for the embedding or the head, where only the shape of its output matters."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def __call__(self, x: mx.array) -> mx.array:
        return mx.zeros((*x.shape[:2], self.width))


class Link(RemoteLayer):
    """Stands for the neighbouring block, on the rank before or after.

    Messages are queued at once. Left lazy, two of them could be evaluated in either order, and
    in prefill nothing would evaluate the send at all.
    """

    def __init__(self, config: Config, layer: int, group: Group) -> None:
        super().__init__()
        self.after_chunk = False
        self.group, self.top_k = group, architecture_of(config).borrowed_keys(config, layer)

    def let_prefill_end(self, step: Step) -> None:
        """Later stages are seconds behind by then. Ranks wait for them here, and not on the GPU."""
        if self.after_chunk and step.length <= MAX_ROWS:
            mx.eval(mx.distributed.all_sum(mx.array(0), group=self.group, stream=mx.cpu))
        self.after_chunk = step.length > MAX_ROWS

    def choices(self, step: Step) -> int:
        """How many chosen tokens per query must cross with the streams."""
        return self.top_k if step.ends.max() > self.top_k else 0


def _transfer(message: mx.array, step: Step) -> None:
    """A chunk takes seconds, so the host waits for it.

    macOS kills a command buffer that waits so long, and a faster stage would pile up messages.
    """
    (mx.async_eval if step.length <= MAX_ROWS else mx.eval)(message)


class Send(Link):
    def __call__(self, streams: Streams, chosen: mx.array | None, step: Step) -> Passed:
        if self.group.rank() == self.group.size() - 1:  # it receives nothing
            self.let_prefill_end(step)
        message = streams.merged().flatten(2).view(mx.uint8)
        if self.choices(step):
            assert chosen is not None
            message = mx.concatenate([message, chosen.view(mx.uint8)], axis=-1)
        _transfer(mx.distributed.send(message, self.group.rank() - 1, group=self.group), step)
        return streams, chosen


class Receive(Link):
    def __call__(self, streams: Streams, chosen: mx.array | None, step: Step) -> Passed:
        self.let_prefill_end(step)
        like = streams.values
        width = math.prod(like.shape[2:]) * like.itemsize
        shape = (step.batch, step.length, width + 4 * self.choices(step))
        message = mx.distributed.recv(shape, mx.uint8, self.group.rank() + 1, group=self.group)
        _transfer(message, step)
        values = message[..., :width].view(like.dtype).reshape(like.shape)
        if streams.branch is not None:  # the cache's write of the token ids hangs on it
            values = mx.depends([values], [streams.branch])[0]
        chosen = message[..., width:].view(mx.int32) if self.choices(step) else None
        return super().__call__(Streams(values), chosen, step)


@dataclass(frozen=True)
class Stage:
    layers: range
    group: Group

    def drop_the_rest(self, network: Network) -> None:
        """Lets go of what other ranks hold, before it has been read."""
        config, trunk = network.config, network.model
        for layer in set(range(config.num_hidden_layers)) - set(self.layers):
            trunk.layers[layer] = RemoteLayer()
        if self.group.rank() == 0:
            return
        network.remove_drafter()
        if not config.tie_word_embeddings:
            network.lm_head = Unused(config.vocab_size)
            if self.layers.start > 0:
                trunk.embed_tokens = Unused(config.hidden_size)

    def connect(self, network: Network) -> None:
        config, layers = network.config, network.model.layers
        if (start := self.layers.start) > 0:
            layers[start - 1] = Receive(config, start, self.group)
        if (stop := self.layers.stop) < len(layers):
            layers[stop] = Send(config, stop, self.group)
