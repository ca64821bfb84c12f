"""The hyper-connection, which takes the place of a residual connection."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.ops.hyper_connection import Mixing, Streams, hyper_connect
from mlx_hyds.ops.hyper_project import hyper_project
from mlx_hyds.ops.project import project
from mlx_hyds.ops.runtime.dispatch import kernel_mode


def first_layers_of(branch: nn.Module) -> tuple:
    """The linear layers that a branch begins with, if its own class names them.

    A subclass or a wrapper may do anything to its input, so it runs them itself unless it opts in.
    """
    return branch.first_layers if "first_layers" in vars(type(branch)) else ()


def split_last_layer(branch: nn.Module, int8: bool) -> tuple[Callable, nn.Module | None]:
    """A branch's `body`, and the linear `last_layer` that `Streams.add` then takes.

    It is the whole branch and None unless the class with its `__call__` names the layer: a
    subclass or a wrapper may do anything to the output, such as sum it over ranks. So it is in a
    step that allows `int8`, whose rows are too many to fuse.
    """
    caller = next(kind for kind in type(branch).__mro__ if "__call__" in vars(kind))
    splits = "last_layer" in vars(caller) and not int8
    return (branch.body, branch.last_layer) if splits else (branch, None)


def _fusable(x: mx.array, *linears: nn.Module) -> bool:
    """Where `project` leaves a verify to MLX, it must get a lone row too, for the same bits."""
    return kernel_mode() == "off" or project.launches(x, *linears)


def _ready(streams: Streams) -> Streams:
    """The streams, without a `last_layer` that needs a launch of its own, as an adapter does."""
    branch, layer = streams.branch, streams.last_layer
    return (
        streams
        if branch is None or layer is None or _fusable(branch, layer)
        else streams.projected()
    )


class HyperConnection(nn.Module):
    """Joins a branch F, such as attention, to a token's M residual streams X_1 to X_M.

        a, b, c = scale * (fn rms_norm([X_1, ..., X_M])) + base     M, M and M x M logits
        pre     = sigmoid(a) + eps
        post    = post_gain * sigmoid(b) + post_eps
        comb    = sinkhorn(c)                   the identity if `rule` has no Sinkhorn rounds

        x    = norm(sum_j pre_j X_j)
        X'_k = sum_j comb_jk X_j + post_k F(x)

    The `head`, after the last block, only makes x.
    """

    def __init__(
        self, streams: int, dims: int, rule: Mixing, *, head: bool = False, prefix: str = ""
    ) -> None:
        super().__init__()
        parts = [streams] if head else [streams, streams]
        if rule.sinkhorn_rounds and not head:
            parts.append(streams * streams)
        self.rule = rule
        self.prefix = prefix  # of the three parameters' names, which differ between models
        self[f"{prefix}fn"] = mx.zeros((sum(parts), streams * dims))
        self[f"{prefix}base"] = mx.zeros(sum(parts))
        self[f"{prefix}scale"] = mx.ones(len(parts))

    def __call__(self, streams: Streams, norm: nn.RMSNorm | None) -> tuple[mx.array, Streams]:
        """x [B, L, D], and the streams, whose `add` takes F(x)."""
        return hyper_connect(_ready(streams), *self._weights(), self.rule, norm)

    def into(
        self, branch: nn.Module, streams: Streams, norm: nn.RMSNorm
    ) -> tuple[mx.array, Streams, list[mx.array]]:
        """As a call, and also `project(x, *branch.first_layers)`, which saves that launch.

        A branch that names such layers takes their results after its other arguments.
        """
        linears = first_layers_of(branch)
        if linears and _fusable(streams.values[:, :, 0], *linears):
            return hyper_project(_ready(streams), *self._weights(), self.rule, norm, *linears)
        return *self(streams, norm), []

    def _weights(self) -> tuple[mx.array, mx.array, mx.array]:
        return self[f"{self.prefix}fn"], self[f"{self.prefix}base"], self[f"{self.prefix}scale"]
