"""The caches of finished requests, kept for later prompts that begin alike."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_hyds.cache import Cache
from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.models.garbage import is_garbage, queue_extremes
from mlx_hyds.parallel import ranks

# The entries that share most with a prompt may differ in how far back they must rewind.
NEIGHBOURS_TRIED = 4  # on each side
# The last tokens of a chat prompt open the reply, and a template may render them differently once
# that reply is history.
OPENING_TOKENS = 4


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the common prefix of two arrays of token ids."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(eq=False)
class Entry:
    """A kept cache, with what eviction needs to know of it."""

    key: bytes  # the uint32 ids of what the cache holds
    cache: Cache
    prompt_tokens: int  # the rest was the reply
    nbytes: int
    extremes: mx.array  # of its values: queued when it is kept, and read when it is found
    worth: float = 0.0

    @property
    def tokens(self) -> np.ndarray:
        return np.frombuffer(self.key, np.uint32)


class Hit(NamedTuple):
    """An entry that begins like a prompt.

    Sliding windows can go back only to a snapshot or a resume point, so some of the shared tokens
    may have to be run again.
    """

    reusable: int  # the tokens that need no run
    shared: int  # the length of the common prefix
    entry: Entry


_by_key = attrgetter("key")


class PrefixCache:
    """Finished requests' caches, sorted by their tokens: a prompt's best hits lie next to it.

    Eviction is GreedyDual-Size. An entry's worth is the tokens that it saves per byte, plus the
    worth of whatever was evicted last before its latest use. So many short requests do not push out
    a long conversation, and yet an abandoned one goes in the end.
    """

    def __init__(self, memory: MemoryBudget) -> None:
        self._memory = memory
        self._entries: list[Entry] = []
        self._evicted_worth = 0.0
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, tokens: np.ndarray) -> Hit | None:
        """The entry that saves most of the work of running `tokens`. Garbage is dropped."""
        # The stages of a pipeline hold different layers, and must drop the same entries.
        while (hit := self._best(tokens)) and not ranks.all_min(not is_garbage(hit.entry.extremes)):
            self._remove(hit.entry)
        return hit

    def _best(self, tokens: np.ndarray) -> Hit | None:
        hits = [
            Hit(entry.cache.reusable(shared), shared, entry)
            for entry in self._neighbours(tokens.tobytes())
            if (shared := shared_length(tokens, entry.tokens))
        ]
        return max(hits, key=lambda m: (m.reusable, m.shared, -m.entry.nbytes), default=None)

    def take(self, hit: Hit, length: int) -> Cache:
        """The cache of a hit, for a request to trim and to continue up to `length` tokens.

        If that is the next turn of the entry's conversation, the entry is given up, which spares
        copying its buffers. Any other request gets a copy.
        """
        entry = hit.entry
        next_turn = hit.shared + OPENING_TOKENS >= entry.prompt_tokens and (
            length >= entry.prompt_tokens
        )
        if next_turn or hit.shared == len(entry.tokens):
            self._remove(entry)
            return entry.cache
        if 2 * hit.reusable >= len(entry.tokens):
            self._renew(entry)
        return entry.cache.select([0])

    def keep(self, tokens: np.ndarray, cache: Cache, prompt_tokens: int) -> None:
        """Stores a one-row cache that holds exactly `tokens`."""
        if not len(tokens):
            return
        key = tokens.tobytes()
        for twin in [entry for entry in self._neighbours(key) if entry.key == key]:
            self._remove(twin)
        nbytes = self._memory.row_bytes(len(tokens), len(cache.rows[0].resume_points))
        entry = Entry(key, cache, prompt_tokens, nbytes, queue_extremes(cache))
        self._renew(entry)
        insort(self._entries, entry, key=_by_key)
        self.nbytes += nbytes

    def shrink(self, nbytes: int, spare: int = 0) -> None:
        """Evicts entries until they take no more than `nbytes`, or only `spare` are left."""
        nbytes = min(nbytes, self._memory.prefix_cache_budget)
        while self.nbytes > nbytes and len(self._entries) > spare:
            victim = min(self._entries, key=attrgetter("worth"))
            self._evicted_worth = victim.worth
            self._remove(victim)

    def _renew(self, entry: Entry) -> None:
        entry.worth = self._evicted_worth + len(entry.tokens) / entry.nbytes

    def _remove(self, entry: Entry) -> None:
        del self._entries[bisect_left(self._entries, entry.key, key=_by_key)]
        self.nbytes -= entry.nbytes

    def _neighbours(self, key: bytes) -> list[Entry]:
        place = bisect_left(self._entries, key, key=_by_key)
        return self._entries[max(place - NEIGHBOURS_TRIED, 0) : place + NEIGHBOURS_TRIED]
