"""Speculative decoding behind the model's call: propose, verify, rewind."""

from mlx_hyds.draft.lookahead import Lookahead
from mlx_hyds.draft.speculator import DraftStats

__all__ = ["DraftStats", "Lookahead"]
