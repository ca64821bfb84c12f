"""`mlx_hyds pull`."""

import argparse

from mlx_hyds.cli import model
from mlx_hyds.converter.plan.recipe import BUILT_IN
from mlx_hyds.tools.pull import pull


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=model.HELP)
    add("--name", help="the name to keep it under (default: the last part of MODEL)")
    add("--context", type=int, metavar="TOKENS", help="the context to leave memory for")
    add("--recipe", help=f"in place of --prefer: a TOML file, or one of {', '.join(BUILT_IN)}")
    model.add_first_run_arguments(parser)


def run(args: argparse.Namespace) -> None:
    kept = pull(**{key: value for key, value in vars(args).items() if key != "run"})
    print(f"Try: mlx_hyds chat --model {kept.name}")
