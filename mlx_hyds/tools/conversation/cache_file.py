"""A conversation's cache as a file, in the form of mlx-lm's prompt caches."""

import hashlib
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache

from mlx_hyds.atomic import atomic_write
from mlx_hyds.checkpoint.formats import raw_bytes
from mlx_hyds.engine.engine import Engine
from mlx_hyds.engine.scheduler import Scheduler
from mlx_hyds.errors import InputError
from mlx_hyds.plugin.cache import ForeignCache, HydsCache

CHECKSUM = "mlx_hyds_checksum"  # from format 2 on


def save_cache(engine: Engine, tokens: list[int], path: Path) -> bool:
    """Writes what the engine has computed of `tokens`, and no more. False if that is nothing."""

    def write(scheduler: Scheduler) -> bool:
        hit = scheduler.prefix_cache.find(np.array(tokens, np.uint32))
        if hit is None or not hit.reusable:
            return False
        cache, *empty = (
            HydsCache(engine.config.snapshot_interval) for _ in engine.model.own_layers
        )
        cache.become(hit.entry.cache.select([0]))
        cache.trim(cache.offset - hit.shared)
        cache.claim(engine.model)
        cache.sign()  # before the checksum, which covers the signature
        with atomic_write(path, private=True) as stream:
            save_prompt_cache(stream, [cache, *empty], {CHECKSUM: _checksum(cache)})
        return True

    return engine.call(write)


def restore_cache(engine: Engine, path: Path) -> None:
    """Puts a saved cache into the engine's prefix cache, or raises the reason not to."""

    def read(scheduler: Scheduler) -> None:
        scheduler.prefix_cache.shrink(engine.memory.cache_budget - path.stat().st_size)
        (cache, *_), about = load_prompt_cache(str(path), return_metadata=True)
        if not isinstance(cache, HydsCache) or cache.store.packing != engine.packing:
            raise ForeignCache
        if CHECKSUM not in about:
            if about["model"] != _version_1_fingerprint(engine):
                raise ForeignCache
        elif about[CHECKSUM] != _checksum(cache):
            raise InputError("it is damaged")
        else:
            cache.claim(engine.model)
        if cache.holds_garbage():
            raise InputError("it holds garbage")
        kept = scheduler.model.new_cache()  # unowned, like those that it may share a batch with
        kept.store, kept.rows = cache.store, cache.rows
        kept.rows[0].pending = 0
        scheduler.prefix_cache.keep(np.array(kept.tokens()), kept, kept.offset)

    engine.call(read)


def is_conversation_cache(path: Path) -> bool:
    """Whether `save_cache` wrote this file, in any version. Only its header is read."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, 2**26))
    return b'"HydsCache"' in header and (CHECKSUM.encode() in header or b'.tokens":' in header)


def _checksum(cache: HydsCache) -> str:
    header, *arrays = cache.state
    digest = hashlib.sha256(header.encode())
    for array in arrays:
        digest.update(f"{array.shape} {array.dtype}".encode())
        digest.update(raw_bytes(mx.contiguous(array)).data)
    return digest.hexdigest()


def _version_1_fingerprint(engine: Engine) -> str:
    """What format 1 names a model by: the sizes and times of its files, and `kv_bits`."""
    patterns = ("*config.json", "model*.safetensors", "adapters.safetensors")
    folders = engine.loaded_from
    files = [file for folder in folders for pattern in patterns for file in folder.glob(pattern)]
    facts = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    bits = engine.packing and engine.packing.bits
    return hashlib.sha256(repr((facts, bits)).encode()).hexdigest()
