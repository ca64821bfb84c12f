"""A plan in words for the terminal and the model card, and in JSON for scripts."""

import math
from collections import defaultdict
from pathlib import Path

from rich.filesize import decimal

from mlx_hyds import settings
from mlx_hyds.checkpoint.hub import HubFiles
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.converter import timing
from mlx_hyds.converter.calibrate.calibrate import Calibration
from mlx_hyds.converter.licence import licence_in_words
from mlx_hyds.converter.plan.classes import class_of
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.mac import MAC_SIZES, MIB, Mac, wired_limit_command
from mlx_hyds.models import architecture_of, budget
from mlx_hyds.models.parameters import is_routed
from mlx_hyds.offload.disk_speed import disk_bandwidth
from mlx_hyds.settings import GIB
from mlx_hyds.tables import render_table
from mlx_hyds.tuning import estimate
from mlx_hyds.tuning.chip import M3_ULTRA, Chip, this_chip

JSON_VERSION = 1


def format_table(plan: Plan) -> list[list[str]]:
    """A heading, a row for each class of tensor and pair of formats, and the total."""
    groups: dict[tuple[str, ...], list[Weight]] = defaultdict(list)
    for name, weight in plan.weights.items():
        formats = str(weight.stored), str(plan.formats[name])
        numbers = "unchanged" if plan.is_exact(weight) else "rounded"
        groups[class_of(weight), *formats, numbers].append(weight)

    def sizes(weights: list[Weight]) -> list[str]:
        return [decimal(sum(map(size, weights))) for size in (plan.nbytes, plan.bytes_per_token)]

    largest_first = sorted(groups.items(), key=lambda group: -sum(map(plan.nbytes, group[1])))
    return [
        ["Tensors", "Source", "Output", "Numbers", "Size", "Read per token"],
        *([*key, *sizes(weights)] for key, weights in largest_first),
        ["total", "", "", "", *sizes(list(plan.weights.values()))],
    ]


def caveats(plan: Plan) -> list[str]:
    notes = list(filter(None, [architecture_of(plan.source.config).caveat, _rounded_fp8(plan)]))
    if not plan.portable:
        notes.append(
            "Only mlx_hyds reads trellis experts. `mlx_hyds convert --portable` keeps to the "
            "standard MLX formats."
        )
    if plan.fewest_bits == 2:
        notes.append(
            "Some matrices have 2 bits, and nobody has measured what that does to this model's "
            "quality. `mlx_hyds compare` measures it."
        )
    if not {"tokenizer.json", "tokenizer.model"} & {*plan.source.checkpoint.files.listing()}:
        notes.append("The source has no tokenizer, and mlx-lm needs one in the output's folder.")
    return notes


def _rounded_fp8(plan: Plan) -> str | None:
    """Names the FP8 matrices that even the lossless recipe must round."""
    modules = {
        "routed experts" if is_routed(name) else name.split(".")[-2]
        for name, weight in plan.weights.items()
        if weight.stored.multiplied_out and not plan.is_exact(weight)
    }
    if not modules:
        return None
    return (
        f"Not bit for bit: {', '.join(sorted(modules))}. Their FP8 has block scales that are not "
        "powers of two, which no quantized MLX format holds. They are read exactly, and rounded "
        "once to the output's format."
    )


def summary(
    plan: Plan, disk_bytes: int, calibration: Calibration | None, left: Plan | None = None
) -> dict:
    """What `--dry-run --json` prints. The arguments are as for `describe`."""
    mac, times = plan.mac or Mac.this(), timing.times(left or plan, calibration, chip_of(plan))
    return {
        "version": JSON_VERSION,
        "source": plan.source.checkpoint.files.name,
        "licence": licence_in_words(plan.source),
        "recipe": plan.recipe.name,
        "drafter": plan.drafter,
        "weight_bytes": plan.total_bytes,
        "bytes_per_token": budget.bytes_per_token(plan.source.config, plan.sizes),
        "needed_bytes": plan.needed_bytes,
        "context": plan.context,
        "wired_limit_mb": math.ceil(wired_limit(plan) / MIB),
        "streams": plan.streams(mac.max_limit),
        "portable": plan.portable,
        "download_bytes": timing.download_bytes(left or plan),
        "disk_bytes": disk_bytes,
        "seconds": math.ceil(times.total),
        "search_seconds": math.ceil(times.search),
        "notes": notes_on(plan, calibration),
    }


