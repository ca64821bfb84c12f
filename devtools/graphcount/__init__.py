"""Counts what a Mac's GPU would do for one step of a model, on MLX's lazy graph at real size.

Only `ours`, `rounds`, `scratch` and `profile` import mlx_hyds, so the rest counts other engines
too. See docs/performance.md.
"""

from .launches import Launches
from .placeholders import as_on_a_gpu
from .session import Session
from .sizes import Sizes

__all__ = ["Launches", "Session", "Sizes", "as_on_a_gpu"]
