"""A one-row cache cut along its positions, in host memory, and put together again."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_hyds.cache.buffers import Tape, buffer_of, kind_of
from mlx_hyds.cache.cache import Cache, Row
from mlx_hyds.checkpoint.formats import raw_bytes
from mlx_hyds.checkpoint.header import DTYPES, LABELS


class Segment(NamedTuple):
    """The tapes' rows for some positions and, if those are the cache's last, its rings."""

    layout: str  # JSON: for each buffer its name, its kind, and its parts' shapes and types
    data: np.ndarray  # the bytes of all those parts


def cut(cache: Cache, start: int, stop: int) -> Segment:
    """A copy of positions `start` to `stop`. It has rings only if it ends between snapshots."""
    with_rings = stop % cache.store.snapshot_interval != 0
    layout, arrays = [], []
    for name, buffer in cache.store.buffers.items():
        kind, parts = kind_of(buffer), buffer.parts
        if isinstance(buffer, Tape):
            parts = [x[:, buffer.rows_for(start) : buffer.rows_for(stop)] for x in parts]
        stored = kind is not None or with_rings
        layout.append([name, kind, stored, [(x.shape, LABELS[x.dtype]) for x in parts]])
        arrays += [x.flatten().view(mx.uint8) for x in parts if stored and x.size]
    return Segment(json.dumps(layout), raw_bytes(mx.concatenate(arrays)).reshape(-1))


class Assembly:
    """Collects consecutive segments from position 0 on, and fills an empty cache with them."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._tapes: dict[str, list[list[mx.array]]] = defaultdict(list)

    def add(self, segment: Segment) -> None:
        store, offset = self._cache.store, 0
        for name, kind, stored, forms in json.loads(segment.layout):
            parts = []
            for shape, label in forms:
                part = mx.zeros(shape, DTYPES[label])
                if stored and part.size:
                    data = mx.array(segment.data[offset : (offset := offset + part.nbytes)])
                    part = data.view(part.dtype).reshape(shape)
                parts.append(part)
            store.buffers[name] = buffer_of(kind, parts, store.packing)
            if kind is not None:
                self._tapes[name].append(parts)

    def finish(self, length: int, min_rewind: int | None) -> None:
        """Fills the cache. Without `min_rewind`, no segment had rings: a snapshot gives them."""
        cache = self._cache
        while self._tapes:  # one at a time, so that no more than a tape is held twice
            name, segments = self._tapes.popitem()
            parts: list[Sequence[mx.array]] = list(zip(*segments, strict=True))
            cache.store.buffers[name].parts = [mx.concatenate(list(x), axis=1) for x in parts]
            mx.eval(cache.store.buffers[name].parts)
        cache.rows = [Row(length, min_rewind=length + 1 if min_rewind is None else min_rewind)]
        cache.trim(0)
