"""The prefix cache on disk, which outlives evictions and restarts.

A prompt is stored as blocks of one snapshot interval each, and a tail with the rest and the rings.
Each file is named by a hash of the model and of all tokens up to its end. So prompts share the
blocks of their common prefix, only what is new is written, and no other model's file is ever found.
A tail is large for the tokens that it saves, so a conversation keeps those of two turns only.
"""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from enum import Enum
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from mlx_hyds.cache import Cache
from mlx_hyds.cache.buffers import SLACK
from mlx_hyds.cache.cache import LASTING_POINTS
from mlx_hyds.cache.segments import Assembly, Segment, cut
from mlx_hyds.engine.disk_folder import DiskFolder
from mlx_hyds.engine.prefix_cache import OPENING_TOKENS, shared_length
from mlx_hyds.errors import GarbageError
from mlx_hyds.models.garbage import is_garbage, queue_extremes

FORMAT_VERSION = 1
MIN_TOKENS = 256  # fewer are not worth a file with all the rings
MAX_KNOWN_TAILS = 8192  # whose tokens stay in memory, 8 KB at most each


class TailKind(Enum):
    """Where a tail ends, and so how its name does."""

    END = ".npz"  # of a prompt
    BRANCH = "-b.npz"  # where two prompts part, or are likely to


class Tail(NamedTuple):
    """A file with the end of a stored prefix, from its last whole block on, and the rings."""

    name: str
    length: int  # of the whole prefix that it ends
    shared: int  # of that, the tokens that the prompt begins with
    min_rewind: int

    @property
    def is_branch(self) -> bool:
        return self.name.endswith(TailKind.BRANCH.value)


class Found(NamedTuple):
    """The files that a prompt begins with."""

    blocks: list[str]
    tail: Tail | None
    reusable: int
    shared: int

    @property
    def names(self) -> list[str]:
        return [*self.blocks, *([self.tail.name] if self.tail else [])]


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
        start = len(blocks) * self._interval
        tails = list(self._tails(tokens, {chain[len(blocks)]: start}))
        usable = (tail for tail in tails if tail.shared > start and tail.shared >= tail.min_rewind)
        best = max(usable, key=lambda tail: tail.shared, default=None)
        shared = max((tail.shared for tail in tails), default=start)
        return Found(blocks, best, best.shared if best else start, shared)

    def load(self, found: Found, cache: Cache) -> Generator[bool, None, None]:
        """Fills an empty cache, up to the first file that fails. Yields False after each file."""
        assembly, length, min_rewind = Assembly(cache), 0, None
        for name in found.names:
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
        self.folder.touch(found.names)

    def store(self, tokens: np.ndarray, cache: Cache, tail: TailKind | None) -> list[str]:
        """Queues what the disk lacks of a one-row cache that holds exactly `tokens`, and names it.

        Raises if that is garbage, before any of it is written.
        """
        if len(tokens) < MIN_TOKENS:
            return []
        chain = self._chain(tokens)
        starts = range(0, len(tokens), self._interval)
        names = list(map(_block, chain[1:]))
        if tail is not None and len(starts) > len(names):
            names.append(f"{chain[-1]}-{_hash(chain[-1], tokens[starts[-1] :])}{tail.value}")
        total, extremes, written = 0, None, []
        for name, start in zip(names, starts, strict=False):
            if not (size := self.folder.size(name)):
                if self.folder.busy:  # a later call writes the rest
                    break
                if extremes is None:
                    extremes = queue_extremes(cache, start)
                arrays = self._arrays(tokens, cache, start)
                if is_garbage(extremes):
                    raise GarbageError
                if total + (size := arrays["data"].nbytes) > self.folder.limit:
                    break  # it would push out the blocks before it
                self.folder.touch(names)  # so that making room spares them
                self.folder.write(name, arrays)
                written.append(name)
            total += size
        else:
            if tail is TailKind.END:
                self._retire_tails(tokens, chain)
        self.folder.touch(names)
        return written

    def forget(self, names: Sequence[str]) -> None:
        """Deletes files, be they stored or still queued, before anything can find them again."""
        if names:
            self.folder.remove(names).result()

    def _arrays(self, tokens: np.ndarray, cache: Cache, start: int) -> dict[str, np.ndarray]:
        """The contents of the block or tail that begins at `start`."""
        stop = min(start + self._interval, len(tokens))
        segment = cut(cache, start, stop)
        arrays = {"layout": np.array(segment.layout), "data": segment.data}
        if stop % self._interval:
            earliest = cache.rows[0].min_rewind if cache.rewinds() else 0
            arrays |= {"tokens": tokens[start:], "min_rewind": np.array(earliest)}
        return arrays

    def _retire_tails(self, tokens: np.ndarray, chain: list[str]) -> None:
        """Deletes the tails of a stored prompt's earlier turns, but for the last, for an undo.

        Other tails that it nearly repeats may be another conversation's, or the turns of an agent
        that rewrites its last message. They stay, but are the first to go when room is needed.
        """
        starts = {digest: n * self._interval for n, digest in enumerate(chain)}
        shorter = (each for each in self._tails(tokens, starts) if each.length < len(tokens))
        lasting: list[str] = []
        superseded, doubtful = [], []
        for tail in sorted(shorter, key=lambda each: each.length):
            own = tail.length - tail.shared
            if tail.is_branch and own <= SLACK and len(lasting) < LASTING_POINTS:
                lasting.append(tail.name)
            elif not tail.is_branch and own <= OPENING_TOKENS:
                superseded.append(tail.name)
            elif own < min(MIN_TOKENS, tail.shared):
                doubtful.append(tail.name)
        self.folder.touch(lasting)
        self.folder.remove(superseded[:-1])
        self.folder.expire(doubtful)

    def _tails(self, tokens: np.ndarray, starts: dict[str, int]) -> Iterator[Tail]:
        """The tails that follow any of these hashes of `tokens`, each given with its position."""
        for name in self.folder.names():
            before, is_tail, _ = name.partition("-")
            if is_tail and before in starts and (stored := self._tail_header(name)):
                start = starts[before]
                shared = start + shared_length(tokens[start:], stored[0])
                yield Tail(name, start + len(stored[0]), shared, int(stored[1]))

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
