import argparse
from pathlib import Path

import mlx.core as mx
from mlx_lm.utils import maybe_set_recommended_wired_limit

from mlx_hyds.cli.model import HELP, add_first_run_arguments, obtained
from mlx_hyds.errors import InputError
from mlx_hyds.plugin.load import load
from mlx_hyds.tools import masks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help=f"{HELP} (default: scaled-down architectures)")
    add_first_run_arguments(parser)
    parser.add_argument("--prompt", help="the text that --model reads, without a chat template")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also write the pictures here")


def run(args: argparse.Namespace) -> None:
    if (args.model is None) != (args.prompt is None):
        raise InputError("--model and --prompt go together")
    if args.model is None:
        pictures = masks.scaled_down(40)
    else:
        model, tokenizer = load(obtained(args))
        maybe_set_recommended_wired_limit()
        pictures = list(masks.pictures(model, mx.array([tokenizer.encode(args.prompt)])))
    print(masks.as_text(pictures))
    if args.svg is not None:
        args.svg.write_text(masks.as_svg(pictures), encoding="utf-8")
