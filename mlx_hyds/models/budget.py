"""How much memory a model needs, and how much a Mac has for it.

`--fit` plans with these functions and the loader checks with them, so the two agree. `sizes` is
always the bytes of each parameter, by name.
"""

import functools
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping

import mlx.core as mx

from mlx_hyds import settings
from mlx_hyds.cache.buffers import Packing
from mlx_hyds.mac import MAC_SIZES, Mac
from mlx_hyds.models import Config
from mlx_hyds.models.cache_layout import TOKEN_IDS, RingShape, TapeShape
from mlx_hyds.models.drafter import DRAFT_HEAD
from mlx_hyds.models.parameters import in_drafter, is_routed
from mlx_hyds.settings import GIB

SHORT_CONTEXT = 32_768  # the least that a plan leaves room for, unless it is told
LONG_CONTEXT = 131_072
LONG_CONTEXT_COST = 0.04  # the share of the weights' memory that a long context may take

BASE_CHUNK = 2048  # mlx-lm's chunk of a prompt, which there is always scratch for
_USABLE_PERCENT = 95
# An allowance, per token and hidden channel, for the temporaries of one layer: the float32
# streams, every head's query and output, and the rows sorted by expert.
_SCRATCH_BYTES = 256
_INTERPRETER_BYTES = GIB  # Python, its libraries and the tokenizer


def usable_bytes(limit: int | None = None) -> int:
    """What weights, caches, scratch and streamed experts may take together.

    `limit` is a working set, by default the present one. Past 95% of it, MLX empties its cache of
    buffers whenever it needs a new one (`gc_limit_` in its Metal allocator).
    """
    return (settings.memory_limit() if limit is None else limit) * _USABLE_PERCENT // 100


def scratch_bytes(config: Config, chunk: int = BASE_CHUNK) -> int:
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

    def __deepcopy__(self, _: dict) -> "CacheSize":
        return self  # it never changes, and MLX's dtypes cannot be copied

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


def draft_head_bytes(config: Config, sizes: Mapping[str, int]) -> int:
    """The bytes of the drafter's coarse copy of the head. 0 if the head is already that small."""
    head = "model.embed_tokens." if config.tie_word_embeddings else "lm_head."
    coarse = DRAFT_HEAD.nbytes((config.vocab_size, config.hidden_size))
    stored = sum(size for name, size in sizes.items() if name.startswith(head))
    return coarse if stored > coarse and any(map(in_drafter, sizes)) else 0


def least_bytes(config: Config, weight_bytes: int) -> int:
    """The least memory in which the loader keeps all weights, rather than stream the experts.

    It counts no context, so every model that `--fit` plans passes. Scratch is capped at an eighth
    of the weights, which matters only to tiny models.
    """
    return weight_bytes + min(scratch_bytes(config), weight_bytes // 8)


def streaming_context(config: Config, usable: int) -> int:
    """The tokens of context to keep room for when experts stream: more, if that costs little."""
    extra = cache_bytes(config, LONG_CONTEXT) - cache_bytes(config, SHORT_CONTEXT)
    context = LONG_CONTEXT if extra <= LONG_CONTEXT_COST * usable else SHORT_CONTEXT
    return min(context, config.max_position_embeddings)


def streaming_reserve(config: Config, weight_bytes: int, usable: int) -> int:
    """The bytes kept free of streamed experts. See `least_bytes` on the cap."""
    cache = cache_bytes(config, streaming_context(config, usable))
    return min(cache + scratch_bytes(config) + _INTERPRETER_BYTES, weight_bytes // 8)


def pool_bytes(config: Config, sizes: Mapping[str, int], usable: int) -> int:
    """The bytes left for streamed experts. It is negative if the rest does not fit."""
    resident = sum(size for name, size in sizes.items() if not is_routed(name))
    resident += draft_head_bytes(config, sizes)
    return usable - resident - streaming_reserve(config, sum(sizes.values()), usable)


def limit_for(needed: int, step: int = GIB) -> int:
    """The smallest working set, in whole steps, of which `needed` bytes are usable."""
    return math.ceil(needed * 100 / (_USABLE_PERCENT * step)) * step


def smallest_mac(needed: int) -> int | None:
    """The GiB of the smallest Mac that can use this much, or None if there is none."""
    fitting = (gib for gib in MAC_SIZES if needed <= usable_bytes(Mac.with_memory(gib).max_limit))
    return next(fitting, None)


def bytes_per_token(config: Config, sizes: Mapping[str, int]) -> int:
    """The bytes of these parameters that one decode step reads, without drafts."""

    def read(name: str, size: int) -> int:
        if is_routed(name):
            return size * config.num_experts_per_tok // config.n_routed_experts
        embedding = name.startswith("model.embed_tokens.") and not config.tie_word_embeddings
        return size // config.vocab_size if embedding or name.endswith("tid2eid") else size

    return sum(read(name, size) for name, size in sizes.items() if not in_drafter(name))
