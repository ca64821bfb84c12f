"""What the networks have in common: embedding, a stack of blocks on M streams, and head."""

from collections.abc import Callable, Hashable, Iterator
from functools import reduce
from operator import getitem

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds import settings
from mlx_hyds.cache import Cache, Step
from mlx_hyds.errors import InputError
from mlx_hyds.models.drafter import Drafter
from mlx_hyds.models.registry import Config, architecture_of
from mlx_hyds.models.tracing import Replays
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.project import Float32, project
from mlx_hyds.ops.runtime.dispatch import kernel_choice, plain

Passed = tuple[Streams, mx.array | None]  # from block to block: streams, the latest choice of keys
Walk = Callable[[mx.array, Step], Iterator[Passed]]


def run_block(block: nn.Module, streams: Streams, chosen: mx.array | None, step: Step) -> Passed:
    """Runs a block, and returns its streams and the latest choice of keys.

    MLX is lazy, so the streams are made to depend on the block's writes to the cache.
    """
    streams, chosen = block(streams, chosen, step)
    assert streams.branch is not None
    return streams.add(step.after_writes(streams.branch)), chosen


class Trunk(nn.Module):
    """The embedding, the blocks and the final norm."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.stream_count = config.hc_mult
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = architecture_of(config).blocks(config)
        self.hc_head = architecture_of(config).hyper_head(config)
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def embed(self, tokens: mx.array) -> mx.array:
        # A float-quantized table unpacks to bfloat16, whatever the rest of the model is.
        return self.embed_tokens(tokens).astype(self.norm.weight.dtype)

    def spread(self, embeddings: mx.array) -> Streams:
        """The first streams [B, L, M, D]: each a copy of the embeddings [B, L, D]."""
        # MLX repeats by strides, and each kernel that read those would make its own copy.
        return Streams(mx.contiguous(mx.repeat(embeddings[:, :, None], self.stream_count, axis=2)))

    def walk(self, embeddings: mx.array, step: Step) -> Iterator[Passed]:
        """The streams after each block, and the latest choice of keys. It builds as it is read."""
        streams, chosen = self.spread(embeddings), None
        for layer in self.layers:
            streams, chosen = run_block(layer, streams, chosen, step)
            yield streams, chosen

    def collapse(self, streams: Streams) -> mx.array:
        """The final hidden state [B, L, D]."""
        return self.hc_head(streams, self.norm)[0]


class Network(nn.Module):
    """A trunk, its head and perhaps a drafter."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.replays: Replays | None = Replays()  # None if a step has to talk to the host
        self.draft_depth = settings.draft_depth()  # None to measure, and 0 for no drafts at all
        self.int8 = False  # whether a prompt may run on int8 products, where those are faster
        self.drafter_kind: str | None = None
        self.model = Trunk(config)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def add_drafter(self, kind: str) -> None:
        """Adds the layers of a drafter, "mtp" or "dspark", where the release has them."""
        if (drafter := architecture_of(self.config).drafters.get(kind)) is None:
            raise InputError(f"{self.config.model_type} has no drafter of the kind {kind!r}")
        parent, name = self._drafter_place()
        parent[name], self.drafter_kind = drafter.build(self.config), kind

    def remove_drafter(self) -> None:
        parent, name = self._drafter_place()
        parent.pop(name, None)
        self.drafter_kind = None

    @property
    def drafter(self) -> Drafter | None:
        # Made on each use: a cycle of references would keep the weights of a dropped model alive.
        if self.drafter_kind is None:
            return None
        parent, name = self._drafter_place()
        return architecture_of(self.config).drafters[self.drafter_kind](self, parent[name])

    def _drafter_place(self) -> tuple[nn.Module, str]:
        *parents, name = architecture_of(self.config).names.drafter_prefix.strip(".").split(".")
        return reduce(getitem, parents, self), name

    def new_cache(self) -> Cache:
        return Cache(self.config.snapshot_interval)

    def logits(self, hidden: mx.array) -> mx.array:
        """Float32 logits [B, L, vocabulary] for the final hidden state [B, L, D]."""
        if self.config.tie_word_embeddings:
            return self.model.embed_tokens.as_linear(hidden.astype(mx.float32))
        return project(hidden, Float32(self.lm_head))[0]

    def in_vocabulary(self, ids: mx.array) -> mx.array:
        """Clamps ids that the host has not checked yet, which keeps table lookups in bounds."""
        return mx.minimum(ids.astype(mx.uint32), self.config.vocab_size - 1)

    def forward(
        self,
        step: Step,
        embeddings: mx.array | None = None,
        watch: Callable[[int, Streams], None] | None = None,
    ) -> mx.array:
        """Logits for a step. `watch` sees each block's output, unless the step is replayed."""
        choice = None if self.training or embeddings is not None else kernel_choice()
        if choice is not None and self.replays is not None and step.replayable:
            return self._replay(self.replays, step, choice)
        return self._pass(step, embeddings, watch)

    def _replay(self, replays: Replays, step: Step, choice: Hashable) -> mx.array:
        live = () if step.live is None else (step.live,)
        return replays(self, _replayed_pass, step, (choice, self.draft_depth != 0), *live)

    def _pass(
        self,
        step: Step,
        embeddings: mx.array | None = None,
        watch: Callable[[int, Streams], None] | None = None,
        walk: Walk | None = None,
    ) -> mx.array:
        with plain(when=self.training):
            return step.after_writes(self.logits(self.hidden(step, embeddings, watch, walk)))

    def hidden(
        self,
        step: Step,
        embeddings: mx.array | None = None,
        watch: Callable[[int, Streams], None] | None = None,
        walk: Walk | None = None,
    ) -> mx.array:
        """The final hidden state [B, L, D], for decoding, verifying, batches and prompts alike.

        Only the engine's long chunks of a prompt take another way: `fill.fill_cache`. A `walk`
        takes the place of the trunk's.
        """
        step.allow_int8(self.int8)
        if embeddings is None:
            embeddings = self.model.embed(step.token_ids)
        drafter = self.drafter if step.store is not None and self.draft_depth != 0 else None
        outputs = {}  # only those that the drafter reads: each takes memory once evaluated
        for block, (streams, _) in enumerate((walk or self.model.walk)(embeddings, step)):
            if watch is not None:
                watch(block, streams)
            if drafter is not None and block in drafter.blocks:
                outputs[block] = streams
        hidden = self.model.collapse(streams)
        if drafter is not None:
            drafter.observe(drafter.features(outputs, hidden), embeddings, step)
        return hidden

    def __call__(
        self,
        tokens: mx.array | None,
        cache: Cache | None = None,
        embeddings: mx.array | None = None,
    ) -> mx.array:
        """Logits for `tokens` [B, L], which continue what `cache` holds and are added to it."""
        given = tokens if embeddings is None else embeddings
        assert given is not None
        if cache is None:
            return self.forward(Step([0] * len(given), given.shape[1], tokens), embeddings)
        cache.recompute_pending(self.forward)
        with cache.advancing(given.shape, tokens, embeddings is None) as step:
            return self.forward(step, embeddings)


def _replayed_pass(network: Network, step: Step, live: mx.array | None = None) -> mx.array:
    step.live = live  # an input of the trace
    return network._pass(step)
