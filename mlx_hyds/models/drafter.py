"""What every drafter offers, and what the models' MTP layers have in common.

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
from mlx_hyds.checkpoint.formats import Affine, format_of
from mlx_hyds.models.draft_steps import DraftStep, Proposal, TeacherForcedStep
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.runtime.transforms import transforming

# A draft is only a guess, so it is made with a coarse copy of the head, and DSpark's Markov head
# scores only the tokens that are best without it.
DRAFT_HEAD = Affine(mx.bfloat16, 4, 64)
MARKOV_CANDIDATES = 64
_ROWS_AT_ONCE = 8192  # of the head, while it is requantized

# The drafts, each [B, 1], and if the drafter has a confidence head, the chance [B, depth] of each
# being accepted once those before it are.
Proposed = tuple[list[mx.array], mx.array | None]


@dataclass
class Chooser:
    """How a drafter gets from hidden states to tokens."""

    head: Callable[[mx.array], mx.array]
    noise: mx.array | None = None  # [B, depth, vocabulary]: the sampler's, at the drafts' positions
    candidates: int | None = None  # for a Markov head; None for the whole vocabulary

    def scores(self, hidden: mx.array, first: int) -> mx.array:
        """Logits plus noise [B, L, vocabulary], for the drafts from number `first` on."""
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
        """Its input [B, L, F], made from the outputs of `blocks` and the final hidden state."""

    @abstractmethod
    def observe(self, features: mx.array, embeddings: mx.array, step: Step) -> None:
        """Adds the positions that the trunk has just run to the drafter's buffers."""

    @abstractmethod
    def propose(self, step: Proposal, depth: int, chooser: Chooser) -> Proposed:
        """Drafts to follow the step's tokens [B, 1], which the trunk has not run yet."""

    @abstractmethod
    def _teacher_forced(self, features: mx.array, tokens: mx.array, depth: int) -> list[mx.array]:
        """The body of `__call__`."""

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
            outputs = [streams for streams, _ in self.trunk.walk(self.trunk.embed(tokens), step)]
            return self.features(dict(enumerate(outputs)), self.trunk.collapse(outputs[-1]))

    def __call__(self, features: mx.array, tokens: mx.array, depth: int = 1) -> list[mx.array]:
        """Logits [B, L, vocabulary] for each of `depth` drafts, given the true tokens.

        Training and calibration call this, on whole sequences and without a cache. Like the
        trunk's, the logits at position p are for token p + 1. Those of draft j (from 0) know the
        features up to p - 1 - j only, so they mean nothing before position j + 1.
        """
        with plain(when=self.network.training or transforming()):
            return self._teacher_forced(features, tokens, depth)

    def merged(self, streams: Streams) -> mx.array:
        """`streams.merged()`, which a hyper-connection's kernel does in fewer launches."""
        return self.trunk.hc_head(streams, None)[1].values


class Mtp(Drafter):
    """Multi-token prediction: one more layer, which is run once for each draft.

    Its input at position p is token p and the `earlier` features, those of position p - 1. The
    reference implementations call that position p - 1; RoPE is relative, so the result is the same.
    """

    FEATURES = f"{DRAFTER}features"

    @abstractmethod
    def cache_keys(self, earlier: mx.array, embeddings: mx.array, step: Step) -> None:
        """Caches the layer's keys for these positions, without running its attention or experts."""

    @abstractmethod
    def run_layer(
        self, earlier: mx.array, embeddings: mx.array, step: Step
    ) -> tuple[mx.array, mx.array]:
        """The features [B, L, F] for the next draft, and the head's input [B, L, D]."""

    def observe(self, features: mx.array, embeddings: mx.array, step: Step) -> None:
        ring = step.ring(self.FEATURES, features, 1, snapshot=1)
        self.cache_keys(step.previous(ring), embeddings, step)

    def propose(self, step: Proposal, depth: int, chooser: Chooser) -> Proposed:
        features, token = step.previous(step.buffer(self.FEATURES))[:, :1], step.token_ids
        drafts: list[mx.array] = []
        drafted: dict[str, mx.array] = {}
        for done in range(depth):
            one = DraftStep(step, done, drafted)
            features, hidden = self.run_layer(features, self.trunk.embed(token), one)
            drafts.append(token := chooser.pick(chooser.scores(hidden, done)))
        return drafts, None

    def _teacher_forced(self, features: mx.array, tokens: mx.array, depth: int) -> list[mx.array]:
        """Each depth is one more pass, which attends only to itself, as MTP layers are trained."""
        embeddings, logits = self.trunk.embed(tokens), []
        for _ in range(depth):
            step = TeacherForcedStep([0] * len(tokens), tokens.shape[1], tokens)
            features, hidden = self.run_layer(mx.roll(features, 1, axis=1), embeddings, step)
            logits.append(self.network.logits(hidden))
        return logits


def weight_rows(linear: Any, rows: slice | mx.array) -> mx.array:
    """These rows of a linear layer's weight, dequantized if need be: [..., width]."""
    form = format_of(linear)
    arrays = [linear[name][rows] for name in form.ARRAYS]
    return mx.dequantize(*arrays, **form.options) if form.quantized else arrays[0]


def low_bit_copy(head: Any, *, lazy: bool = False) -> nn.Module | None:
    """The head in the `DRAFT_HEAD` format. None if it is as small, has an adapter, or is split."""
    if type(head) not in (nn.Linear, nn.QuantizedLinear):
        return None
    bits = getattr(head, "bits", None)
    width = head.weight.shape[1] * 32 // bits if bits else head.weight.shape[1]
    if (bits or 16) <= DRAFT_HEAD.bits or width % DRAFT_HEAD.group_size:
        return None
    pieces = []
    for start in range(0, len(head.weight), _ROWS_AT_ONCE):
        values = weight_rows(head, slice(start, start + _ROWS_AT_ONCE))
        pieces.append(mx.quantize(values, DRAFT_HEAD.group_size, DRAFT_HEAD.bits))
        if not lazy:
            mx.eval(pieces[-1])
    # Its `__init__` would draw from `mx.random`, and so change what a seeded sampler draws next.
    copy = nn.QuantizedLinear.__new__(nn.QuantizedLinear)
    nn.Module.__init__(copy)
    copy.mode, copy.group_size, copy.bits = "affine", DRAFT_HEAD.group_size, DRAFT_HEAD.bits
    copy.weight, copy.scales, copy.biases = (
        mx.concatenate(list(each)) for each in zip(*pieces, strict=True)
    )
    if not lazy:
        mx.eval(copy.parameters())
    return copy
