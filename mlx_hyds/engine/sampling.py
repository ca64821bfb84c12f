"""Chooses tokens: mlx-lm's penalties and filters, and then the Gumbel-max trick.

The noise for a position depends on the request's seed and that position alone. So neither batching
nor drafts change a reply, and a drafter that adds the same noise agrees with the model more often.
"""

import hashlib
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import (
    apply_min_p,
    apply_top_k,
    apply_top_p,
    apply_xtc,
    make_logits_processors,
)

from mlx_hyds.draft.proposer import Noise, gumbel_max
from mlx_hyds.engine.events import Logprobs
from mlx_hyds.engine.options import Penalties, Sampling

MIN_TEMP = 1e-6  # anything colder is greedy
MAX_TEMP = 1e30  # any hotter, the noise would overflow, and lift tokens that are filtered out


class Sampler:
    """One request's settings and seed. XTC never removes the `protected` tokens."""

    def __init__(
        self, sampling: Sampling, penalties: Penalties, seed: int, protected: list[int]
    ) -> None:
        self.sampling, self.penalties, self.protected = sampling, penalties, protected
        self.greedy = sampling.temp < MIN_TEMP
        self.temp = 0.0 if self.greedy else float(min(sampling.temp, MAX_TEMP))
        self._seed = seed % 2**64
        self.processors = make_logits_processors(
            {token: float(bias) for token, bias in penalties.logit_bias.items()},
            penalties.repetition_penalty,
            penalties.repetition_context_size,
            penalties.presence_penalty,
            penalties.presence_context_size,
            penalties.frequency_penalty,
            penalties.frequency_context_size,
        )

    def _random_words(self, position: int) -> tuple[int, ...]:
        digest = hashlib.blake2b(struct.pack("<QQ", self._seed, position), digest_size=12).digest()
        return struct.unpack("<III", digest)

    def key(self, position: int) -> tuple[int, ...]:
        """MLX's random key for the token at `position`."""
        return self._random_words(position)[:2]

    def xtc_threshold(self, position: int) -> float | None:
        """The threshold of "exclude top choices", at the positions where it applies."""
        chance = self.penalties.xtc_probability
        applies = chance and self._random_words(position)[2] < chance * 2**32
        return self.penalties.xtc_threshold if applies else None


def shared_noise(samplers: Sequence[Sampler], starts: Sequence[int], count: int) -> Noise | None:
    """What each sampler will add at `count` positions from its start, for a drafter to add too."""
    if all(each.greedy for each in samplers):
        return None
    rows = zip(samplers, starts, strict=True)
    keys = [[each.key(start + n) for n in range(count)] for each, start in rows]
    return Noise(mx.array(keys, mx.uint32), mx.array([[[each.temp]] for each in samplers]))


class Slot(NamedTuple):
    """A token to be chosen."""

    sampler: Sampler
    position: int
    earlier: mx.array | None  # all tokens before it, if the sampler has `processors`
    allowed: np.ndarray | None = None  # bool [V]: the tokens that a grammar permits


def sample(logits: mx.array, slots: Sequence[Slot]) -> mx.array:
    """A token [N] for each row of `logits` [N, V]. Rows with equal settings share launches."""
    if any(slot.sampler.processors or slot.allowed is not None for slot in slots):
        logits = mx.concatenate([_adjusted(logits[n : n + 1], x) for n, x in enumerate(slots)])
    groups = defaultdict(list)
    for n, (sampler, position, *_) in enumerate(slots):
        settings = None if sampler.greedy else (sampler.sampling, sampler.xtc_threshold(position))
        groups[settings].append(n)
    if len(groups) == 1:
        return _choose(logits, slots)
    tokens = mx.zeros(len(slots), mx.uint32)
    for rows in groups.values():
        index = mx.array(rows)
        tokens[index] = _choose(logits[index], [slots[n] for n in rows])
    return tokens


def _adjusted(logits: mx.array, slot: Slot) -> mx.array:
    for processor in slot.sampler.processors:
        logits = processor(slot.earlier, logits)
    return logits if slot.allowed is None else mx.where(mx.array(slot.allowed), logits, -mx.inf)


def _choose(logits: mx.array, slots: Sequence[Slot]) -> mx.array:
    sampler, position, *_ = slots[0]
    if sampler.greedy:
        return mx.argmax(logits, axis=-1)
    sampling = sampler.sampling
    if 0 < sampling.top_p < 1:
        # As an array, since mlx-lm would compile the filter anew for each number.
        logits = apply_top_p(_log_softmax(logits), mx.array(max(sampling.top_p, 1e-30)))
    if sampling.min_p:
        logits = apply_min_p(logits, sampling.min_p)
    if (threshold := sampler.xtc_threshold(position)) is not None:
        logits = apply_xtc(logits, 1.0, threshold, sampler.protected)
    if sampling.top_k:
        logits = apply_top_k(logits, sampling.top_k)
    keys = mx.array([slot.sampler.key(slot.position) for slot in slots], mx.uint32)
    return gumbel_max(logits, keys, mx.array(sampler.temp))


def _log_softmax(logits: mx.array) -> mx.array:
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


class UnreadLogprobs(NamedTuple):
    """Logprobs that are still on the GPU."""

    chosen: mx.array  # [N, 1]
    top_ids: mx.array  # [N, top]
    top: mx.array

    def read(self) -> list[Logprobs]:
        rows: Any = (array.tolist() for array in self)
        return [
            Logprobs(chosen, sorted(zip(ids, top, strict=True), key=lambda pair: -pair[1]))
            for (chosen,), ids, top in zip(*rows, strict=True)
        ]


def score(logits: mx.array, tokens: mx.array, top: int) -> UnreadLogprobs:
    """The logprobs of `tokens` [N] under `logits` [N, V], and of the `top` likeliest."""
    logprobs = _log_softmax(logits)
    top = min(top, logits.shape[1])
    ids = mx.argpartition(-logprobs, top - 1)[:, :top] if top else tokens[:, None][:, :0]
    chosen, best = (mx.take_along_axis(logprobs, x, axis=-1) for x in (tokens[:, None], ids))
    return UnreadLogprobs(chosen, ids, best)
