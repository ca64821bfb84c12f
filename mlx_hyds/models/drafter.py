"""What every drafter offers, and what the two models' MTP layers have in common.

A drafter reads the trunk's `features` up to position p - 1 and the token at p, and guesses the
tokens after it. What it keeps at position p depends on tokens up to p alone, so its buffers live
in the trunk's cache and follow every trim, merge and save.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_hyds.cache.buffers import Tape
from mlx_hyds.cache.positions import indices
from mlx_hyds.cache.step import DRAFTER, Step, Store
from mlx_hyds.ops.attend import Entries
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.runtime.matrix import Matrix

# Picks a draft [1, 1] from its logits [1, 1, vocabulary], given the position that it would take.
Choose = Callable[[mx.array, int], mx.array]


def likeliest(logits: mx.array, position: int) -> mx.array:
    return mx.argmax(logits, axis=-1)


class Drafter(ABC):
    """Guesses the next tokens. Its parameters are in the network, under the checkpoint's names."""

    def __init__(self, network: nn.Module, layers: list[nn.Module]) -> None:
        self.network, self.trunk, self.layers = network, network.model, layers

    @staticmethod
    @abstractmethod
    def build(config: Any) -> list[nn.Module]:
        """Its layers, with lazy parameters."""

    @property
    def blocks(self) -> Sequence[int]:
        """The trunk's blocks whose outputs it may read."""
        return [len(self.trunk.layers) - 1]

    @abstractmethod
    def features(self, outputs: Mapping[int, Streams], hidden: mx.array) -> mx.array:
        """What it reads [B, L, F], from the outputs of `blocks` and the final hidden state."""

    @abstractmethod
    def observe(self, features: mx.array, embeddings: mx.array, step: Step) -> None:
        """Adds the positions that the trunk has just run to the drafter's buffers."""

    @abstractmethod
    def propose(
        self, token: mx.array, position: int, store: Store, depth: int, choose: Choose = likeliest
    ) -> list[mx.array]:
        """Drafts, each [1, 1], to follow the `token` at `position`, which the trunk has not run."""

    @abstractmethod
    def _training_logits(
        self, features: mx.array, tokens: mx.array, depth: int
    ) -> list[mx.array]: ...

    def deepest(self, wanted: int) -> int:
        """How many of `wanted` drafts it can make in a round."""
        return wanted

    def read(self, tokens: mx.array) -> mx.array:
        """The features of whole sequences [B, L], without a cache."""
        step = Step([0] * len(tokens), tokens.shape[1], tokens)
        with plain(self.network.training):
            outputs = list(self.trunk.walk(self.trunk.embed(tokens), step))
            return self.features(dict(enumerate(outputs)), self.trunk.collapse(outputs[-1]))

    def __call__(self, features: mx.array, tokens: mx.array, depth: int = 1) -> list[mx.array]:
        """Logits [B, L, vocabulary] for each of `depth` drafts, without a cache: for training.

        Like the trunk's, those at position p are for token p + 1. Those of draft j (from 0) know
        the features up to p - 1 - j only, so they mean nothing before position j + 1.
        """
        with plain(self.network.training):
            return self._training_logits(features, tokens, depth)

    def merged(self, streams: Streams) -> mx.array:
        """`streams.merged()`, which a hyper-connection's kernel does in fewer launches."""
        return self.trunk.hc_head(streams, None)[1].values


class TeacherForcedStep(Step):
    """Whole sequences for an MTP layer, without a cache.

    Position 0 has no features before it, so its row is never seen.
    """

    @cached_property
    def positions(self) -> mx.array:
        return indices(self.on_host - 1)

    def ring(self, name: str, new: mx.array, history: int, *, snapshot: int) -> mx.array:
        return mx.roll(new, -1, axis=1)

    def tape(self, name: str, new: mx.array, ratio: int = 1, *, packable: bool) -> Entries:
        return Entries(Matrix(new[:, 1:]), indices(self.on_host), self.length - 1)


