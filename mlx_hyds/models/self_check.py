"""Finds the kernels that a network will run, so that they can be checked before it does."""

import mlx.core as mx

from mlx_hyds.cache.step import Step, Store
from mlx_hyds.models.network import Network
from mlx_hyds.ops.runtime.dispatch import Op, kernel_mode, plain, recording
from mlx_hyds.ops.runtime.launcher import Launcher

# (tokens, the context that they end): decode, short and long verifies, and prefill. Each ends on
# a multiple of 128, so that every compressor closes a group.
STEPS = ((1, 128), (1, 2**17), (4, 2**13), (8, 2**17), (64, 2**17))


def launchers_of(network: Network) -> list[tuple[Op, Launcher]]:
    """One launcher for each instance. The steps are only built, so no weight is read."""
    found = {}
    for length, context in STEPS:
        offset = max(min(context, network.config.max_position_embeddings) - length, 0)
        tokens, store = mx.zeros((1, length), mx.uint32), Store(network.config.snapshot_interval)
        with plain(), recording() as calls:
            network.forward(Step([offset], length, tokens, store))
        for op, args, kwargs, _ in calls:
            if (launcher := op.launcher_for(*args, **kwargs)) is not None:
                found[launcher.digest] = op, launcher
    return list(found.values())


def check_kernels(network: Network) -> None:
    """Checks what this Mac has no verdict on. Anything missed is checked at its first use."""
    if kernel_mode() == "auto":
        for op, launcher in launchers_of(network):
            op.trusts(launcher)
