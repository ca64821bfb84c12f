"""Speculative decoding behind the model's call: propose, verify, rewind."""

from mlx_hyds.draft.engine import Engine
from mlx_hyds.draft.stats import Stats

__all__ = ["Engine", "Stats"]
