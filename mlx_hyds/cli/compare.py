"""`mlx_hyds compare`."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict

from mlx_hyds.tables import render_table
from mlx_hyds.tools.compare import DEFAULT_TOKENS, Comparison, Estimate, Scores, compare

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="the reference: a folder or hub repository")
    add("converted", metavar="CONVERTED", help="a conversion of it, ours or anybody's")
    add("--text", required=True, metavar="FILE", help="UTF-8 text that calibration has not seen")
    add(
        "--tokens",
        type=int,
        default=DEFAULT_TOKENS,
        help="how much of the text to run (default: %(default)s)",
    )
    add(
        "--context",
        type=int,
        metavar="TOKENS",
        help="the length of a passage (default: twice what the indexer's top-k covers)",
    )
    add("--revision", help="a branch, tag or commit of SOURCE")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> None:
    options = {key: getattr(args, key) for key in ("tokens", "context", "revision")}
    result = compare(args.source, args.converted, args.text, **options)
    if args.json:
        print(json.dumps({"version": JSON_VERSION, **asdict(result)}, indent=2))
    else:
        print(_table(result))


def _table(result: Comparison) -> str:
    def bar(estimate: Estimate, style: str) -> str:
        return f"{estimate.value:{style}} +/- {estimate.error:{style}}"

    rows: dict[str, Callable[[Scores], str]] = {
        "Predictions": lambda scores: f"{scores.predictions:,}",
        "KL, mean": lambda scores: bar(scores.kl, ".5f"),
        "KL, median": lambda scores: f"{scores.kl_median:.5f}",
        "KL, 99th percentile": lambda scores: f"{scores.kl_99th_percentile:.5f}",
        "Top-1 agreement": lambda scores: bar(scores.top1_agreement, ".1%"),
        "Perplexity, source": lambda scores: bar(scores.source_perplexity, ".3f"),
        "Perplexity, converted": lambda scores: bar(scores.converted_perplexity, ".3f"),
        "Perplexity ratio": lambda scores: bar(scores.perplexity_ratio, ".4f"),
    }
    table = [("", "All positions", "Past the top-k")]
    table += [(name, show(result.all), show(result.past_top_k)) for name, show in rows.items()]
    note = (
        f"Passages of {result.context:,} tokens; the indexer chooses from position "
        f"{result.indexer_reach:,} on. +/- is one standard error."
    )
    return f"{render_table(table)}\n\n{note}"
