"""The one memory budget: `--fit` makes models that meet it, and the loader holds them to it."""

import functools
import math
from bisect import bisect_right
from collections import Counter

import mlx.core as mx

from mlx_hyds import settings
from mlx_hyds.cache.buffers import Packing
from mlx_hyds.models import Config
from mlx_hyds.models.cache_layout import TOKEN_IDS, RingShape, TapeShape
from mlx_hyds.settings import GIB

DEFAULT_CONTEXT = 32_768
MAC_SIZES = (8, 16, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)  # GiB

_PREFILL_CHUNK = 2048  # mlx-lm's
# An allowance, per token and hidden channel, for the temporaries of one layer: the float32
# streams, every head's query and output, and the rows sorted by expert.
_SCRATCH_BYTES = 256
_INTERPRETER_BYTES = GIB  # Python, its libraries and the tokenizer


def usable_bytes(limit: int | None = None) -> int:
    """What weights, caches, scratch and streamed experts may take together.

    `limit` is a working set, by default the present one. Past 95% of it, MLX empties its cache of
    buffers whenever it needs a new one (`gc_limit_` in its Metal allocator).
    """
    return (settings.memory_limit() if limit is None else limit) * 95 // 100


def scratch_bytes(config: Config, chunk: int = _PREFILL_CHUNK) -> int:
    """The allowance for temporaries while `chunk` tokens of a prompt are run."""
    return chunk * config.hidden_size * _SCRATCH_BYTES


class CacheSize:
    """The bytes of one row of a model's cache, as its buffers are allocated.

    `dtype` is that of the activations, and `drafter` is None, "mtp" or "dspark".
    """

    def __init__(
        self,
        config: Config,
        dtype: mx.Dtype = mx.bfloat16,
        packing: Packing | None = None,
        drafter: str | None = None,
    ) -> None:
        shapes = [TOKEN_IDS, *config.cache_layout(drafter)]
        rings = [shape for shape in shapes if isinstance(shape, RingShape)]
        self._interval, self._longest = config.snapshot_interval, config.max_position_embeddings

        def merged(tapes: list[TapeShape]) -> list[tuple[TapeShape, int]]:
            return [(t, n * t.row_bytes(dtype, packing)) for t, n in Counter(tapes).items()]

        self.ring_bytes = sum(ring.nbytes(dtype) for ring in rings)  # the same at any length
        self._tapes = merged([shape for shape in shapes if isinstance(shape, TapeShape)])
        self._snapshots = merged([r.snapshots(self._interval) for r in rings if r.snapshot])

    def __call__(self, tokens: int) -> int:
        tapes = self._tapes + self._snapshots if tokens >= self._interval else self._tapes
        return self.ring_bytes + sum(tape.capacity(tokens) * size for tape, size in tapes)

    def max_tokens(self, nbytes: int) -> int:
        """The longest context that fits in `nbytes`, up to the model's own limit."""
        return bisect_right(range(1, self._longest + 1), nbytes, key=self)


cache_size = functools.lru_cache(32)(CacheSize)


def cache_bytes(
    config: Config,
    tokens: int,
    dtype: mx.Dtype = mx.bfloat16,
    packing: Packing | None = None,
    drafter: str | None = None,
) -> int:
    """The bytes of one row of the cache at `tokens` positions."""
    return cache_size(config, dtype, packing, drafter)(tokens)


def needed_bytes(config: Config, weight_bytes: int, context: int = DEFAULT_CONTEXT) -> int:
    """What running takes: the weights (the drafter's included), the cache and scratch."""
    return weight_bytes + config.cache_bytes(context) + scratch_bytes(config)


def least_bytes(config: Config, weight_bytes: int) -> int:
    """What the loader insists on: no context, so that whatever `--fit` made passes."""
    return weight_bytes + min(scratch_bytes(config), weight_bytes // 8)


def streaming_reserve(config: Config, weight_bytes: int) -> int:
    """What a cache of streamed experts leaves free. Both caps on size matter only to toy models."""
    return min(needed_bytes(config, 0) + _INTERPRETER_BYTES, weight_bytes // 8)


def default_working_set(ram: int) -> int:
    """What Metal lets a process wire out of the box. Newer versions of macOS allow more."""
    return ram * 2 // 3 if ram <= 36 * GIB else ram * 3 // 4


def largest_working_set(ram: int) -> int:
    """The most that `iogpu.wired_limit_mb` should be raised to: macOS needs the rest."""
    return max(default_working_set(ram), ram - max(12 * GIB, ram // 12))


def smallest_mac(needed: int) -> int | None:
    """The GiB of the smallest Mac that can wire this much, or None if there is none."""
    return next((gib for gib in MAC_SIZES if needed <= largest_working_set(gib * GIB)), None)


def wired_limit_command(needed: int) -> str:
    """Raises Metal's working set to the next whole GiB, until the Mac restarts."""
    return f"sudo sysctl iogpu.wired_limit_mb={math.ceil(needed / GIB) * 1024}"


def cached_values_read(config: Config, context: int) -> int:
    return config.cached_values_read(context)
