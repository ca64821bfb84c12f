"""What runs on which Mac, by the converter's own plans and the loader's own budget."""

import contextlib

from devtools.releases import sparse_release
from mlx_hyds.converter.plan import LADDER, Plan
from mlx_hyds.converter.recipe import load_recipe
from mlx_hyds.converter.source import open_source
from mlx_hyds.models import budget
from mlx_hyds.offload.streaming import is_routed
from mlx_hyds.parallel.pipeline import divide_layers, layer_bytes
from mlx_hyds.settings import GIB

MODELS = {"Flash (0731)": "flash-0731", "Hy4": "hy4-fp8", "Pro (0813)": "pro-0813"}
SIZES = (32, 48, 64, 96, 128, 192, 256, 512)


def fullest_stage(plan, macs):
    config, weights = plan.source.config, plan.source.weights
    sizes = layer_bytes(config, {name: plan.nbytes(weight) for name, weight in weights.items()})
    return max(sum(sizes[n] for n in stage) for stage in divide_layers(config, [1] * macs, sizes))


def best_in_memory(plans, room, macs):
    for name, plan in plans.items():
        held = plan.total_bytes if macs == 1 else fullest_stage(plan, macs)
        if budget.needed_bytes(plan.source.config, held) <= room:
            return f"`{name}`, {plan.total_bytes / 1e9:.0f} GB"
    return None


def streamed(plans, room):
    for name, plan in plans.items():
        weights = plan.source.weights
        resident = sum(plan.nbytes(weights[key]) for key in weights if not is_routed(key))
        cache = room - resident - budget.streaming_reserve(plan.source.config, plan.total_bytes)
        if cache > GIB:
            return f"SSD: `{name}`, {cache / (plan.total_bytes - resident):.0%} of experts held"
    return "no"


def run(scratch):
    plans = {}
    for title, release in MODELS.items():
        source = open_source(sparse_release(scratch / release, release), None)
        with contextlib.closing(source.checkpoint):
            plans[title] = {name: Plan(source, load_recipe(name), source.dtype) for name in LADDER}
    for macs in (1, 2, 4):
        print(f"\n| {macs} x | {' | '.join(MODELS)} |\n|---|---|---|---|")
        for gib in SIZES:
            room = budget.largest_working_set(gib * GIB)
            cells = [
                best_in_memory(each, room, macs) or (streamed(each, room) if macs == 1 else "no")
                for each in plans.values()
            ]
            print(f"| {gib} GB | {' | '.join(cells)} |")
