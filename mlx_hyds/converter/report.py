"""A plan in words, for the terminal and for the model card."""

import math
from collections import defaultdict

from rich.filesize import decimal

from mlx_hyds import settings
from mlx_hyds.checkpoint.hub import HubFiles
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.converter.calibration.calibrate import Calibration
from mlx_hyds.converter.classes import class_of
from mlx_hyds.converter.plan import Plan, smallest_plan
from mlx_hyds.models import budget
from mlx_hyds.settings import GIB

# Assumed speeds, per second, for the estimate of time. The progress bar measures the real one.
DISK_BYTES = 1e9
NETWORK_BYTES = 100e6
QUANTIZED_WEIGHTS = 1e9


def format_table(plan: Plan) -> list[list[str]]:
    """A heading, a row for each class of tensor and pair of formats, and the total."""
    groups: dict[tuple[str, ...], list[Weight]] = defaultdict(list)
    for name, weight in plan.source.weights.items():
        formats = str(weight.stored_format), str(plan.formats[name])
        numbers = "unchanged" if plan.is_exact(weight) else "rounded"
        groups[class_of(weight), *formats, numbers].append(weight)

    def sizes(weights: list[Weight]) -> list[str]:
        return [decimal(sum(map(size, weights))) for size in (plan.nbytes, plan.bytes_per_token)]

    largest_first = sorted(groups.items(), key=lambda group: -sum(map(plan.nbytes, group[1])))
    return [
        ["Tensors", "Source", "Output", "Numbers", "Size", "Read per token"],
        *([*key, *sizes(weights)] for key, weights in largest_first),
        ["total", "", "", "", *sizes(list(plan.source.weights.values()))],
    ]


def caveats(plan: Plan) -> list[str]:
    notes = []
    if plan.fewest_bits == 2:
        notes.append(
            "Some matrices have 2 bits, and nobody has measured what that does to this model's "
            "quality. `mlx_hyds compare` measures it."
        )
    if not {"tokenizer.json", "tokenizer.model"} & {*plan.source.checkpoint.files.listing()}:
        notes.append("The source has no tokenizer, and mlx-lm needs one in the output's folder.")
    return notes


def describe(
    plan: Plan, disk_bytes: int, fit: float | None, calibration: Calibration | None
) -> str:
    source, table = plan.source, format_table(plan)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        f"Source  {source.checkpoint.files.name}: {source.config.model_type}, "
        f"{source.config.num_hidden_layers} layers, drafter {source.drafter or 'absent'}, "
        f"{len(source.checkpoint.tensors):,} tensors, {decimal(_source_bytes(plan))}",
        f"Recipe  {plan.recipe.name}: {plan.recipe.description}",
        *([f"Scales  calibrated with {calibration}"] if calibration else []),
        "",
    ]
    for row in table:
        cells = (f"{cell:{'<<<<>>'[i]}{widths[i]}}" for i, cell in enumerate(row))
        lines.append("  ".join(cells))
    time = _time(plan, passes=2 if calibration and not calibration.saved else 1)
    lines += ["", f"Disk    {decimal(disk_bytes)}", f"Time    {time}", *_memory(plan, fit)]
    return "\n".join([*lines, *(f"Note    {note}" for note in caveats(plan))])


def _source_bytes(plan: Plan) -> int:
    return sum(tensor.nbytes for tensor in plan.source.checkpoint.tensors.values())


def _time(plan: Plan, passes: int) -> str:
    checkpoint, files = plan.source.checkpoint, plan.source.checkpoint.files
    seconds = (_source_bytes(plan) + plan.total_bytes) / DISK_BYTES
    assumed = f"a disk of {decimal(int(DISK_BYTES))}/s"
    if isinstance(files, HubFiles):
        remote = sum(files.size(shard) for shard in checkpoint.shards if not files.cached(shard))
        seconds = max(seconds, remote / NETWORK_BYTES)
        assumed += f" and {decimal(remote)} to download at {decimal(int(NETWORK_BYTES))}/s"
    quantized = filter(plan.quantizes, plan.source.weights.values())
    seconds = max(seconds, sum(math.prod(w.shape) for w in quantized) / QUANTIZED_WEIGHTS)
    minutes = math.ceil(passes * seconds / 60)
    if passes > 1:
        assumed += ", read twice; the arithmetic of calibration comes on top"
    return f"about {f'{minutes} min' if minutes < 120 else f'{minutes / 60:.1f} h'}, with {assumed}"


def _memory(plan: Plan, fit: float | None) -> list[str]:
    needed = plan.needed_bytes
    mac = budget.smallest_mac(needed)
    lines = [
        f"Memory  {needed / GIB:.1f} GiB with {plan.context:,} tokens of context",
        f"Mac     {mac} GB or more" if mac else "Mac     no single Mac holds it",
    ]
    if (gib := fit or mac) and needed > budget.default_working_set(int(gib * GIB)):
        command = budget.wired_limit_command(needed)
        lines.append(f"        with {gib:g} GB, first run: {command}")
    if fit is None and needed > (limit := settings.memory_limit()):
        lines.append(
            f"        This machine allows {limit / GIB:.1f} GiB, so it would read experts from the "
            f"SSD. {_suggest_fit(plan)}"
        )
    return lines


def _suggest_fit(plan: Plan) -> str:
    least, ram = smallest_plan(plan).needed_bytes, settings.installed_memory()
    if least <= budget.largest_working_set(ram):
        return f"To avoid that, use --fit {ram / GIB:.0f}."
    if mac := budget.smallest_mac(least):
        return f"No recipe fits it; the smallest Mac that one fits is --fit {mac}."
    return "No recipe fits any single Mac."
