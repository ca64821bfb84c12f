"""`--fit`: the best plan that a given Mac can run."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx

from mlx_hyds.converter.plan import Plan
from mlx_hyds.converter.recipe import Recipe, load_recipe
from mlx_hyds.converter.source import Source
from mlx_hyds.errors import InputError
from mlx_hyds.mac import Mac
from mlx_hyds.models import budget
from mlx_hyds.offload.pool import WAVE
from mlx_hyds.settings import GIB

LADDER = ("lossless", "6bit", "5bit", "4bit", "3bit", "2.5bit", "2bit", "smallest")  # best first
# A streamed token waits for its experts, so none has more bits than it takes to be nearly exact.
STREAMED_LADDER = ("lossless", "4bit", "smallest")
MAX_STREAMED_BITS = 4


def plan_to_fit(source: Source, mac: Mac, dtype: mx.Dtype, context: int | None = None) -> Plan:
    """The best model that `mac` can hold, or else the best that it can stream from its SSD.

    Without a `context`, room is left for a long one if that is cheap, and the context also gets
    whatever memory the weights leave.
    """
    start = Plan(source, load_recipe(LADDER[0]), dtype, context or budget.SHORT_CONTEXT, mac)
    room = budget.usable_bytes(mac.max_limit)
    best = _best_resident(start, room)
    if best is None and source.drafter:
        start = replace(start, recipe=replace(start.recipe, drafter=False))
        best = _best_resident(start, room)
    if best is None:
        return _best_streamed(start, mac, context)
    if context is not None:
        return best
    long = _best_resident(replace(start, context=budget.LONG_CONTEXT), room)
    if long and long.total_bytes >= (1 - budget.LONG_CONTEXT_COST) * best.total_bytes:
        best = long
    return with_spare_memory_as_context(best, mac)


def with_spare_memory_as_context(plan: Plan, mac: Mac) -> Plan:
    """The plan with the longest context that fits, under the present limit if it is long enough."""
    if plan.streams(mac.max_limit):
        return _streamed(replace(plan, mac=mac), mac.max_limit)
    spare = budget.usable_bytes(min(mac.limit, mac.max_limit)) - plan.fixed_bytes
    wanted = min(budget.LONG_CONTEXT, plan.source.config.max_position_embeddings)
    if plan.cache_size.max_tokens(spare) < wanted:
        spare = budget.usable_bytes(mac.max_limit) - plan.fixed_bytes
    return replace(plan, context=plan.cache_size.max_tokens(spare), mac=mac)


def similar_plans(plan: Plan, mac: Mac) -> Iterator[Plan]:
    """What `--fit` may have chosen for `mac` under a slightly different budget."""
    least = 0.9 * plan.total_bytes
    for drafter in (True, False):
        start = replace(plan, recipe=replace(plan.recipe, drafter=drafter))
        rungs = list(_rungs(start, LADDER))
        for better, rung in itertools.pairwise([rungs[0], *rungs]):
            if better.total_bytes >= least and rung.total_bytes <= mac.max_limit:
                counts = range(plan.source.config.num_hidden_layers + 1)
                mixes = (_mixed(rung, better.recipe, count) for count in counts)
                yield from (mix for mix in mixes if least <= mix.total_bytes <= mac.max_limit)


def _rungs(start: Plan, names: tuple[str, ...]) -> Iterator[Plan]:
    for name in names:
        yield replace(start, recipe=replace(load_recipe(name), drafter=start.recipe.drafter))


def _mixed(plan: Plan, better: Recipe, layers: int) -> Plan:
    return replace(plan, recipe=plan.recipe.with_last_layers(layers, better))


def _best_resident(start: Plan, room: int) -> Plan | None:
    """The best recipe that fits in `room`, with as many layers of the next better as fit too.

    The last layers go first: of the published low-bit mixes, those that favour them do best.
    """
    better = None
    for plan in _rungs(start, LADDER):
        if plan.needed_bytes <= room:
            return plan if better is None else _filled(plan, better, room)
        better = plan.recipe
    return None


def _filled(plan: Plan, better: Recipe, room: int) -> Plan:
    counts = range(1, plan.source.config.num_hidden_layers + 1)
    count = bisect.bisect_right(counts, room, key=lambda n: _mixed(plan, better, n).needed_bytes)
    mixed = _mixed(plan, better, count)
    return plan if mixed.formats == plan.formats else mixed


def _streamed(plan: Plan, limit: int) -> Plan:
    context = budget.streaming_context(plan.source.config, budget.usable_bytes(limit))
    return replace(plan, context=context, streaming_limit=limit)


def _best_streamed(start: Plan, mac: Mac, context: int | None) -> Plan:
    """The best recipe that leaves a pool of two waves of experts, under the lower limit if it can.

    It has no drafter: a rejected draft would read its experts from the disk for nothing.
    """
    experts = start.source.config.n_routed_experts
    for plan in _rungs(start, STREAMED_LADDER):
        routed = [name for name in plan.formats if budget.is_routed(name)]
        if any(not 0 < plan.formats[name].bits <= MAX_STREAMED_BITS for name in routed):
            continue
        one_expert = 3 * max((plan.sizes[name] for name in routed), default=0) // experts
        for limit in (min(mac.limit, mac.max_limit), mac.max_limit):
            streamed = _streamed(plan, limit)
            roomy = streamed.pool_bytes(limit) >= 2 * WAVE * one_expert
            if roomy and streamed.streams(limit) and streamed.context >= (context or 0):
                return streamed
    least = replace(plan, context=budget.SHORT_CONTEXT).needed_bytes - plan.expert_bytes
    room = budget.usable_bytes(mac.max_limit)
    raise InputError(
        f"nothing fits {mac.ram / GIB:.3g} GB"
        + (f" with {context:,} tokens of context" if context else "")
        + f": MLX may use {room / GIB:.1f} GiB, the smallest recipe needs "
        f"{plan.needed_bytes / GIB:.1f} GiB, and with its experts on the SSD it needs over "
        f"{least / GIB:.1f} GiB for {budget.SHORT_CONTEXT:,} tokens"
    )
