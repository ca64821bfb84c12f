"""How much a model whose experts stream has relied on the disk."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlx_hyds.offload.pool import Pool


@dataclass(frozen=True)
class DiskUse:
    """Counts of the experts that layers asked for. One that was being read ahead is a hit."""

    hits: int = 0
    misses: int = 0
    seconds_waited: float = 0.0

    @classmethod
    def of(cls, pools: Sequence[Pool]) -> "DiskUse":
        """Since the `pools` were made."""
        return cls(
            sum(pool.residency.hits for pool in pools),
            sum(pool.residency.misses for pool in pools),
            sum(pool.seconds_waited for pool in pools),
        )

    def __sub__(self, earlier: "DiskUse") -> "DiskUse":
        return DiskUse(
            self.hits - earlier.hits,
            self.misses - earlier.misses,
            self.seconds_waited - earlier.seconds_waited,
        )

    def __bool__(self) -> bool:
        """False if no streamed expert was asked for."""
        return self.hits + self.misses > 0

    def __str__(self) -> str:
        rate = self.hits / (self.hits + self.misses) if self else 1
        return f"hit rate {rate:.0%}, {self.seconds_waited:,.1f} s waiting for the disk"
