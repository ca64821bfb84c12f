"""The models that a first run offers, in a few lines each. `report` has a plan in full."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from mlx_hyds.converter import report, timing
from mlx_hyds.converter.convert import Conversion
from mlx_hyds.converter.licence import licence_in_words
from mlx_hyds.converter.plan.classes import CLASSES, class_of
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.mac import wired_limit_command
from mlx_hyds.settings import GIB

WIDTH = 80


def describe(offers: Sequence[Conversion], folder: Path) -> str:
    """Conversions of one source that end up in `folder`, numbered if there are several."""
    plan, left = offers[0].plan, offers[0].remainder()
    assert plan.mac
    download = timing.download_bytes(left) if left else max(map(_download_bytes, offers))
    paragraphs = [
        f"For this Mac's {plan.mac.ram / GIB:.0f} GB, with speeds estimated on an "
        f"{report.chip_of(plan).name}, without drafts:"
    ]
    for number, offer in enumerate(offers, 1):
        name, *_ = *offer.plan.preferences, "recipe"
        label = f"  {f'{number} ' if len(offers) > 1 else ''}{name:<9}"
        indent = " " * len(label)
        lines = _wrapped(_figures(offer, left), label, indent), _wrapped(_costs(offer), indent)
        paragraphs.append("\n".join(lines))
    facts = f"The download is {decimal(download)}"
    if left:
        done = 1 - left.total_bytes / plan.total_bytes
        facts = f"{done:.0%} is done already. {decimal(download)} is left to download"
    facts += f", and times assume {decimal(int(timing.NETWORK_BYTES))}/s."
    closing = [facts] if download else []
    if any(offer.plan.fewest_bits for offer in offers):
        closing.append("Nobody has measured what fewer bits do to this model.")
    if licence := licence_in_words(plan.source):
        closing.append(_wrapped(f"Licence: {licence}"))
    closing.append(f"The model goes into {folder}")
    return "\n\n".join(["", *paragraphs, "\n".join(closing)])[1:]


def describe_chosen(chosen: Conversion) -> str:
    """What to know about a conversion as it starts."""
    plan = chosen.plan
    lines = [_wrapped(note) for note in report.notes_on(plan, chosen.calibration)]
    if plan.mac and report.needs_sudo(plan, plan.mac):
        command = wired_limit_command(report.wired_limit(plan))
        lines.append(f"Run this once after each restart: {command}")
    return "\n".join(["", *lines, "If this is interrupted, the same command will continue."])


def _download_bytes(offer: Conversion) -> int:
    return timing.download_bytes(offer.plan)


def _figures(offer: Conversion, left: Plan | None) -> str:
    plan = offer.plan
    times = timing.times(left or plan, offer.calibration, report.chip_of(plan))
    return (
        f"{decimal(plan.total_bytes)}, {_tokens(plan.context)} of context, "
        f"{report.speed_range(plan, plan.streaming_limit, offer.output.folder)} tokens/s, "
        f"ready in {report.duration(times.total)}"
    )


def _tokens(count: int) -> str:
    """Such as 128K, rounded down."""
    if count >= 2**20:
        return f"{count // 2**20}M"
    return f"{count // 1024}K" if count >= 1024 else f"{count} tokens"


def _costs(offer: Conversion) -> str:
    plan, folder = offer.plan, offer.output.folder
    rounded = {class_of(weight) for weight in plan.weights.values() if not plan.is_exact(weight)}

    def bits(*classes: str) -> str:
        return f"at {round(plan.mean_bits(*classes), 1):g} bits" if rounded & {*classes} else ""

    experts, attention = bits(*CLASSES["experts"]) or "as released", bits("attention")
    costs = [f"Experts {experts}, attention {attention or 'as released'}."]
    if not rounded:
        costs = ["Every number as released."]
    if plan.streaming_limit is not None:
        held = plan.share_held(plan.streaming_limit)
        costs.append(f"Memory holds {held:.0%} of the experts, and the rest stream from the SSD.")
        costs.append(f"{report.streamed_prefill(plan, plan.streaming_limit, folder)}.")
    elif plan.drafter != plan.source.drafter:
        costs.append("No drafter.")
    if plan.mac and report.needs_sudo(plan, plan.mac):
        free = (plan.mac.ram - report.wired_limit(plan)) / GIB
        costs.append(f"Needs sudo after each restart, and leaves {free:.0f} GB for all else.")
    return " ".join(costs)


def _wrapped(text: str, first: str = "", rest: str | None = None) -> str:
    """Wrapped between words only, so that a link stays whole, and indented as told."""
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=first,
        subsequent_indent=first if rest is None else rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
