"""`--fit`: the plans that a given Mac can run, one for each preference."""

from dataclasses import replace

import mlx.core as mx

from mlx_hyds.converter.plan.classes import CLASSES
from mlx_hyds.converter.plan.ladder import best_that_fits, ladder
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.plan.recipe import Recipe, load_recipe
from mlx_hyds.converter.source import Source
from mlx_hyds.errors import InputError
from mlx_hyds.mac import Mac
from mlx_hyds.models import budget
from mlx_hyds.models.parameters import is_routed
from mlx_hyds.offload.pool import WAVE
from mlx_hyds.settings import GIB

DEFAULT = "default"
PREFERENCES = (DEFAULT, "quality", "speed")
# For experts of fewer bits, what a raised limit buys is worth a `sudo` after each restart.
MIN_DEFAULT_BITS = 2.3
# A rejected draft reads its absent experts for nothing, so a drafter pays only if most are held.
MIN_HELD_FOR_DRAFTER = 0.8


def plans_to_fit(
    source: Source, mac: Mac, dtype: mx.Dtype, context: int | None = None, portable: bool = False
) -> list[Plan]:
    """The different models that `PREFERENCES` lead to on `mac`, the default first.

    Without a `context`, room is left for a long one if that is cheap, and the context also gets
    whatever memory the weights leave. A `portable` plan has only MLX's own formats.
    """
    rungs, lean_rungs = ladder(source, portable), ladder(source, portable, lean=True)
    least = context or budget.SHORT_CONTEXT
    start = Plan(source, rungs[0], dtype, least, mac, only_portable=portable)
    default = quality = _largest(start, rungs, mac, context)
    if quality.recipe.rules and quality.streaming_limit is None:  # the release itself does not fit
        modest = _without_sudo(start, lean_rungs, mac, context)
        default = modest or _largest(start, lean_rungs, mac, context)
    speed = _best_resident(start, [load_recipe("fast")], mac.max_limit) or default

    plans = dict(zip(PREFERENCES, (default, quality, speed), strict=True))
    distinct = dict.fromkeys(
        tuple(name for name, other in plans.items() if other.formats == plan.formats)
        for plan in plans.values()
    )
    named = (replace(plans[names[0]], preferences=names) for names in distinct)
    return [
        plan if context or plan.streaming_limit else with_spare_memory_as_context(plan, mac)
        for plan in named
    ]


def plan_to_fit(
    source: Source,
    mac: Mac,
    dtype: mx.Dtype,
    context: int | None = None,
    portable: bool = False,
    prefer: str = DEFAULT,
) -> Plan:
    plans = plans_to_fit(source, mac, dtype, context, portable)
    return next(plan for plan in plans if prefer in plan.preferences)


def with_spare_memory_as_context(plan: Plan, mac: Mac) -> Plan:
    """The plan with the longest context that fits, under the default limit if it is long enough."""
    if plan.streams(mac.max_limit):
        return _streamed(replace(plan, mac=mac), mac.max_limit)
    spare = budget.usable_bytes(mac.default_limit) - plan.fixed_bytes
    wanted = min(budget.LONG_CONTEXT, plan.source.config.max_position_embeddings)
    if plan.cache_size.max_tokens(spare) < wanted:
        spare = budget.usable_bytes(mac.max_limit) - plan.fixed_bytes
    return replace(plan, context=plan.cache_size.max_tokens(spare), mac=mac)


def _largest(start: Plan, rungs: list[Recipe], mac: Mac, context: int | None) -> Plan:
    """The best model that a raised limit holds, or else the smallest, to stream from the SSD."""
    best, smallest = _best_resident(start, rungs, mac.max_limit), _on(start, rungs[-1])
    if best is None and start.drafter:
        start = replace(start, recipe=replace(start.recipe, drafter=False))
        best = _best_resident(start, rungs, mac.max_limit)
    if best is None:
        streamed = _best_streamed(_on(start, rungs[-1]), mac, context)
        limit = streamed.streaming_limit
        assert limit is not None
        drafting = _streamed(smallest, limit)
        return drafting if drafting.share_held(limit) >= MIN_HELD_FOR_DRAFTER else streamed
    if context is not None:
        return best
    long = _best_resident(replace(start, context=budget.LONG_CONTEXT), rungs, mac.max_limit)
    if long and long.total_bytes >= (1 - budget.LONG_CONTEXT_COST) * best.total_bytes:
        return long
    return best


def _without_sudo(start: Plan, rungs: list[Recipe], mac: Mac, context: int | None) -> Plan | None:
    """The best model under the default limit, unless that costs the drafter, context or bits."""
    if mac.default_limit == mac.max_limit:  # there is nothing to spare the user
        return None
    start = replace(start, context=context or budget.LONG_CONTEXT)
    best = _best_resident(start, rungs, mac.default_limit)
    return best if best and best.mean_bits(*CLASSES["experts"]) >= MIN_DEFAULT_BITS else None


def _on(plan: Plan, recipe: Recipe) -> Plan:
    return replace(plan, recipe=replace(recipe, drafter=plan.recipe.drafter))


def _best_resident(start: Plan, rungs: list[Recipe], limit: int) -> Plan | None:
    """The best plan under a Metal limit. It names a mix of rungs only if that changes a format."""
    layers, room = start.source.config.num_hidden_layers, budget.usable_bytes(limit)
    found = best_that_fits(rungs, layers, lambda recipe: _on(start, recipe).needed_bytes <= room)
    if found is None:
        return None
    plan, mixed = (_on(start, recipe) for recipe in found)
    return plan if mixed.formats == plan.formats else mixed


def _streamed(plan: Plan, limit: int) -> Plan:
    context = budget.streaming_context(plan.source.config, budget.usable_bytes(limit))
    return replace(plan, context=context, streaming_limit=limit)


def _best_streamed(plan: Plan, mac: Mac, context: int | None) -> Plan:
    """The smallest `plan` with a pool of two waves of experts, under the lower limit if it can.

    A streamed token waits for its experts, so they are the smallest.
    """
    largest = max((size for name, size in plan.sizes.items() if is_routed(name)), default=0)
    one_expert = 3 * largest // plan.source.config.n_routed_experts
    for limit in (mac.default_limit, mac.max_limit):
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
