"""Runs a network's drafter as cheaply as it can: from a trace, and with a low-bit head."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.cache.step import DRAFTER, Store
from mlx_hyds.models.draft_steps import Proposal
from mlx_hyds.models.drafter import MARKOV_CANDIDATES, Chooser, low_bit_copy
from mlx_hyds.models.network import Network
from mlx_hyds.models.tracing import Replays
from mlx_hyds.ops.project import Float32, project
from mlx_hyds.ops.runtime.dispatch import kernel_choice

# A verified row costs about a fifth of the time of a token, so a less likely draft does not pay.
MIN_SURVIVAL = 0.2
NO_TOKEN = 2**32 - 1


class Noise(NamedTuple):
    """Gumbel noise for some positions, which a sampler and its drafter share.

    The argmax of logits plus it is a draw from softmax(logits / temp).
    """

    keys: mx.array  # uint32 [N, 2], or [B, N, 2] for a batch: a random key for each position
    temp: mx.array  # a scalar, or [B, 1, 1] with 0 for a greedy row

    def values(self, vocabulary: int) -> mx.array:
        """Float32 [N, vocabulary], or [B, N, vocabulary]."""
        draw = mx.vmap(lambda key: mx.random.gumbel((vocabulary,), key=key))
        return self.temp * draw(self.keys.reshape(-1, 2)).reshape(*self.keys.shape[:-1], -1)

    def part(self, starts: mx.array, count: int) -> "Noise":
        """The noise for `count` positions of each row, from its number `starts[b]` on."""
        index = starts[:, None, None] + mx.array([[[n] for n in range(count)]], starts.dtype)
        keys = mx.take_along_axis(self.keys.reshape(len(starts), -1, 2), index, axis=1)
        return self._replace(keys=keys)


@mx.compile
def gumbel_max(logits: mx.array, keys: mx.array, temp: mx.array) -> mx.array:
    """A draw [N] from each row of softmax(logits / temp), under the `Noise` of `keys` [N, 2]."""
    return mx.argmax(logits + Noise(keys, temp).values(logits.shape[1]), axis=-1)


class Drafts(NamedTuple):
    """Each row's token and the drafts that follow it. Both arrays are [B, 1 + depth]."""

    ids: mx.array
    live: mx.array | None = None  # false at masked drafts and padding, which run no routed expert

    @property
    def acceptable(self) -> mx.array:
        """The ids, with one that no sampler gives in place of each that is not live."""
        return self.ids if self.live is None else mx.where(self.live, self.ids, NO_TOKEN)

    def accepted(self, sampled: mx.array) -> mx.array:
        """The counts [B] of drafts before a wrong one, given the choice after each of `ids`."""
        right, past_the_end = self.acceptable[:, 1:] == sampled[:, :-1], [[False]] * len(sampled)
        return mx.argmin(mx.concatenate([right, mx.array(past_the_end)], axis=1), axis=1)

    def first(self, depth: int) -> "Drafts":
        if depth + 1 == self.ids.shape[1]:
            return self
        return Drafts(*(x[:, : depth + 1] for x in self if x is not None))


class _DraftWeights(nn.Module):
    """The modules that drafting reads. A trace of the whole network would take all as inputs."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        assert network.drafter is not None
        self.network: Callable[[], Any] = weakref.ref(network)
        self.layers, self.embed_tokens = network.drafter.layers, network.model.embed_tokens
        if "lm_head" in network:
            self.head = low_bit_copy(network.lm_head) or network.lm_head

    def logits(self, hidden: mx.array) -> mx.array:
        if "head" in self:
            return project(hidden, Float32(self.head))[0]
        return self.network().logits(hidden)


class Proposer:
    """Makes the drafts of one network's drafter."""

    def __init__(self) -> None:
        self._weights: _DraftWeights | None = None
        self._made_from: tuple[int, ...] = ()
        # They go with the network's own, since both hold the arrays of a pool of experts.
        self._replays: WeakKeyDictionary[Replays, Replays] = WeakKeyDictionary()

    def __reduce__(self) -> tuple:
        return Proposer, ()  # a copy of a model starts afresh

    def prepare(self, network: Network) -> _DraftWeights:
        """Makes the low-bit head, which takes memory, unless that is done."""
        assert network.drafter is not None
        parts = network, network.drafter.layers, network.model.embed_tokens, network.get("lm_head")
        if self._weights is None or self._made_from != tuple(map(id, parts)):
            self._weights, self._made_from = _DraftWeights(network), tuple(map(id, parts))
        return self._weights

    def __call__(
        self,
        network: Network,
        store: Store,
        tokens: mx.array,
        positions: Sequence[int],
        depth: int,
        noise: Noise | None = None,
        masked: bool = False,
        outcome: mx.array | None = None,
    ) -> Drafts:
        """`depth` drafts after `tokens` [B, 1], which are at `positions` or `positions[outcome]`.

        `noise` is for the drafts' positions. With `masked`, the doubtful ones are not live.
        """
        assert network.drafter is not None
        own = {name: each for name, each in store.buffers.items() if name.startswith(DRAFTER)}
        span = network.drafter.span(depth)
        step = Proposal(positions, span, tokens, replace(store, buffers=own), outcome)
        weights, choice = self.prepare(network), kernel_choice()
        propose: Callable[..., list[mx.array]] = partial(_propose, weights, step)
        if choice is not None and network.replays is not None:
            replays = self._replays.setdefault(network.replays, Replays())
            propose = partial(replays, weights, _propose, step, choice)
        return Drafts(*propose(*(noise or ()), depth=depth, masked=masked))


def _propose(
    weights: _DraftWeights, step: Proposal, *noise: mx.array, depth: int, masked: bool
) -> list[mx.array]:
    """The arrays of `Drafts`."""
    network = weights.network()
    values = None
    if noise:
        values = Noise(*noise).values(network.config.vocab_size).reshape(step.batch, depth, -1)
    chooser = Chooser(weights.logits, values, MARKOV_CANDIDATES)
    drafts, confidence = network.drafter.propose(step, depth, chooser)
    ids = mx.concatenate([step.token_ids, *drafts], axis=1)
    if not masked:
        return [ids]
    survival = mx.cumprod(mx.concatenate([mx.ones((step.batch, 1)), confidence], axis=1), axis=1)
    return [ids, survival >= MIN_SURVIVAL]
