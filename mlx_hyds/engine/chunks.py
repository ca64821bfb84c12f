"""The size of a prompt's chunks. Larger ones give each expert more rows, and so run faster."""

from mlx_hyds.models import Config, budget
from mlx_hyds.runtime.model import LoadedModel

MIN_CHUNK, MAX_CHUNK = 256, 8192
PIPELINE_CHUNK = 1024  # a pipeline runs several in a row without a pause
# A new request or a cancellation waits for the two layers in flight. MAX_CHUNK bounds a layer's
# work on its weights, and this bounds its work on the cache, which grows with the context.
MAX_ATTENTION_FLOPS = 1e13  # about 0.7 s on an M3 Ultra


class ChunkSizes:
    """Chooses each chunk by the free memory and the context, unless the size is `fixed`.

    Nothing is timed, so a prompt gets the same chunks in every run and on every rank.
    """

    def __init__(self, model: LoadedModel, fixed: int | None) -> None:
        self._config = model.config
        self._fixed = fixed or (PIPELINE_CHUNK if model.stage else None)

    def largest(self, context: int, left: int, spare_bytes: int) -> int:
        """The size of the chunk that follows `context` tokens, when `left` remain to be run."""
        if self._fixed:
            return min(self._fixed, left)

        def fits(size: int) -> bool:
            flops = size * attention_flops(self._config, context + size)
            return flops <= MAX_ATTENTION_FLOPS and self.extra_bytes(size) <= max(spare_bytes, 0)

        size = MAX_CHUNK
        while size > MIN_CHUNK and not fits(min(size, left)):
            size //= 2
        return min(size, left)

    def extra_bytes(self, size: int) -> int:
        """The scratch that a chunk needs beyond what the budget has set aside."""
        return budget.scratch_bytes(self._config, max(size - budget.BASE_CHUNK, 0))


def attention_flops(config: Config, context: int) -> float:
    """For one query in one layer: the mean layer's attention, and an indexer if any is at work."""
    keys = config.keys_seen(context)
    attended = (keys.attended + keys.values) / config.num_hidden_layers
    scored = keys.scored / max(keys.selections, 1)
    return 2 * (config.num_attention_heads * attended + config.index_n_heads * scored)
