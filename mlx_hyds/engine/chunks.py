"""The size of a prompt's chunks. Larger ones give each expert more rows, and so run faster."""

from mlx_hyds.models import budget
from mlx_hyds.plugin.model import Model

MAX_CHUNK = 8192
BASE_CHUNK = 2048  # what the memory budget always leaves scratch for
PIPELINE_CHUNK = 1024  # a pipeline runs several in a row without a pause


class ChunkSizes:
    """Chooses each chunk by the memory that is free, unless the user has `fixed` the size."""

    def __init__(self, model: Model, fixed: int | None) -> None:
        self._config = model.config
        self._fixed = fixed or (PIPELINE_CHUNK if model.stage else None)

    def largest(self, context: int, spare_bytes: int) -> int:
        """The size of the chunk that follows `context` tokens."""
        if self._fixed:
            return self._fixed
        size = MAX_CHUNK
        while size > BASE_CHUNK and self.extra_bytes(size) > spare_bytes:
            size //= 2
        return size

    def extra_bytes(self, size: int) -> int:
        """The scratch that a chunk needs beyond what the budget has set aside."""
        return budget.scratch_bytes(self._config, max(size - BASE_CHUNK, 0))
