"""`mlx_hyds bench`."""

import argparse
import json
import sys
from dataclasses import asdict

from mlx_lm.utils import load

from mlx_hyds.plugin.folder import find_model
from mlx_hyds.plugin.register import register
from mlx_hyds.tables import render_table
from mlx_hyds.tools.bench import GPU_CONTEXTS, GPU_TOKENS, Report, bench
from mlx_hyds.tools.bench.drafts import Drafts
from mlx_hyds.tools.synthetic import CONFIGS, runnable_model

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--model", help="a folder or hub repository")
    which.add_argument(
        "--synthetic",
        choices=list(CONFIGS),
        help="three layers of a release, at real widths with random weights: no download",
    )
    add, usual = parser.add_argument, " ".join(map(str, GPU_CONTEXTS))
    add("--contexts", type=int, nargs="+", metavar="TOKENS", help=f"default on a GPU: {usual}")
    add("--tokens", type=int, help=f"steps to time at each context; default on a GPU: {GPU_TOKENS}")
    add("--no-tune", action="store_true", help="do not time each kernel on and off; store nothing")
    add("--json", action="store_true", help="print JSON instead of tables")


def run(args: argparse.Namespace) -> None:
    def announce(stage: str) -> None:
        print(f"bench: {stage}", file=sys.stderr, flush=True)

    if args.model is None:
        name, model, tokenizer = f"synthetic {args.synthetic}", runnable_model(args.synthetic), None
    else:
        register()
        name, (model, tokenizer) = args.model, load(str(find_model(args.model)[0]))
    options = {"contexts": args.contexts, "tokens": args.tokens, "tune": not args.no_tune}
    report = bench(model, tokenizer, announce=announce, **options)
    if args.json:
        print(json.dumps({"version": JSON_VERSION, "model": name, **asdict(report)}, indent=2))
        return
    title = f"{name} on {report.machine}: kernels {report.kernel_mode}"
    parts = [title, _speeds(report)]
    if args.model is None:
        parts.append("These speeds are of three layers, not of a whole model.")
    else:
        parts.append(_drafts(report.drafts))
    print("\n\n".join(parts))


def _speeds(report: Report) -> str:
    rows = [
        (
            f"{speed.context:,}",
            f"{speed.prefill:,.1f}",
            f"{speed.decode:,.1f}",
            f"{speed.bytes_per_token / 1e9:.2f}",
            f"{speed.bandwidth_share:.0%}",
            f"{speed.peak_bytes / 1e9:.1f}",
        )
        for speed in report.speeds
    ]
    heading = "Context", "Prefill tok/s", "Decode tok/s", "GB a token", "Bandwidth", "Peak GB"
    table = render_table([heading, *rows], text_columns=0)
    return f"{table}\nBandwidth is a share of the {report.bandwidth / 1e9:,.0f} GB/s measured here."


def _drafts(drafts: Drafts | None) -> str:
    if drafts is None:
        return "Drafts: the model's reply was too short to time."
    if not drafts.drafts:
        return f"Drafts: none were made in {drafts.tokens:,} tokens."
    return (
        f"Drafts: {drafts.acceptance:.0%} accepted, {drafts.tokens_per_pass:.2f} tokens a pass, "
        f"{drafts.plain:,.1f} to {drafts.drafted:,.1f} tok/s ({drafts.gain:.2f}x)."
    )
