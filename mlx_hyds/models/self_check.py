"""Finds the kernels that a network will run, so that they can be checked before it does."""

import json
import sys
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from rich.console import Console
from rich.progress import track

from mlx_hyds.cache.step import Step, Store
from mlx_hyds.models.network import Network
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import (
    Key,
    Op,
    Overrides,
    kernel_mode,
    override,
    plain,
    read_kernel_mode,
    recording,
)
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher

# (tokens, the context that they end): decode, short and long verifies, a turn and a chunk of a
# prompt. Each ends on a multiple of 128, so that every compressor closes a group.
STEPS = ((1, 128), (1, 2**17), (4, 2**13), (8, 2**17), (64, 2**17), (1024, 2**13))

AllGather = Callable[[list[int]], list[list[int]]]  # each rank's list, all of one length


def keys_of(network: Network) -> list[tuple[Op, Key]]:
    """The kinds of call that its steps make. The steps are only built, so no weight is read."""
    found: dict[tuple[Op, Key], None] = {}
    for length, context in STEPS:
        offset = max(min(context, network.config.max_position_embeddings) - length, 0)
        tokens, store = mx.zeros((1, length), mx.uint32), Store(network.config.snapshot_interval)
        with plain(), recording() as calls:
            network.forward(Step([offset], length, tokens, store))
        for op, args, kwargs, _ in calls:
            if (key := op.key(*args, **kwargs)) is not None:
                found[op, key] = None
    return list(found)


def launchers_of(network: Network) -> list[tuple[Op, Launcher]]:
    """One launcher for each instance of every variant that the network could run."""
    launchers = (
        (op, op.plan(key, variant))
        for op, key in keys_of(network)
        for variant in op.race(key).variants
        if variant is not PLAIN
    )
    return list({launcher.digest: (op, launcher) for op, launcher in launchers}.values())


def check_kernels(network: Network) -> None:
    """Checks what this Mac has no verdict on. Anything missed is checked at its first use."""
    read_kernel_mode()
    if kernel_mode() != "auto":
        return
    new = {}
    keys = keys_of(network)
    for op, key in keys:
        for launcher in op.candidates(key, "auto"):
            if not (verdict := op.checker.verdict(launcher)):
                new[launcher.digest] = op, key
            if verdict in ("", verdicts.PASSED):
                break
    if new:
        count = f"{len(new)} kernels" if len(new) > 1 else "a kernel"
        print(f"mlx_hyds: checking {count}, which this Mac does once", file=sys.stderr)
        console = Console(stderr=True)
        hidden = not console.is_terminal
        for op, key in track(new.values(), "", console=console, transient=True, disable=hidden):
            op.choose(key, "auto")
    for op, key in keys:
        op.choose(key, "auto")  # warns of earlier failures now, not in the middle of a reply


def agree_on_kernels(network: Network | None, all_gather: AllGather) -> None:
    """Makes all ranks run the same variants: rank 0's winners, less any that a rank cannot run.

    What ranks compute alike must round alike, or they would choose different experts. A rank
    that has no weights yet passes no `network`.
    """
    read_kernel_mode()
    override(Overrides())
    mode = kernel_mode()
    mine = mode, verdicts.winners() if mode == "auto" else {}
    modes, (winners, *_) = zip(*_exchange(mine, all_gather), strict=True)
    if "off" in modes:
        override(Overrides(off=True))
        return
    keys = [] if network is None else keys_of(network)
    refused: frozenset[tuple[str, str]] = frozenset()
    while True:  # a refusal brings in the next variant, which some rank may refuse in turn
        override(Overrides(winners=winners, refused=refused))
        lists = _exchange([name for op, key in keys for name in _refused(op, key)], all_gather)
        if not (more := {(op, variant) for names in lists for op, variant in names}):
            return
        refused |= more


def _refused(op: Op, key: Key) -> list[tuple[str, str]]:
    """The first candidate for a call, if this rank does not run it."""
    first = next(op.candidates(key, "auto"), None)
    if first is None or first is op.choose(key, kernel_mode()):
        return []
    return [(op.name, first.variant.name)]


def _exchange(value: Any, all_gather: AllGather) -> list[Any]:
    """Every rank's `value`, by way of JSON."""
    text = json.dumps(value).encode()
    (longest,) = max(all_gather([len(text)]))
    return [json.loads(bytes(padded)) for padded in all_gather(list(text.ljust(longest)))]
