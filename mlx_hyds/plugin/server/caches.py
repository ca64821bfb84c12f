"""The caches that the server keeps between requests, and the requests that it lets in."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mlx_lm.models.cache import LRUPromptCache, trim_prompt_cache

from mlx_hyds.parallel import ranks
from mlx_hyds.plugin.room import Room

# What a reply is assumed to add at most, when deciding whether a request can run beside others.
REPLY_ALLOWANCE = 8192


class KeptCaches(LRUPromptCache):
    """Gives way to running requests, oldest first."""

    def __init__(self, max_size: int, room: Room, make_cache: Callable[[], list[Any]]) -> None:
        super().__init__(max_size)
        self.room = room
        self.make_cache = make_cache
        self.on_fetch: Callable[[list[int], list[Any]], None] = lambda tokens, cache: None

    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[list[Any], list[int]]:
        cache, rest = super().fetch_nearest_cache(model, tokens)
        if cache is None:
            cache = self.make_cache()
        elif not rest:  # mlx-lm needs one token to generate from, and dies without
            trim_prompt_cache(cache, 1)
            rest = tokens[-1:]
        # If that evicts the original, the copy owns the buffers and writing to it copies nothing.
        held = sum(part.nbytes for part in cache)
        self.make_room(max(held, self.room.config.cache_bytes(len(tokens))))
        self.on_fetch(tokens, cache)
        return cache, rest

    def insert_cache(self, model: Any, tokens: list[int], cache: list[Any], **_kind: Any) -> None:
        if tokens:
            super().insert_cache(model, tokens, cache)
            self.make_room(0, spare=1)  # the newest took this much memory a moment ago too

    def make_room(self, running_bytes: int, spare: int = 0) -> None:
        while len(self) > spare and ranks.any_rank(
            self.nbytes + running_bytes > self.room.cache_budget
        ):
            self.trim_to(n_sequences=len(self) - 1)


class Admission:
    """Makes requests wait, in the order they came, until their caches fit beside the others'."""

    def __init__(self, room: Room) -> None:
        self.room = room
        self._running: list[int] = []
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def admit(self, prompt_tokens: int, max_tokens: int) -> Iterator[None]:
        length, ticket = prompt_tokens + min(max_tokens, REPLY_ALLOWANCE), object()
        with self._changed:
            self._waiting.append(ticket)
            self._changed.wait_for(lambda: self._waiting[0] is ticket and self._fits(length))
            self._waiting.popleft()
            self._running.append(length)
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(length)
                self._changed.notify_all()

    def _fits(self, length: int) -> bool:
        rows = [*self._running, length]  # in a batch, each is as long as the longest
        needed = len(rows) * self.room.config.cache_bytes(max(rows))
        return len(rows) == 1 or needed <= self.room.cache_budget
