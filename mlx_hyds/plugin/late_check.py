"""Looks for garbage in the logits that stock mlx-lm samples from, without making it wait."""

import io
from collections import deque

import mlx.core as mx

from mlx_hyds.errors import GarbageError
from mlx_hyds.models.garbage import is_garbage

# mlx-lm makes each call while the last one still runs, having waited for the one before that.
CALLS_IN_FLIGHT = 2


class LateCheck:
    """Follows a run of one-token calls. One token made from garbage gets out before it raises."""

    def __init__(self) -> None:
        self._recent: deque[mx.array] = deque()
        self._uncomputed = 0  # calls in a row whose logits the caller left

    def __call__(self, logits: mx.array) -> None:
        """Takes a call's `logits` [B, L, V], and raises if an earlier call's were garbage."""
        if logits.shape[1] > 1:
            self._recent.clear()
            self._uncomputed = 0
        elif self._uncomputed <= 1:  # a prompt's last chunk may be one token too
            self._recent.append(logits)
        if len(self._recent) > CALLS_IN_FLIGHT:
            finished = self._recent.popleft()
            if not _is_computed(finished):  # reading them would run work that nobody asked for
                self._uncomputed += 1
                if self._uncomputed > 1:
                    self._recent.clear()
            elif is_garbage(finished).any():
                self._recent.clear()
                raise GarbageError
            else:
                self._uncomputed = 0


def _is_computed(array: mx.array) -> bool:
    """MLX has no such query, but evaluating an array cuts it off from its graph."""
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return "->" not in graph.getvalue()
