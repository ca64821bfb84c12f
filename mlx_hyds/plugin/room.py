"""How much context a loaded model has room for."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds import settings
from mlx_hyds.errors import InputError
from mlx_hyds.models import Config, budget
from mlx_hyds.parallel import ranks


def unweighed(model: nn.Module) -> Callable[..., mx.array]:
    """The model for mlx-lm to run and wire, but with no weights for it to add up.

    Past 90% of Metal's limit, where `--fit` means them to be, it would print a warning into
    standard output at every reply.
    """
    return model.__call__


@dataclass(frozen=True)
class Room:
    config: Config
    cache_budget: int  # the bytes for all caches together
    context: int  # the tokens of one conversation

    @classmethod
    def measure(cls, config: Config, quantized_cache: bool = False) -> Self:
        """Shares out the memory that is left. Call it once the weights are loaded."""
        free = max(settings.memory_limit() - mx.get_active_memory(), 0)
        cache_budget = ranks.all_min(free - min(budget.scratch_bytes(config), free // 2))
        context = config.max_position_embeddings
        if not quantized_cache:
            context = bisect_right(range(1, context + 1), cache_budget, key=config.cache_bytes)
        return cls(config, cache_budget, context)

    def for_reply(self, prompt_tokens: int, wanted: int | None = None) -> int:
        """The most tokens that may follow a prompt."""
        if prompt_tokens == 0:
            raise InputError("the prompt is empty")
        if prompt_tokens >= self.context:
            bound = "the model's maximum context length is"
            if self.context < self.config.max_position_embeddings:
                bound = "memory (MLX_HYDS_MEMORY_GB) allows a maximum context length of"
            raise InputError(f"the prompt has {prompt_tokens:,} tokens; {bound} {self.context:,}")
        return min(self.context - prompt_tokens, wanted or self.context)
