"""Times whole turns with each kernel on and off, and stores the winners for this Mac.

A kernel timed alone would run from warm caches, and without the launches that it overlaps.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import mlx.core as mx

from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import (
    plain,
    prefer_definitions,
    preferring_definitions,
    recording,
)
from mlx_hyds.tools.bench.timing import Stopwatch, Turn

LONGEST_CONTEXT = 8192  # past every release's top-k, and quick to reach
# One switch serves prefill and decode. At this many prompt tokens a step, they weigh alike.
PROMPT_PER_STEP = 8
ROUNDS = 3  # the best counts, so the first may spend its time compiling
MARGIN = 0.02  # a definition must win by more than noise
ALL = "all kernels"


@dataclass(frozen=True)
class Contest:
    op: str
    kernel: Turn
    plain: Turn
    kept: bool


def tune(
    watch: Stopwatch, context: int, steps: int, announce: Callable[[str], object]
) -> list[Contest]:
    """One contest for each op that the model runs on a kernel, and one for all that are left.

    What is stored about the other ops stays.
    """
    context = min(context, LONGEST_CONTEXT)
    steps = max(steps // 2, 1)
    prompt = max(min(PROMPT_PER_STEP * steps, context // 2), 2)
    start = watch.model.make_cache()
    watch.turn(start, max(context - prompt, 2), 1)

    def turn(definitions: set[str]) -> Turn:
        with preferring_definitions(definitions):
            return watch.turn(_copy(start), prompt, steps)

    def hold(name: str, challenged: set[str]) -> Contest:
        announce(f"{name} on and off")
        rounds = [(turn(slower), turn(slower | challenged)) for _ in range(ROUNDS)]
        on, off = (min(side, key=attrgetter("seconds")) for side in zip(*rounds, strict=True))
        kept = off.seconds >= on.seconds * (1 - MARGIN)
        if not kept:
            slower.update(challenged)
        return Contest(name, on, off, kept)

    ops, slower = _ops_with_kernels(watch, start, prompt), set[str]()
    contests = [hold(op, {op}) for op in sorted(ops)] + [hold(ALL, ops)]
    prefer_definitions(verdicts.slower_ops() - ops | slower)
    # If the last contest is lost, so are those that a kernel won alone.
    return [replace(entry, kept=False) if entry.op in slower else entry for entry in contests]


def _copy(cache: list[Any]) -> list[Any]:
    return [cache[0].select([0]), *cache[1:]]


def _ops_with_kernels(watch: Stopwatch, cache: list[Any], prompt: int) -> set[str]:
    """Those in a prompt and a step, which are only built."""
    with plain(), recording() as calls:
        for length in (prompt, 1):
            watch.model(mx.zeros((1, length), mx.uint32), _copy(cache))
    return {op.name for op, args, kwargs, _ in calls if op.launcher_for(*args, **kwargs)}
