"""Measures a model on this machine, through the engine, beside what was estimated."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.errors import InputError
from mlx_hyds.models import budget
from mlx_hyds.models.network import Network
from mlx_hyds.offload.usage import DiskUse
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import kernel_mode
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.sorted_experts import sorted_experts
from mlx_hyds.parallel.ranks import is_distributed
from mlx_hyds.runtime.model import LoadedModel
from mlx_hyds.tools import tuner
from mlx_hyds.tools.bench.drafts import DraftGain, measure_drafts
from mlx_hyds.tools.bench.timing import NoText, Stopwatch, stopwatch
from mlx_hyds.tools.int8_check import Int8Check, check_int8
from mlx_hyds.tuning import estimate, int8
from mlx_hyds.tuning.chip import M3_ULTRA, Chip, measure_bandwidth, this_chip
from mlx_hyds.tuning.timer import Clock
from mlx_hyds.tuning.trials import Outcome, Tuning

GPU_CONTEXTS, GPU_TOKENS = (1024, 8192, 32768), 64
CPU_CONTEXTS, CPU_TOKENS = (16,), 4
FOLLOW_UP = 200  # tokens that an agent's next turn adds, or as many as the context has
WARM_UP = 130  # enough for every compressor to close a group, and so compile its kernel


@dataclass(frozen=True)
class MeasuredSpeed:
    context: int
    first_token: float  # seconds, for a new prompt of `context` tokens
    follow_up: float  # seconds to the first token of a next turn
    prefill: float  # tokens a second
    decode: float  # tokens a second, without drafts
    projected_prefill: float
    projected_decode: float
    bytes_per_token: int
    bandwidth_share: float
    peak_bytes: int
    disk: DiskUse | None  # in those steps, if the experts stream


@dataclass(frozen=True)
class KernelTime:
    """All calls of one op, in one pass of `rows` tokens that ends at `context`."""

    op: str
    rows: int
    context: int
    calls: int
    seconds: float  # with their launches
    predicted: None = None  # a key of the JSON's version 2


@dataclass
class Report:
    """The fields are the keys of `bench --json`, where the tuner's trials are `races`."""

    machine: str
    kernel_mode: str
    bandwidth: float  # bytes a second
    chip: Chip  # that the estimates are for
    speeds: list[MeasuredSpeed] = field(default_factory=list)
    races: list[Outcome] = field(default_factory=list)
    skipped_races: list[str] = field(default_factory=list)
    kernels: list[KernelTime] = field(default_factory=list)
    drafts: DraftGain | None = None
    int8: Int8Check | None = None  # None unless int8 was among the tuner's candidates


class Survey(NamedTuple):
    """What can be learned of a model before all of it is in memory."""

    chip: Chip
    weights: int  # that a token is multiplied by
    weight_bytes: int  # that a token reads
    tuning: Tuning | None


def survey(
    model: Network, *, tune: bool, announce: Callable[[str], object] = lambda stage: None
) -> Survey:
    """Sizes up a model and, with `tune`, tunes its kernels. It may be loaded lazily."""
    chip = this_chip() or M3_ULTRA
    sizes = {name: array.nbytes for name, array in dict(tree_flatten(model.parameters())).items()}
    return Survey(
        chip,
        budget.bytes_per_token(model.config, _weight_counts(model)),  # as if each had a byte
        budget.bytes_per_token(model.config, sizes),
        tuner.tune(model, announce=announce) if tune else None,
    )


def _weight_counts(model: nn.Module) -> dict[str, int]:
    """The number of weights in each matrix, however they are packed."""
    return {
        f"{path}.weight": x.weight.size * 32 // x.bits if "scales" in x else x.weight.size
        for path, x in model.named_modules()
        if "weight" in x
    }


def bench(
    model: LoadedModel,
    tokenizer: Any,
    surveyed: Survey,
    *,
    contexts: Sequence[int] | None = None,
    tokens: int | None = None,
    announce: Callable[[str], object] = lambda stage: None,
    clock: Clock = time.perf_counter,
) -> Report:
    """Times `tokens` steps at each of `contexts`. Drafts need text, and so a `tokenizer`."""
    chip, weights, weight_bytes, tuning = surveyed
    mx.eval(model.parameters())  # the budget is what they leave
    contexts, tokens = checked_sizes(contexts, tokens, MemoryBudget.measure(model).context)
    announce("memory bandwidth")
    report = Report(verdicts.machine(), kernel_mode(), measure_bandwidth(clock), chip)
    if tuning is not None:
        report.races, report.skipped_races = tuning.trials, tuning.skipped
        report.kernels = [KernelTime(*each) for each in tuning.times]
    if (trials := int8.trials_in(tuning)) and not is_distributed():
        report.int8 = check_int8(model, trials, announce)
    draw, on_int8 = Draw(), _experts_on_int8(model)

    def text(length: int) -> list[int]:
        return draw.host.integers(0, model.config.vocab_size, length).tolist()

    def speed(watch: Stopwatch, context: int) -> MeasuredSpeed:
        mx.reset_peak_memory()
        first = watch.reply(prompt := text(context), tokens + 1)
        second = watch.reply(prompt + first.tokens + text(min(FOLLOW_UP, context)), 1)
        cached = model.config.keys_seen(context).total * model.model.norm.weight.itemsize
        return MeasuredSpeed(
            context,
            first.first_token,
            second.first_token,
            context / first.first_token,
            first.decode,
            context / estimate.prompt_seconds(model.config, weights, chip, context, on_int8),
            1 / estimate.token_seconds(model.config, weight_bytes, chip, context),
            weight_bytes + cached,
            (weight_bytes + cached) * first.decode / report.bandwidth,
            mx.get_peak_memory(),
            first.statistics.disk or None,
        )

    with stopwatch(model, NoText(), clock, drafts=False) as watch:
        announce("warming up")
        watch.reply(text(min(WARM_UP, contexts[0])), tokens + 1)
        for context in contexts:
            announce(f"context of {context:,}")
            report.speeds.append(speed(watch, context))
    if tokenizer is not None:
        announce("drafts")
        report.drafts = measure_drafts(model, tokenizer, 4 * tokens, clock)
    return report


def _experts_on_int8(model: Network) -> bool:
    won = sorted_experts.name in map(int8.op_of, int8.winners())
    return model.int8 and won and kernel_mode() == "auto"


def checked_sizes(
    contexts: Sequence[int] | None, tokens: int | None, room: int
) -> tuple[list[int], int]:
    """The contexts, in rising order, and the steps at each: those given, or the defaults."""
    on_gpu = mx.default_device() == mx.gpu
    if tokens is None:
        tokens = GPU_TOKENS if on_gpu else CPU_TOKENS
    if tokens < 1:
        raise InputError(f"--tokens must be at least 1, not {tokens}")
    longest = room - tokens - FOLLOW_UP - 2
    if contexts is None:
        usual = GPU_CONTEXTS if on_gpu else CPU_CONTEXTS
        contexts = [context for context in usual if context <= longest] or usual[:1]
    if min(contexts) < 1:
        raise InputError(f"a context must be at least 1 token, not {min(contexts):,}")
    if max(contexts) > longest:
        raise InputError(
            f"a context of {max(contexts):,} does not fit: with --tokens {tokens:,}, the model's "
            f"limit and memory (MLX_HYDS_MEMORY_GB) allow {max(longest, 0):,}"
        )
    return sorted(set(contexts)), tokens
