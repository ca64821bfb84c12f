"""The one memory budget: `--fit` makes models that meet it, and the loader holds them to it."""

import math

from mlx_hyds.models import Config
from mlx_hyds.models.deepseek_v4.config import HEAVY, SPARSE, DeepseekV4Config
from mlx_hyds.settings import GIB

DEFAULT_CONTEXT = 32_768
MAC_SIZES = (8, 16, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)  # GiB

_PREFILL_CHUNK = 2048  # mlx-lm's
# An allowance, per token and hidden channel, for the temporaries of one layer: the float32
# streams, every head's query and output, and the rows sorted by expert.
_SCRATCH_BYTES = 256
_INTERPRETER_BYTES = GIB  # Python, its libraries and the tokenizer


def scratch_bytes(config: Config) -> int:
    return _PREFILL_CHUNK * config.hidden_size * _SCRATCH_BYTES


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
    """By one decoding step: the keys that it attends to, and those that its indexers score."""
    if isinstance(config, DeepseekV4Config):
        indexers, candidates = config.layer_types.count(SPARSE), context // config.compress_rate_csa
        rows = config.num_hidden_layers * min(context, config.sliding_window)
        rows += indexers * min(candidates, config.index_topk)
        rows += config.layer_types.count(HEAVY) * (context // config.compress_rate_hca)
        width = config.head_dim
    else:
        indexers, candidates = config.indexer_types.count("full"), context
        rows = config.num_hidden_layers * min(context, config.index_topk)
        width = config.kv_lora_rank + config.qk_rope_head_dim
    scored = indexers * candidates if candidates > config.index_topk else 0
    return rows * width + scored * config.index_head_dim
