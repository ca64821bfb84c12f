"""What runs on which Mac, by the converter's own plans and the loader's own budget."""

from devtools.releases import sparse_release
from mlx_hyds.converter import report
from mlx_hyds.converter.plan.classes import CLASSES
from mlx_hyds.converter.plan.fit import plans_to_fit
from mlx_hyds.converter.plan.ladder import ladder
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.source import open_source
from mlx_hyds.errors import InputError
from mlx_hyds.mac import Mac
from mlx_hyds.models import budget
from mlx_hyds.parallel.pipeline import divide_layers, layer_bytes

MODELS = {"Flash (0731)": "flash-0731", "Hy4": "hy4-fp8", "Pro (0813)": "pro-0813"}
SIZES = (24, 32, 48, 64, 96, 128, 192, 256, 512)


def on_one_mac(source, mac):
    try:
        plans = plans_to_fit(source, mac, source.dtype)
    except InputError:
        return "no"
    return "; ".join(f"{plan.preferences[0]}: {in_brief(plan)}" for plan in plans)


def in_brief(plan):
    text = f"`{plan.recipe.name}`, {plan.mean_bits(*CLASSES['experts']):.1f} bits, "
    text += f"{plan.total_bytes / 1e9:.0f} GB, {plan.context // 1024}K"
    text += ", sudo" if report.needs_sudo(plan, plan.mac) else ""
    if plan.streaming_limit:
        return f"SSD: {text}, {plan.share_held(plan.streaming_limit):.0%} held"
    return f"**{text}**" + ("" if plan.drafter else ", no drafter")


def in_a_pipeline(source, mac, macs):
    for recipe in ladder(source, portable=False):
        plan = Plan(source, recipe, source.dtype)
        sizes = layer_bytes(source.config, plan.sizes)
        stages = divide_layers(source.config, [1] * macs, sizes)
        elsewhere = plan.total_bytes - max(sum(sizes[n] for n in stage) for stage in stages)
        if plan.needed_bytes - elsewhere <= budget.usable_bytes(mac.max_limit):
            return f"`{recipe.name}`, {plan.total_bytes / 1e9:.0f} GB"
    return "no"


def run(scratch):
    sources = [open_source(sparse_release(scratch / name, name)) for name in MODELS.values()]
    for macs in (1, 2, 4):
        print(f"\n| {macs} x | {' | '.join(MODELS)} |\n|---|---|---|---|")
        for gib in SIZES:
            mac = Mac.with_memory(gib)
            cells = [
                on_one_mac(source, mac) if macs == 1 else in_a_pipeline(source, mac, macs)
                for source in sources
            ]
            print(f"| {gib} GB | {' | '.join(cells)} |")
