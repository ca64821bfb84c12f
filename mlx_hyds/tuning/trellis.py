"""Whether trellis experts run well on this Mac: checked before a conversion, and again at load."""

import math
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_hyds import settings
from mlx_hyds.checkpoint import trellis
from mlx_hyds.checkpoint.formats import Affine, Format, Shape, Trellis
from mlx_hyds.errors import InputError
from mlx_hyds.layers.moe import MoE
from mlx_hyds.models import Config, budget
from mlx_hyds.models.network import Network
from mlx_hyds.models.parameters import in_drafter
from mlx_hyds.ops.experts import mix_experts, rows_on_kernels
from mlx_hyds.ops.runtime.dispatch import KernelWarning, Op, kernel_mode, lazily_plain
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.linears import MAX_ROWS, Layout, MlpLayout
from mlx_hyds.ops.sorted_experts import sorted_experts
from mlx_hyds.ops.trellis_search import trellis_search
from mlx_hyds.tuning import estimate
from mlx_hyds.tuning.chip import M3_ULTRA, this_chip
from mlx_hyds.tuning.jobs import Job
from mlx_hyds.tuning.timer import ROUNDS, Clock, Timer

MAX_SLOWDOWN = 1.3  # of a whole token, against affine experts of as many bits
LIMIT = 10.0  # of the SwiGLU; its value does not bear on the time


class TrellisCheck(NamedTuple):
    problem: str | None = None  # why affine experts should be used instead
    slowdown: float | None = None  # None where nothing was timed


def check_trellis(
    config: Config, parameters: Mapping[str, tuple[Shape, Format]], clock: Clock = time.perf_counter
) -> TrellisCheck:
    """Checks the kernels and the search that a model's trellis experts need, and times decoding.

    `parameters` are each one's shape and format, by name. One layer's experts are timed beside
    affine ones, and the rest of a token is estimated. A machine without Metal converts for another
    one, so it checks nothing.
    """
    weights, others = Counter[tuple[mx.Dtype, int]](), {}
    for name, (shape, form) in parameters.items():
        if not isinstance(form, Trellis):
            others[name] = form.nbytes(shape)
        elif not in_drafter(name):
            weights[form.dtype, form.bits] += math.prod(shape[1:])  # of one expert
    if not weights or not mx.metal.is_available():
        return TrellisCheck()
    if kernel_mode() == "off":
        return TrellisCheck("Metal kernels are turned off, and trellis experts crawl without them")

    other_bytes = budget.bytes_per_token(config, others)
    ours = affine = estimate.token_seconds(config, other_bytes, this_chip() or M3_ULTRA)
    for (dtype, bits), count in weights.items():
        routed = _random_experts(config, Trellis.sized(dtype, bits, None))
        if failure := next(_failures(config, routed, dtype, bits), None):
            return TrellisCheck(failure)
        layers = count / (3 * config.hidden_size * config.moe_intermediate_size)
        ours += layers * _seconds(config, routed, dtype, clock)
        routed = _random_experts(config, Affine.sized(dtype, bits, None))
        affine += layers * _seconds(config, routed, dtype, clock)
    if (slowdown := ours / affine) < MAX_SLOWDOWN:
        return TrellisCheck(None, slowdown)
    return TrellisCheck(f"trellis experts decode {slowdown:.1f} times slower on this Mac", slowdown)


def _random_experts(config: Config, form: Format) -> nn.Module:
    """As many as a token chooses. The timer gives each call its own copy."""
    dims, hidden = config.hidden_size, config.moe_intermediate_size

    def layout(rows: int, width: int) -> Layout:
        return Layout(form.for_width(width) or form, (rows, width))

    mlp = MlpLayout(layout(hidden, dims), layout(hidden, dims), layout(dims, hidden), LIMIT)
    return mlp.example(Draw(), config.num_experts_per_tok)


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


def _seconds(config: Config, routed: nn.Module, dtype: mx.Dtype, clock: Clock) -> float:
    """For one token in one layer."""
    x, chosen = Draw().normal([1, 1, config.hidden_size], dtype), config.num_experts_per_tok
    call = Example(x, mx.arange(chosen).reshape(1, 1, -1), mx.ones((1, 1, chosen)), routed, None)
    mx.eval(call.args)
    timer = Timer(Job(mix_experts, (), 1, [call]), clock)
    return min(timer.seconds(mix_experts) for _ in range(ROUNDS))


def warn_if_crawling(network: Network) -> None:
    """Warns, with a remedy, if no kernel runs the trellis experts of a model.

    Any other op's definition is a few times slower than its kernel. Theirs is far slower.
    """
    if not mx.metal.is_available() or lazily_plain():
        return
    config, dtype = network.config, network.model.norm.weight.dtype
    # Any kernel that takes one token can take a prompt too.
    x = mx.zeros((1, 1, config.hidden_size), dtype)
    experts = mx.zeros((1, 1, config.num_experts_per_tok), mx.int32)
    modules = (module for layer in network.model.layers for module in layer.modules())
    if any(
        isinstance(moe, MoE)
        and not moe.switch_mlp.portable
        and not rows_on_kernels(x, experts, experts * 1.0, moe.switch_mlp, moe.shared_experts)
        for moe in modules
    ):
        warnings.warn(
            "this model will crawl, because no Metal kernel runs its trellis experts and plain MLX "
            f"must decode them at every step. {_remedy()}",
            KernelWarning,
            stacklevel=2,
        )


def _remedy() -> str:
    affine = "convert the model again with --fit, which then gives it affine experts"
    if settings.kernel_mode() == "off":
        return f"Unset MLX_HYDS_KERNELS, or keep it and {affine}"
    if mix_experts.checker.undecided() or sorted_experts.checker.undecided():
        return "The kernels could not be checked this time: load the model again"
    return f"Run `mlx_hyds doctor`, and if the kernels fail there too, {affine}"
