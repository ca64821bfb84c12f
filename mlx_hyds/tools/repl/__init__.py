"""`mlx_hyds chat`."""

from mlx_hyds.tools.repl.repl import Repl

__all__ = ["Repl"]
