"""The size of a prompt's chunks. Larger ones give each expert more rows, and so run faster."""

from mlx_hyds.models import budget
from mlx_hyds.parallel import ranks
from mlx_hyds.plugin.model import Model
from mlx_hyds.speed.projection import Projection
from mlx_hyds.speed.workload import Workload
from mlx_hyds.tuning.chip import M3_ULTRA, this_chip

MIN_CHUNK, MAX_CHUNK = 256, 8192
PIPELINE_CHUNK = 1024  # a pipeline runs several in a row without a pause
# Two layers are in flight, so a new request or a cancellation waits for twice this at most.
MAX_LAYER_SECONDS = 1.0


class ChunkSizes:
    """Chooses each chunk by the free memory and the projected time, unless the size is `fixed`.

    A projection, unlike a clock, gives the same chunks in every run and on every rank.
    """

    def __init__(self, model: Model, fixed: int | None) -> None:
        self._config = model.config
        self._fixed = fixed or (PIPELINE_CHUNK if model.stage else None)
        if not self._fixed:
            chip = M3_ULTRA if ranks.is_distributed() else this_chip() or M3_ULTRA
            self._projection = Projection(Workload.of_model(model), chip)

    def largest(self, context: int, left: int, spare_bytes: int) -> int:
        """The size of the chunk that follows `context` tokens, when `left` remain to be run."""
        if self._fixed or left <= MIN_CHUNK:
            return min(self._fixed or left, left)
        size = MAX_CHUNK
        while size > MIN_CHUNK and (
            self.extra_bytes(min(size, left)) > max(spare_bytes, 0)
            or self.layer_seconds(context, min(size, left)) > MAX_LAYER_SECONDS
        ):
            size //= 2
        return min(size, left)

    def layer_seconds(self, context: int, size: int) -> float:
        """The projected time of a chunk's slowest layer: in a long context, one with an indexer."""
        first, later = (self._projection.prefill(size, at, size).costs.total for at in (0, context))
        layers = self._config.num_hidden_layers
        indexers = self._config.keys_seen(context + size).selections or layers
        return first / layers + (later - first) / indexers

    def extra_bytes(self, size: int) -> int:
        """The scratch that a chunk needs beyond what the budget has set aside."""
        return budget.scratch_bytes(self._config, max(size - budget.BASE_CHUNK, 0))
