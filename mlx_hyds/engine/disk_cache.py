"""The prefix cache on disk, which outlives evictions and restarts.

A prompt is stored as blocks of one snapshot interval each, and a tail with the rest and the rings.
Each file is named by a hash of the model and of all tokens up to its end. So prompts share the
blocks of their common prefix, only what is new is written, and no other model's file is ever found.
"""

import hashlib
from collections.abc import Generator
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from mlx_hyds.cache import Cache
from mlx_hyds.cache.segments import Assembly, Segment, cut
from mlx_hyds.engine.disk_folder import DiskFolder
from mlx_hyds.engine.prefix_cache import shared_length

FORMAT_VERSION = 1
MIN_TOKENS = 256  # fewer are not worth a file with all the rings
MAX_KNOWN_TAILS = 8192  # whose tokens stay in memory, 8 KB at most each


class Tail(NamedTuple):
    """A file with the end of a stored prefix, from its last whole block on, and the rings."""

    name: str
    length: int  # of the whole prefix that it ends
    shared: int  # of that, the tokens that the prompt begins with
    min_rewind: int


class Found(NamedTuple):
    """The files that a prompt begins with."""

    blocks: list[str]
    tail: Tail | None
    reusable: int
    shared: int


class DiskCache:
    """Stores, finds and loads one model's prefixes in a folder.

    `model` must name all that a cache's values depend on, besides its tokens.
    """

    def __init__(self, folder: DiskFolder, model: str, snapshot_interval: int) -> None:
        self.folder, self._interval = folder, snapshot_interval
        self._root = hashlib.sha256(f"{FORMAT_VERSION} {model}".encode()).hexdigest()[:40]
        self._known_tails: dict[str, list[np.ndarray] | None] = {}

    def find(self, tokens: np.ndarray) -> Found:
        chain = self._chain(tokens)
        blocks = list(takewhile(self.folder.size, map(_block, chain[1:])))
        start, tails = len(blocks) * self._interval, []
        for name in self.folder.names(f"{chain[len(blocks)]}-"):
            if stored := self._tail_header(name):
                shared = start + shared_length(tokens[start:], stored[0])
                tails.append(Tail(name, start + len(stored[0]), shared, int(stored[1])))
        usable = (tail for tail in tails if tail.shared > start and tail.shared >= tail.min_rewind)
        best = max(usable, key=lambda tail: tail.shared, default=None)
        shared = max((tail.shared for tail in tails), default=start)
        return Found(blocks, best, best.shared if best else start, shared)

    def load(self, found: Found, cache: Cache) -> Generator[bool, None, None]:
        """Fills an empty cache, up to the first file that fails. Yields False after each file."""
        assembly, length, min_rewind = Assembly(cache), 0, None
        names = [*found.blocks, *([found.tail.name] if found.tail else [])]
        for name in names:
            tail = found.tail if found.tail and name == found.tail.name else None
            stored = self.folder.read(name, ["layout", "data", *(["min_rewind"] if tail else [])])
            if stored is None or (tail and stored[2] != tail.min_rewind):  # or written anew
                self._known_tails.pop(name, None)
                break
            assembly.add(Segment(str(stored[0]), stored[1]))
            length += self._interval
            if tail:
                length, min_rewind = tail.length, tail.min_rewind
            yield False
        assembly.finish(length, min_rewind)
        cache.trim(max(length - found.reusable, 0))
        self.folder.touch(names)

    def store(self, tokens: np.ndarray, cache: Cache, with_tail: bool) -> None:
        """Queues what the disk lacks of a one-row cache that holds exactly `tokens`."""
        if len(tokens) < MIN_TOKENS:
            return
        chain = self._chain(tokens)
        starts = range(0, len(tokens), self._interval)
        names = list(map(_block, chain[1:]))
        if with_tail and len(starts) > len(names):
            names.append(f"{chain[-1]}-{_hash(chain[-1], tokens[starts[-1] :])}.npz")
        total = 0
        for name, start in zip(names, starts, strict=False):
            if not (size := self.folder.size(name)):
                if self.folder.busy:  # a later call writes the rest
                    break
                stop = min(start + self._interval, len(tokens))
                segment = cut(cache, start, stop)
                if total + (size := segment.data.nbytes) > self.folder.limit:
                    break  # it would push out the blocks before it
                arrays = {"layout": np.array(segment.layout), "data": segment.data}
                if stop % self._interval:
                    earliest = cache.rows[0].min_rewind if cache.rewinds() else 0
                    arrays |= {"tokens": tokens[start:], "min_rewind": np.array(earliest)}
                self.folder.touch(names)  # so that making room spares them
                self.folder.write(name, arrays)
            total += size
        self.folder.touch(names)

    def _tail_header(self, name: str) -> list[np.ndarray] | None:
        """A tail's tokens and `min_rewind`, read once: one lookup may meet thousands of tails."""
        if self._known_tails.get(name) is None:
            if len(self._known_tails) >= MAX_KNOWN_TAILS:
                self._known_tails.popitem()
            self._known_tails[name] = self.folder.read(name, ["tokens", "min_rewind"])
        return self._known_tails[name]

    def _chain(self, tokens: np.ndarray) -> list[str]:
        """The hashes of no tokens, and of those up to the end of each whole block."""
        chain = [self._root]
        for stop in range(self._interval, len(tokens) + 1, self._interval):
            chain.append(_hash(chain[-1], tokens[stop - self._interval : stop]))
        return chain


def _hash(before: str, tokens: np.ndarray) -> str:
    return hashlib.sha256(before.encode() + tokens.tobytes()).hexdigest()[:40]


def _block(digest: str) -> str:
    return f"{digest}.npz"
