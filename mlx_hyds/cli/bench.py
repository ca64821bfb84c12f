"""`mlx_hyds bench`."""

import argparse
import json
import sys
from dataclasses import asdict

import mlx.core as mx

from mlx_hyds.cli.model import HELP, add_first_run_arguments, obtained
from mlx_hyds.mac import kept_awake
from mlx_hyds.models.network import Network
from mlx_hyds.plugin.load import load, load_lazily
from mlx_hyds.runtime.folder import find_model
from mlx_hyds.tables import render_table
from mlx_hyds.tools.bench import (
    GPU_CONTEXTS,
    GPU_TOKENS,
    Report,
    Survey,
    bench,
    checked_sizes,
    survey,
)
from mlx_hyds.tools.bench.drafts import DraftGain
from mlx_hyds.tools.synthetic import CONFIGS, runnable_model

JSON_VERSION = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--model", help=HELP)
    which.add_argument(
        "--synthetic",
        choices=list(CONFIGS),
        help="three layers of a release, at real widths with random weights: no download",
    )
    add, usual = parser.add_argument, " ".join(map(str, GPU_CONTEXTS))
    add("--contexts", type=int, nargs="+", metavar="TOKENS", help=f"default on a GPU: {usual}")
    add("--tokens", type=int, help=f"steps to time at each context; default on a GPU: {GPU_TOKENS}")
    add(
        "--no-tune",
        action="store_true",
        help="do not tune or time the kernels, and store no winners",
    )
    add("--json", action="store_true", help="print JSON instead of tables")
    add_first_run_arguments(parser)


@kept_awake()
def run(args: argparse.Namespace) -> None:
    def announce(stage: str) -> None:
        print(f"bench: {stage}", file=sys.stderr, flush=True)

    def look_at(network: Network) -> Survey:
        checked_sizes(args.contexts, args.tokens, network.config.max_position_embeddings)
        return survey(network, tune=not args.no_tune, announce=announce)

    if args.model is None:
        name, model, tokenizer = f"synthetic {args.synthetic}", runnable_model(args.synthetic), None
        surveyed = look_at(model)
    else:
        folder = find_model(obtained(args))[0]
        surveyed = look_at(load_lazily(folder))  # first, while the tuner has memory to itself
        mx.clear_cache()
        name, (model, tokenizer) = args.model, load(folder)
    sizes = {"contexts": args.contexts, "tokens": args.tokens}
    report = bench(model, tokenizer, surveyed, announce=announce, **sizes)
    if args.json:
        print(json.dumps({"version": JSON_VERSION, "model": name, **asdict(report)}, indent=2))
        return
    title = f"{name} on {report.machine}: kernels {report.kernel_mode}"
    parts = [title, _speeds(report), _trials(report, tuned=not args.no_tune)]
    if report.int8 is not None:
        parts.append(f"{report.int8}.")
    if args.model is None:
        parts.append("These speeds are of three layers, not of a whole model.")
    else:
        parts.append(_drafts(report.drafts))
    print("\n\n".join(parts))


def _speeds(report: Report) -> str:
    heading = ["Context", "First token s", "Follow-up s", "Prefill tok/s", "Decode tok/s"]
    heading += ["GB a token", "Bandwidth", "Peak GB"]
    rows = [
        (
            f"{speed.context:,}",
            f"{speed.first_token:,.2f}",
            f"{speed.follow_up:,.2f}",
            f"{speed.prefill:,.1f} ({speed.projected_prefill:,.0f})",
            f"{speed.decode:,.1f} ({speed.projected_decode:,.0f})",
            f"{speed.bytes_per_token / 1e9:.2f}",
            f"{speed.bandwidth_share:.0%}",
            f"{speed.peak_bytes / 1e9:.1f}",
        )
        for speed in report.speeds
    ]
    disk = "".join(
        f"Decoding at {speed.context:,}: {speed.disk}.\n" for speed in report.speeds if speed.disk
    )
    return (
        f"{render_table([heading, *rows], text_columns=0)}\n{disk}"
        f"In brackets: estimated for an {report.chip.name}, with every weight in memory.\n"
        f"Bandwidth is a share of the {report.bandwidth / 1e9:,.0f} GB/s measured here."
    )


def _trials(report: Report, tuned: bool) -> str:
    if not report.kernels:
        reason = "that needs Metal and MLX_HYDS_KERNELS=auto" if tuned else "--no-tune"
        return f"The kernels were not tuned ({reason})."
    rows = [
        (trial.name, trial.winner, f"{1 / trial.times[trial.winner]:.2f}x")
        for trial in report.races
        if trial.winner != trial.default and not trial.void
    ]
    lines = [f"A variant beat the default kernel in {len(rows)} of {len(report.races)} trials."]
    if rows:
        lines.append(render_table([("Trial", "Winner", "Speed"), *rows], text_columns=2))
        lines.append("The winners are stored for this Mac, and every tool now uses them.")
    if void := sum(trial.void for trial in report.races):
        lines.append(f"{void} trials do not count, because a kernel could not be checked.")
    if report.skipped_races:
        lines.append(f"No time was left for the {len(report.skipped_races)} lightest trials.")
    return "\n".join(lines)


def _drafts(drafts: DraftGain | None) -> str:
    if drafts is None:
        return "Drafts: the model's reply was too short to time."
    if not drafts.drafts:
        return f"Drafts: none were made in {drafts.tokens:,} tokens."
    return (
        f"Drafts: {drafts.acceptance:.0%} accepted, {drafts.tokens_per_pass:.2f} tokens a pass, "
        f"{drafts.plain:,.1f} to {drafts.drafted:,.1f} tok/s ({drafts.gain:.2f}x)."
    )
