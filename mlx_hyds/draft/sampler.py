"""A sampler for stock mlx-lm's loops whose noise the look-ahead can know in advance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import mlx.core as mx

from mlx_hyds.draft.proposer import Noise, gumbel_max


class Token(NamedTuple):
    """A token in both shapes. A view made later would be queued behind the next round's drafts."""

    sampled: mx.array  # [1], as a sampler returns it
    ids: mx.array  # [1, 1], as the model takes it

    @classmethod
    def of(cls, sampled: mx.array) -> Self:
        return cls(sampled, sampled[None])


@dataclass(eq=False)
class KeyedSampler:
    """One reply's sampler: `filters`, and then the Gumbel-max trick at `temp`, where 0 is greedy.

    The noise for a token depends only on a seed and on how many tokens came before it in the
    reply, so drafts do not change the text.
    """

    temp: float
    filters: Sequence[Callable[[mx.array], mx.array]]
    # Whether a round may sample all its rows, before the caller asks. A logits processor or a
    # random filter rules that out: it has a state, and must run exactly once for each token.
    predictable: bool
    count: int = 0  # of the tokens that it has returned
    last: Token | None = None
    prepared: Token | None = None  # the next token, if a round has sampled it already

    def __call__(self, logprobs: mx.array) -> mx.array:
        """The next token [1], from its `logprobs` [1, V]."""
        self.last, self.prepared = self.prepared or Token.of(self._sample(logprobs)), None
        self.count += 1
        return self.last.sampled

    def predict(self, logits: mx.array) -> mx.array:
        """What its next N calls would return [N], given the model's `logits` [N, V] for them."""
        return self._sample(logits - mx.logsumexp(logits, axis=-1, keepdims=True))

    def noise(self, count: int, skip: int = 0) -> Noise | None:
        """The noise for `count` tokens: the next ones, after `skip` of them."""
        if not self.temp:
            return None
        first = self._seed + self.count + skip
        keys = [divmod((first + n) % 2**64, 2**32) for n in range(count)]
        return Noise(mx.array(keys, mx.uint32), mx.array(self.temp, mx.float32))

    def _sample(self, logprobs: mx.array) -> mx.array:
        for apply_filter in self.filters:
            logprobs = apply_filter(logprobs)
        noise = self.noise(len(logprobs))
        return mx.argmax(logprobs, axis=-1) if noise is None else gumbel_max(logprobs, *noise)

    @cached_property
    def _seed(self) -> int:
        """One draw from `mx.random`, at the first token, so that `mx.random.seed` decides it."""
        octets: Any = mx.random.randint(0, 256, (8,)).tolist()
        return int.from_bytes(bytes(octets), "little")
