"""What every drafter offers, and what the two models' MTP layers have in common.

A drafter reads the trunk's `features` up to position p - 1 and the token at p, and guesses the
tokens after it. What it keeps at position p depends on tokens up to p alone, so its buffers live
in the trunk's cache and follow every trim, merge and save.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.cache.step import DRAFTER, Step
from mlx_hyds.checkpoint.formats import Format
from mlx_hyds.models.draft_steps import DraftStep, Proposal, TeacherForcedStep
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.runtime.transforms import transforming

# A draft is only a guess, so it is made with a coarse copy of the head, and DSpark's Markov head
# scores only the tokens that are best without it.
DRAFT_HEAD = Format("affine", mx.bfloat16, 4, 64)
MARKOV_CANDIDATES = 64

# The drafts, each [1, 1], and if the drafter has a confidence head, the chance [1, depth] of each
# being accepted once those before it are.
Proposed = tuple[list[mx.array], mx.array | None]


@dataclass
class Chooser:
    """How a drafter gets from hidden states to tokens."""

    head: Callable[[mx.array], mx.array]
    noise: mx.array | None = None  # [1, depth, vocabulary]: the sampler's, at the drafts' positions
    candidates: int | None = None  # for a Markov head; None for the whole vocabulary

    def scores(self, hidden: mx.array, first: int) -> mx.array:
        """[1, L, vocabulary], for the drafts from number `first` on."""
        logits = self.head(hidden)
        return (
            logits
            if self.noise is None
            else logits + self.noise[:, first : first + hidden.shape[1]]
        )

    def pick(self, scores: mx.array) -> mx.array:
        return mx.argmax(scores, axis=-1)


class Drafter(ABC):
    """Guesses the next tokens. Its parameters are in the network, under the checkpoint's names."""

    has_confidence: ClassVar[bool] = False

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
    def propose(self, step: Proposal, depth: int, chooser: Chooser) -> Proposed:
        """Drafts to follow the step's token, which the trunk has not run yet."""

    @abstractmethod
    def _training_logits(
        self, features: mx.array, tokens: mx.array, depth: int
    ) -> list[mx.array]: ...

    @property
    def memory(self) -> int | None:
        """How many of the latest positions its buffers depend on, or None for all."""
        return None

    def span(self, depth: int) -> int:
        """How many positions it runs to make `depth` drafts."""
        return depth

    def deepest(self, wanted: int) -> int:
        """How many of `wanted` drafts it can make in a round."""
        return wanted

    def read(self, tokens: mx.array) -> mx.array:
        """The features of whole sequences [B, L], without a cache."""
        with plain(when=self.network.training or transforming()):
            step = Step([0] * len(tokens), tokens.shape[1], tokens)
            outputs = list(self.trunk.walk(self.trunk.embed(tokens), step))
            return self.features(dict(enumerate(outputs)), self.trunk.collapse(outputs[-1]))

    def __call__(self, features: mx.array, tokens: mx.array, depth: int = 1) -> list[mx.array]:
        """Logits [B, L, vocabulary] for each of `depth` drafts, without a cache: for training.

        Like the trunk's, those at position p are for token p + 1. Those of draft j (from 0) know
        the features up to p - 1 - j only, so they mean nothing before position j + 1.
        """
        with plain(when=self.network.training or transforming()):
            return self._training_logits(features, tokens, depth)

    def merged(self, streams: Streams) -> mx.array:
        """`streams.merged()`, which a hyper-connection's kernel does in fewer launches."""
        return self.trunk.hc_head(streams, None)[1].values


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

    def propose(self, step: Proposal, depth: int, chooser: Chooser) -> Proposed:
        features, token = step.previous(step.buffer(self.FEATURES))[:, :1], step.token_ids
        drafts: list[mx.array] = []
        drafted: dict[str, mx.array] = {}
        for done in range(depth):
            one = DraftStep(step, done, drafted)
            features, hidden = self.advance(features, self.trunk.embed(token), one)
            drafts.append(token := chooser.pick(chooser.scores(hidden, done)))
        return drafts, None

    def _training_logits(self, features: mx.array, tokens: mx.array, depth: int) -> list[mx.array]:
        """Past the first, a draft attends to rows of its own depth, as MTP layers are trained."""
        embeddings, logits = self.trunk.embed(tokens), []
        for _ in range(depth):
            step = TeacherForcedStep([0] * len(tokens), tokens.shape[1], tokens)
            features, hidden = self.advance(mx.roll(features, 1, axis=1), embeddings, step)
            logits.append(self.network.logits(hidden))
        return logits