def describe(
    plan: Plan,
    disk_bytes: int,
    calibration: Calibration | None,
    left: Plan | None = None,
    folder: Path | None = None,
) -> str:
    """The plan as text. If it resumes, download and time are those of the part that is `left`.

    If its experts stream, the disk of the output's `folder` is measured.
    """
    source = plan.source
    drafter = plan.drafter or ("left out" if source.drafter else "absent")
    tensors = source.checkpoint.tensors.values()
    download = timing.download_bytes(left or plan)
    above = {
        "Source": f"{source.checkpoint.files.name}: {source.config.model_type}, "
        f"{source.config.num_hidden_layers} layers, drafter {drafter}, "
        f"{len(tensors):,} tensors, {decimal(sum(tensor.nbytes for tensor in tensors))}",
        "Licence": licence_in_words(source),
        "Recipe": f"{plan.recipe.name}: {plan.recipe.description}",
        "Codes": calibration and f"calibrated with {calibration}",
    }
    below = {
        "Resuming": left and f"{1 - left.total_bytes / plan.total_bytes:.0%} is done already",
        "Download": download and decimal(download),
        "Disk": decimal(disk_bytes),
        "Time": _time(left or plan, calibration),
        "Memory": f"{plan.needed_bytes / GIB:.1f} GiB with {plan.context:,} tokens of context",
        "Speed": _speed(plan, folder),
        "Mac": _mac(plan),
        "Note": "\n".join(notes_on(plan, calibration)),
    }
    table = render_table(format_table(plan), text_columns=4)
    return "\n\n".join([_labelled(above), table, _labelled(below)])


def notes_on(plan: Plan, calibration: Calibration | None) -> list[str]:
    return [*plan.notes, *caveats(plan), *(calibration.caveats if calibration else ())]


def wired_limit(plan: Plan) -> int:
    """The working set that the plan needs. If the one that its Mac starts with will do, that."""
    needed, mac = plan.needed_bytes, plan.mac
    if mac is None:
        return budget.limit_for(needed)
    if not needs_sudo(plan, mac):
        return mac.default_limit
    return min(budget.limit_for(needed), mac.max_limit)


def needs_sudo(plan: Plan, mac: Mac) -> bool:
    """Whether Metal's limit has to be raised after each restart."""
    return plan.needed_bytes > budget.usable_bytes(mac.default_limit)


def streaming_cost(plan: Plan, limit: int, folder: Path | None) -> str:
    """What it costs to stream this plan's experts under a working set of `limit`."""
    return (
        f"{plan.share_held(limit):.0%} of the experts stay in memory and the rest are read from "
        f"the SSD, for an estimated {speed_range(plan, limit, folder)} tokens/s on an "
        f"{chip_of(plan).name} instead of {speed_range(plan, None)}"
    )


def chip_of(plan: Plan) -> Chip:
    """This Mac's, or an M3 Ultra if the plan is not for this Mac."""
    return (this_chip() if _for_this_mac(plan) else None) or M3_ULTRA


def _for_this_mac(plan: Plan) -> bool:
    return plan.mac is None or plan.mac.ram == settings.installed_memory()


def _disk_of(plan: Plan, folder: Path | None) -> tuple[float, str]:
    """The bytes a second of the disk that the plan's experts stream from, and how that is known."""
    if folder and _for_this_mac(plan) and (measured := disk_bandwidth(folder)):
        return measured, "measured"
    return estimate.SSD_BANDWIDTH, "assumed"


