"""Finds the kernels that a network will run, so that they can be checked before it does."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from rich.console import Console
from rich.progress import track

from mlx_hyds.cache.step import Step, Store
from mlx_hyds.models.draft_steps import Proposal
from mlx_hyds.models.drafter import MARKOV_CANDIDATES, Chooser, low_bit_copy
from mlx_hyds.models.network import Network
from mlx_hyds.ops.project import Float32, project
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import (
    OPS,
    Call,
    Key,
    Op,
    Overrides,
    forget_verdicts,
    kernel_mode,
    override,
    read_kernel_mode,
    recording,
    usable_gpu,
)
from mlx_hyds.ops.runtime.gpu import Gpu
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher
from mlx_hyds.ops.runtime.slices import sketching
from mlx_hyds.settings import MAX_DRAFTS

# (tokens, the context that they end): decode, short and long verifies, and short and long chunks of
# a prompt. Each ends on a multiple of 128, so that every compressor closes a group.
STEPS = ((1, 128), (1, 2**17), (4, 2**13), (8, 2**17), (64, 2**17), (1024, 2**13))


def calls_of(network: Network) -> Iterator[Call]:
    """The op calls of its steps and of its drafter's. They are only built, so no weight is read."""
    for length, context in STEPS:
        offset = max(min(context, network.config.max_position_embeddings) - length, 0)
        tokens, store = mx.zeros((1, length), mx.uint32), Store(network.config.snapshot_interval)
        with sketching(), recording() as calls:
            network.forward(Step([offset], length, tokens, store))
            if length == 1 and network.draft_depth != 0:
                _build_drafts(network, offset, store)
        yield from calls


def _build_drafts(network: Network, position: int, store: Store) -> None:
    if (drafter := network.drafter) is None:
        return
    head = low_bit_copy(network.get("lm_head"), lazy=True)
    logits = network.logits if head is None else lambda hidden: project(hidden, Float32(head))[0]
    for depth in range(1, drafter.deepest(MAX_DRAFTS) + 1):
        step = Proposal([position], drafter.span(depth), mx.zeros((1, 1), mx.uint32), store)
        drafter.propose(step, depth, Chooser(logits, None, MARKOV_CANDIDATES))


def keys_of(network: Network) -> list[tuple[Op, Key]]:
    """The kinds of call that it makes."""
    keys = ((op, op.key(*args, **kwargs)) for op, args, kwargs, _ in calls_of(network))
    return list(dict.fromkeys((op, key) for op, key in keys if key is not None))


def launchers_of(network: Network) -> list[tuple[Op, Launcher]]:
    """One launcher for each instance of every variant that the network could run."""
    launchers = (
        (op, op.plan(key, variant))
        for op, key in keys_of(network)
        for variant in op.trial(key).variants
        if variant is not PLAIN
    )
    return list({launcher.digest: (op, launcher) for op, launcher in launchers}.values())


def check_kernels(network: Network) -> None:
    """Checks what this Mac has no verdict on. Anything missed is checked at its first use."""
    read_kernel_mode()
    if kernel_mode() != "auto":
        return
    if any(op.checker.undecided() for op in OPS.values()):
        forget_verdicts()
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


def agree_on_kernels(network: Network | None, from_all_ranks: Callable[[Any], list[Any]]) -> None:
    """Makes all ranks run the same variants: rank 0's winners, less any that a rank cannot run.

    What ranks compute alike must round alike, or they would choose different experts. A rank
    that has no weights yet passes no `network`.
    """
    read_kernel_mode()
    override(Overrides())
    mode = kernel_mode()
    mine = mode, verdicts.winners() if mode == "auto" else {}, usable_gpu()
    modes, (winners, *_), gpus = zip(*from_all_ranks(mine), strict=True)
    if "off" in modes:
        override(Overrides(off=True))
        return
    common = Gpu(*map(all, zip(*gpus, strict=True)))
    keys = [] if network is None else keys_of(network)
    refused: frozenset[tuple[str, str]] = frozenset()
    while True:  # a refusal brings in the next variant, which some rank may refuse in turn
        override(Overrides(gpu=common, winners=winners, refused=refused))
        lists = from_all_ranks([name for op, key in keys for name in _refused(op, key)])
        if not (more := {(op, variant) for names in lists for op, variant in names}):
            return
        refused |= more


def _refused(op: Op, key: Key) -> list[tuple[str, str]]:
    """The first candidate for a call, if this rank does not run it."""
    first = next(op.candidates(key, "auto"), None)
    if first is None or first is op.choose(key, kernel_mode()):
        return []
    return [(op.name, first.variant.name)]
