"""Attention state, indexed by position, with an offset per row."""

from mlx_hyds.cache.cache import SNAPSHOT_INTERVAL, Cache
from mlx_hyds.cache.step import Step

__all__ = ["SNAPSHOT_INTERVAL", "Cache", "Step"]
