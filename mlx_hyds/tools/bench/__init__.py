"""Measures a model on this machine, through mlx-lm's own generation loop."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generation_stream, wired_limit

from mlx_hyds.errors import InputError
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import kernel_mode
from mlx_hyds.plugin.model import Model
from mlx_hyds.plugin.room import Room, unweighed
from mlx_hyds.tools.bench import traffic
from mlx_hyds.tools.bench.drafts import Drafts, measure_drafts, without_drafts
from mlx_hyds.tools.bench.timing import Clock, Stopwatch

GPU_CONTEXTS, GPU_TOKENS = (1024, 8192, 32768), 64
CPU_CONTEXTS, CPU_TOKENS = (16,), 4
WARM_UP_TOKENS = 130  # enough for every compressor to close a group, and so compile its kernel


@dataclass(frozen=True)
class Speed:
    context: int
    prefill: float  # tokens a second, from the previous context up to this one
    decode: float  # tokens a second, without drafts
    bytes_per_token: int
    bandwidth_share: float
    peak_bytes: int


@dataclass
class Report:
    machine: str
    kernel_mode: str
    bandwidth: float  # bytes a second
    speeds: list[Speed] = field(default_factory=list)
    drafts: Drafts | None = None


def bench(
    model: Model,
    tokenizer: Any = None,
    *,
    contexts: Sequence[int] | None = None,
    tokens: int | None = None,
    tune: bool = True,
    announce: Callable[[str], object] = lambda stage: None,
    clock: Clock = time.perf_counter,
) -> Report:
    """Times `tokens` steps at each of `contexts`. Drafts need text, and so a `tokenizer`.

    With `tune`, each kernel first has to beat its definition, and the outcome is stored.
    """
    on_gpu = mx.default_device() == mx.gpu
    if tokens is None:
        tokens = GPU_TOKENS if on_gpu else CPU_TOKENS
    room = Room.measure(model.config).context - tokens - 1
    if contexts is None:
        usual = GPU_CONTEXTS if on_gpu else CPU_CONTEXTS
        contexts = [context for context in usual if context <= room] or usual[:1]
    contexts = _checked(contexts, tokens, room)

    watch = Stopwatch(model, clock)
    with wired_limit(unweighed(model), [generation_stream]):
        announce("memory bandwidth")
        report = Report(verdicts.machine(), kernel_mode(), traffic.bandwidth(clock))
        with without_drafts(model):
            announce("warming up")
            watch.turn(model.make_cache(), min(WARM_UP_TOKENS, contexts[0]), 1)
            cache = model.make_cache()
            for context in contexts:
                announce(f"context of {context:,}")
                report.speeds.append(_speed(watch, cache, context, tokens, report.bandwidth))
        if tokenizer is not None:
            announce("drafts")
            report.drafts = measure_drafts(model, tokenizer, min(4 * tokens, room), clock)
    return report


def _checked(contexts: Sequence[int], tokens: int, room: int) -> list[int]:
    """In rising order: one cache grows through all of them."""
    if tokens < 1:
        raise InputError(f"--tokens must be at least 1, not {tokens}")
    ordered, reached = sorted(set(contexts)), 0
    for context in ordered:
        if context < reached + 2:
            raise InputError(
                f"a context of {context:,} leaves no prompt to time: make it at least "
                f"{reached + 2:,}" + (", or lower --tokens" if reached else "")
            )
        reached = context + tokens + 1
    if ordered[-1] > room:
        raise InputError(
            f"a context of {ordered[-1]:,} does not fit: with --tokens {tokens:,}, the model's "
            f"limit and memory (MLX_HYDS_MEMORY_GB) allow {max(room, 0):,}"
        )
    return ordered


def _speed(
    watch: Stopwatch, cache: list[Any], context: int, tokens: int, bandwidth: float
) -> Speed:
    mx.reset_peak_memory()
    turn = watch.turn(cache, context - cache[0].offset, tokens)
    read = traffic.bytes_per_token(watch.model, context)
    share = read * turn.decode / bandwidth
    return Speed(context, turn.prefill, turn.decode, read, share, mx.get_peak_memory())
