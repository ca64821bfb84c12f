"""What `--model flash` makes on each Mac, and its projected speed, for the README."""

from benchmarks.cost_model.chips import M3_ULTRA, M4_MAX, M5_MAX, M5_PRO, M5_ULTRA, KnownChip
from benchmarks.cost_model.projection import Projection
from benchmarks.cost_model.workload import Workload
from mlx_hyds.converter.plan.classes import CLASSES
from mlx_hyds.converter.plan.fit import plan_to_fit
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.source import open_source
from mlx_hyds.mac import Mac
from mlx_hyds.tuning.estimate import streaming_seconds

from .checkpoints import RealSize
from .published import decoding_ratios
from .tables import README, publish

MACS = [(M5_PRO, 64), (M4_MAX, 128), (M5_MAX, 128), (M3_ULTRA, 256), (M5_ULTRA, 256)]


def report(real: RealSize) -> None:
    source, ratios = open_source(real.release("Flash-0731")), decoding_ratios()
    rows = [["Mac", "`--model flash` makes", "Token by token", "In chat"]]
    for chip, gib in MACS:
        plan = plan_to_fit(source, Mac.with_memory(gib), source.dtype)
        cells = [f"{n * min(ratios):.0f} to {n * max(ratios):.0f}" for n in _speeds(plan, chip)]
        rows.append([f"{chip.name}, {gib} GB", _in_words(plan), *cells])
    publish("macs", rows, text_columns=2, page=README)


def _speeds(plan: Plan, chip: KnownChip) -> tuple[float, float]:
    """Tokens a second without drafts, and in chat. A model that streams has no drafts."""
    projection = Projection(Workload.of_plan(plan), chip)
    if plan.streaming_limit is None:
        return projection.decode().tokens_per_second, projection.chat().tokens_per_second
    read, held = plan.expert_bytes_per_token, plan.share_held(plan.streaming_limit)
    speed = 1 / (
        projection.decode().costs.total + streaming_seconds(plan.source.config, read, held)
    )
    return speed, speed


def _in_words(plan: Plan) -> str:
    bits = f"{plan.mean_bits(*CLASSES['experts']):.2g} bits"
    text = f"{bits if plan.recipe.rules else 'as released'}, {plan.total_bytes / 1e9:.0f} GB"
    return text + (", read from the SSD" if plan.streaming_limit else "")