class DraftStep(Step):
    """One draft of an MTP layer. It reads the cache's positions from 1 up to `first`.

    The round's own rows are kept apart, in `drafted`. The draft before is still reading the
    cache, so to write there MLX would copy the whole buffer.
    """

    def __init__(
        self, first: int, depth: int, token: mx.array, store: Store, drafted: dict[str, mx.array]
    ) -> None:
        super().__init__([first + depth], 1, token)
        self.first, self.buffers, self.drafted = first, store.buffers, drafted
        self.count, self.last = (indices(np.array([[n]])) for n in (depth + 1, depth))  # its rows

    def _keep(self, name: str, new: mx.array) -> mx.array:
        earlier = self.drafted.get(name)
        self.drafted[name] = new if earlier is None else mx.concatenate([earlier, new], axis=1)
        return self.drafted[name]

    def ring(self, name: str, new: mx.array, history: int, *, snapshot: int) -> mx.array:
        """The round's rows alone. `latest` has the rest."""
        return self._keep(name, new)

    def latest(self, name: str, size: int) -> Entries:
        """The rows of the cache's ring that are among the last `size` positions."""
        (ring,) = self.buffers[name].parts
        rows, positions = ring.shape[1], self.on_host[..., None] + np.arange(1 - size, 1)
        slots = np.where((positions > 0) & (positions < self.first), positions % rows, -1)
        return Entries(Matrix(ring), indices(np.array([[rows]])), rows, indices(slots))

    def tape(self, name: str, new: mx.array, ratio: int = 1, *, packable: bool) -> Entries:
        """The cache's entries alone. `drafted` has the rest."""
        self._keep(name, new)
        tape, count = self.buffers[name], self.first - 1
        assert isinstance(tape, Tape)
        matrix = tape.matrix.mapped(lambda part: part[:, 1:])
        return Entries(matrix, indices(np.array([[count]])), count)


class Mtp(Drafter):
    """One more layer, which makes position p from token p and the features of p - 1.

    The references number that row p - 1. RoPE is relative, so the result is the same.
    """

    FEATURES = f"{DRAFTER}features"

    @abstractmethod
    def remember(self, earlier: mx.array, embeddings: mx.array, step: Step) -> None:
        """Writes the layer's keys. They need neither its attention nor its experts."""

    @abstractmethod
    def advance(
        self, earlier: mx.array, embeddings: mx.array, step: Step
    ) -> tuple[mx.array, mx.array]:
        """The features for the next draft, and the hidden state for the head."""

    def observe(self, features: mx.array, embeddings: mx.array, step: Step) -> None:
        ring = step.ring(self.FEATURES, features, 1, snapshot=1)
        self.remember(step.previous(ring), embeddings, step)

    def propose(
        self, token: mx.array, position: int, store: Store, depth: int, choose: Choose = likeliest
    ) -> list[mx.array]:
        (ring,) = store.buffers[self.FEATURES].parts
        features, drafts = ring[:, (position - 1) % ring.shape[1], None], []
        drafted: dict[str, mx.array] = {}
        for done in range(depth):
            step = DraftStep(position, done, token, store, drafted)
            features, hidden = self.advance(features, self.trunk.embed(token), step)
            token = choose(self.network.logits(hidden), position + 1 + done)
            drafts.append(token)
        return drafts

    def _training_logits(self, features: mx.array, tokens: mx.array, depth: int) -> list[mx.array]:
        """Past the first, a draft attends to rows of its own depth, as MTP layers are trained."""
        embeddings, logits = self.trunk.embed(tokens), []
        for _ in range(depth):
            step = TeacherForcedStep([0] * len(tokens), tokens.shape[1], tokens)
            features, hidden = self.advance(mx.roll(features, 1, axis=1), embeddings, step)
            logits.append(self.network.logits(hidden))
        return logits