def speed_range(plan: Plan, streaming_limit: int | None, folder: Path | None = None) -> str:
    """Tokens a second without drafts: from memory, or with the experts streamed under a limit."""
    config = plan.source.config
    read = budget.bytes_per_token(config, plan.sizes)
    seconds = estimate.token_seconds(config, read, chip_of(plan))
    if streaming_limit is not None:
        read, held = plan.expert_bytes_per_token, plan.share_held(streaming_limit)
        seconds += estimate.streaming_seconds(config, read, held, _disk_of(plan, folder)[0])
    return estimate.speed_range(seconds)


def streamed_prefill(plan: Plan, limit: int, folder: Path | None) -> str:
    """The speed of a long prompt with the experts streamed under a limit, and the disk's."""
    config, tokens, (disk, how) = plan.source.config, estimate.CONTEXT, _disk_of(plan, folder)
    counts = {name: math.prod(weight.shape) for name, weight in plan.weights.items()}
    weights = budget.bytes_per_token(config, counts)  # as if each had a byte
    int8 = _expects_int8(plan)
    computing = estimate.prompt_seconds(config, weights, chip_of(plan), tokens, int8)
    absent = plan.expert_bytes * (1 - plan.share_held(limit))
    seconds = estimate.streamed_prompt_seconds(computing, absent, disk)
    return (
        f"Long prompts run at an estimated {estimate.speed_range(seconds / tokens)} tokens/s, "
        f"with a disk {how} to read {decimal(int(disk))}/s"
        + (", if int8 products pass their checks" if int8 else "")
    )


def _expects_int8(plan: Plan) -> bool:
    """Whether the experts can run on int8 products. If they will is known only after tuning."""
    readable = all(form.int8_group for name, form in plan.formats.items() if is_routed(name))
    return plan.allows_int8 and readable and chip_of(plan).tensor_units and plan.dtype.size == 2


def _speed(plan: Plan, folder: Path | None) -> str:
    if (limit := plan.streaming_limit) is not None:
        return f"{streaming_cost(plan, limit, folder)}\n{streamed_prefill(plan, limit, folder)}"
    speeds = speed_range(plan, None)
    return f"an estimated {speeds} tokens/s on an {chip_of(plan).name}, without drafts"


def _labelled(rows: dict) -> str:
    """A line for each label that has something to say."""
    indent = "\n" + " " * 10
    return "\n".join(f"{k:<10}{indent.join(text.splitlines())}" for k, text in rows.items() if text)


def duration(seconds: float) -> str:
    minutes = math.ceil(seconds / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} h"


def _time(plan: Plan, calibration: Calibration | None) -> str:
    times = timing.times(plan, calibration, chip := chip_of(plan))
    text = f"about {duration(times.total)}, with a disk of {decimal(int(timing.DISK_BYTES))}/s"
    if isinstance(plan.source.checkpoint.files, HubFiles):
        text += f" and a network of {decimal(int(timing.NETWORK_BYTES))}/s"
    if calibration:
        text += f"\ncomputing, meanwhile: an estimated {duration(times.search + times.arithmetic)}"
        text += f" on an {chip.name}"
    return text


def _mac(plan: Plan) -> str:
    gib = budget.smallest_mac(plan.needed_bytes)
    if plan.mac:
        lines, mac = [f"{plan.mac.ram / GIB:.0f} GB"], plan.mac
    else:
        lines = [f"{gib} GB or more" if gib else "no single Mac holds it"]
        mac = Mac.with_memory(gib or MAC_SIZES[-1])
    if plan.mac and not needs_sudo(plan, mac):
        lines[0] += f", with no sudo: the limit of {mac.default_limit / GIB:.1f} GiB is enough"
    elif (plan.mac or gib) and needs_sudo(plan, mac):
        command = wired_limit_command(min(wired_limit(plan), mac.max_limit))
        lines.append(f"with {mac.ram / GIB:.0f} GB, run this after each restart: {command}")
    if plan.mac is None and plan.streams((here := Mac.this()).max_limit):
        lines.append(
            f"This machine can use {budget.usable_bytes(here.max_limit) / GIB:.1f} GiB, so it "
            "would read experts from the SSD. --fit makes the best model for it."
        )
    return "\n".join(lines)
