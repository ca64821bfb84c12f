"""How the memory that the weights leave is shared between caches and scratch."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import mlx.core as mx

from mlx_hyds.cache.buffers import Packing
from mlx_hyds.cache.cache import MAX_RESUME_POINTS
from mlx_hyds.errors import ContextOverflow, InputError
from mlx_hyds.models import Config, architecture_of, budget
from mlx_hyds.parallel import ranks
from mlx_hyds.runtime.model import LoadedModel

MIN_PREFIX_CACHE_BYTES = 2**27


class MemoryUse(NamedTuple):
    """One rank's bytes at one moment."""

    used: int  # by the weights, the caches and scratch
    usable: int
    prefix_cache: int  # of those used


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that caches may take. All ranks share it, to admit and evict alike."""

    config: Config
    cache_size: budget.CacheSize
    cache_budget: int  # the bytes for all caches together
    prefix_cache_budget: int  # the most of those that finished requests may keep
    context: int  # the tokens of one conversation

    @classmethod
    def measure(cls, model: LoadedModel, packing: Packing | None = None) -> Self:
        """Shares out what is free. Call it once the weights are loaded."""
        config, held = model.config, mx.get_active_memory()
        # A pipeline's drafter is on one stage only.
        kinds = [*architecture_of(config).drafters, None]
        drafter = kinds[ranks.all_min(kinds.index(model.drafter_kind))]
        drafter = drafter if model.draft_depth != 0 else None
        size = budget.CacheSize(config, model.model.norm.weight.dtype, packing, drafter)
        free = max(model.usable_bytes - held, 0)
        for_caches = free - min(budget.scratch_bytes(config), free // 2)
        for_caches = ranks.all_min(max(for_caches, size(1)))  # the smallest cache is a few MB
        # A small model on a large Mac has no business filling it with old conversations.
        for_prefixes = ranks.all_min(min(for_caches, max(held, MIN_PREFIX_CACHE_BYTES)))
        return cls(config, size, for_caches, for_prefixes, size.max_tokens(for_caches))

    def row_bytes(self, tokens: int, resume_points: int = MAX_RESUME_POINTS) -> int:
        return self.cache_size(tokens) + resume_points * self.cache_size.ring_bytes

    def batch_bytes(self, rows: int, longest: int) -> int:
        """A batch's peak: its rows are padded to the longest, and copied as any joins or leaves."""
        return rows * (self.row_bytes(longest) + (self.cache_size(longest) if rows > 1 else 0))

    def reply_limit(self, prompt_tokens: int, wanted: int | None = None) -> int:
        """The most tokens that may follow a prompt. Raises if the prompt leaves room for none."""
        if prompt_tokens == 0:
            raise InputError("the prompt is empty")
        if prompt_tokens >= self.context:
            bound = "the model's maximum context length is"
            if self.context < self.config.max_position_embeddings:
                bound = "memory (MLX_HYDS_MEMORY_GB) allows a maximum context length of"
            message = f"the prompt has {prompt_tokens:,} tokens; {bound} {self.context:,}"
            raise ContextOverflow(message, prompt_tokens, self.context)
        return min(self.context - prompt_tokens, self.context if wanted is None else wanted)
