"""What trellis experts cost on this Mac, found out before a conversion spends hours on them."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds.checkpoint import trellis
from mlx_hyds.errors import InputError
from mlx_hyds.models import Config
from mlx_hyds.ops.experts import mix_experts
from mlx_hyds.ops.runtime.dispatch import KernelWarning, Op, kernel_mode
from mlx_hyds.ops.runtime.linears import MAX_ROWS, Layout, MlpLayout
from mlx_hyds.ops.runtime.matrix import MatrixFormat
from mlx_hyds.ops.runtime.samples import Draw
from mlx_hyds.ops.sorted_experts import sorted_experts
from mlx_hyds.ops.trellis_search import trellis_search
from mlx_hyds.speed.costs import ISSUE_SHARE
from mlx_hyds.speed.profile import counted
from mlx_hyds.speed.projection import Projection
from mlx_hyds.speed.workload import Workload
from mlx_hyds.tuning.chip import M3_ULTRA, Chip, this_chip

MAX_SLOWDOWN = 1.3  # of a whole token, against affine experts of as many bits
TIMED_BYTES = 2**28  # of experts: more than any Mac's caches hold
CALLS, LAPS = 16, 5
SEARCH_BYTES = 13  # moved for each weight: its target twice, its level and its symbol
LIMIT = 10.0


class TrellisCheck(NamedTuple):
    objection: str | None = None  # why affine experts should be used instead
    slowdown: float | None = None  # None where nothing was timed


def check_trellis(
    workload: Workload, clock: Callable[[], float] = time.perf_counter
) -> TrellisCheck:
    """Checks the kernels and the search that a model's trellis experts need, and times decoding.

    One layer's experts are timed beside affine ones, and the rest of a token is projected.
    A machine without Metal converts for another one, so it has nothing to object to.
    """
    config, parts = workload.config, [x for x in workload.trunk if x.format.mode == "trellis"]
    if not parts or not mx.metal.is_available():
        return TrellisCheck()
    if kernel_mode() == "off":
        return TrellisCheck("Metal kernels are turned off, and trellis experts crawl without them")
    dtype, weights = parts[0].format.dtype, Counter[int]()
    for part in parts:
        weights[part.format.bits] += part.weights

    projection = Projection(workload, this_chip() or M3_ULTRA)
    ours = theirs = projection.decode().costs.total - projection.passes.products(parts, 1).total
    for bits, count in weights.items():
        routed = _random_experts(config, "trellis", dtype, bits)
        if failure := next(_failures(config, routed, dtype, bits), None):
            return TrellisCheck(failure)
        layers = count / (3 * config.hidden_size * config.moe_intermediate_size)
        ours += layers * _seconds(config, routed, dtype, clock)
        routed = _random_experts(config, "affine", dtype, bits)
        theirs += layers * _seconds(config, routed, dtype, clock)
    if (slowdown := ours / theirs) < MAX_SLOWDOWN:
        return TrellisCheck(None, slowdown)
    return TrellisCheck(f"trellis experts decode {slowdown:.1f} times slower on this Mac", slowdown)


def search_seconds(weights: int, bits: int, chip: Chip) -> float:
    """The projected time to search that many weights once, without their error feedback."""
    arithmetic = counted()["trellis_search"][str(bits)] / (ISSUE_SHARE * chip.lane_operations)
    return weights * max(arithmetic, SEARCH_BYTES / chip.bandwidth)


def _random_experts(config: Config, mode: str, dtype: mx.Dtype, bits: int) -> nn.Module:
    dims, hidden = config.hidden_size, config.moe_intermediate_size

    def layout(rows: int, width: int) -> Layout:
        group = trellis.group_for(width)
        form = MatrixFormat(mode, dtype, bits, group if mode == "trellis" else min(group, 64))
        return Layout(form, (rows, width))

    count = max(8 * TIMED_BYTES // (3 * dims * hidden * bits), config.num_experts_per_tok)
    mlp = MlpLayout(layout(hidden, dims), layout(hidden, dims), layout(dims, hidden), LIMIT)
    return mlp.sample(Draw(), min(count, config.n_routed_experts))


def _failures(config: Config, routed: nn.Module, dtype: mx.Dtype, bits: int) -> Iterator[str]:
    """Of the kernels for decoding, verifying, prefill and the search.

    A check that came to no verdict raises, since a passing trouble must not decide the format.
    """

    def step(*rows: int) -> tuple[Any, ...]:
        choices = mx.zeros((*rows, config.num_experts_per_tok), mx.int32)
        return mx.zeros((*rows, config.hidden_size), dtype), choices, choices * 1.0, routed, None

    calls: list[tuple[Op, tuple]] = [(mix_experts, step(1, rows)) for rows in (1, 4, 8)]
    calls.append((sorted_experts, step(MAX_ROWS + 1)))
    for run in {trellis.run_for(linear.group_size) for linear in routed.children().values()}:
        calls.append((trellis_search, (mx.zeros((1, 1, run)), mx.ones((1, run)), bits)))
    for op, arguments in calls:
        with warnings.catch_warnings(action="ignore", category=KernelWarning):
            key = op.key(*arguments)
            passed = key is not None and op.choose(key, kernel_mode())
        if not passed and key is not None and (doubt := op.doubt(key)):
            raise InputError(
                f"the trellis kernels could not be checked ({doubt}): try again, or set "
                "MLX_HYDS_KERNELS=off to convert with affine experts"
            )
        if not passed:
            yield f"the {bits}-bit trellis kernel of {op.name} fails its self-check on this Mac"


def _seconds(
    config: Config, routed: nn.Module, dtype: mx.Dtype, clock: Callable[[], float]
) -> float:
    """For one token in one layer: the best lap of calls that each wait for the one before."""
    draw, shape = Draw(), (1, 1, config.num_experts_per_tok)
    count, weights = len(routed.gate_proj.weight), mx.ones(shape)
    choices = [(call * shape[-1] + mx.arange(shape[-1])) % count for call in range(CALLS)]
    mx.eval(routed.parameters(), choices)

    def lap() -> float:
        x = draw.normal([1, 1, config.hidden_size], dtype)
        for experts in choices:
            x = mix_experts(x, experts.reshape(shape), weights, routed, None)
        began = clock()
        mx.eval(x)
        return (clock() - began) / CALLS

    return min(lap() for _ in range(LAPS))
