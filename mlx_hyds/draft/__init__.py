"""Speculative decoding behind the model's call: propose, verify, rewind."""

from mlx_hyds.draft.lookahead import Lookahead
from mlx_hyds.draft.stats import Stats

__all__ = ["Lookahead", "Stats"]
