"""Finds the cache that a prompt should start from."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from mlx_hyds.cache import Cache
from mlx_hyds.engine.batch import Batch
from mlx_hyds.engine.prefill import MIN_BRANCH
from mlx_hyds.engine.prefix_cache import PrefixCache, shared_length


class Reuse(NamedTuple):
    """An offer of a cache. Nothing is copied until it is taken."""

    reusable: int  # the tokens that need no run
    shared: int  # more, if the rings cannot be put back to just there
    source: Callable[[], Cache]

    def take(self) -> Cache:
        """A one-row cache of the `reusable` tokens."""
        cache = self.source()
        cache.trim(cache.offset - self.shared)
        cache.rows[0].pending = 0  # prefill runs those, so that they are chunked and counted
        return cache


def best_reuse(tokens: np.ndarray, kept: PrefixCache, running: Iterable[Batch]) -> Reuse | None:
    """The best of the prefix cache and the running replies, if any begins like `tokens`."""
    offers = []
    if hit := kept.find(tokens):
        offers.append(Reuse(hit.reusable, hit.shared, partial(kept.take, hit, len(tokens))))
    for batch in running if len(tokens) >= MIN_BRANCH else ():
        cache = batch.cache
        for row, generation in enumerate(batch.generations):
            shared = shared_length(tokens[: cache.rows[row].length], generation.tokens())
            if shared >= MIN_BRANCH:
                copy = partial(cache.select, [row])
                offers.append(Reuse(cache.reusable(shared, row), shared, copy))
    return max(offers, key=lambda offer: (offer.reusable, offer.shared), default=None)
