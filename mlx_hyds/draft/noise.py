"""The Gumbel noise that a sampler and its drafter share."""

from typing import NamedTuple

import mlx.core as mx


class Noise(NamedTuple):
    """Noise for N positions. The argmax of logits plus it is a draw from softmax(logits / temp)."""

    keys: mx.array  # uint32 [N, 2]: a random key for each position
    temp: mx.array

    def values(self, vocabulary: int) -> mx.array:
        """Float32 [N, vocabulary]."""
        return self.temp * mx.vmap(lambda key: mx.random.gumbel((vocabulary,), key=key))(self.keys)
