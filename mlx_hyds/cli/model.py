"""`--model`, and the options of a first run, for every command that loads a model."""

import argparse
from pathlib import Path

from mlx_hyds.checkpoint.kept import ALIASES
from mlx_hyds.converter.plan.fit import PREFERENCES
from mlx_hyds.tools.first_run import obtain_model

HELP = f"a name in `mlx_hyds list`, a folder, a hub id, or one of {', '.join(ALIASES)}"


def add_first_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prefer", choices=PREFERENCES, help="the model to make (default: ask)")
    parser.add_argument("--yes", action="store_true", help="start a download without asking")


def obtained(args: argparse.Namespace) -> str | Path:
    return obtain_model(args.model, prefer=args.prefer, yes=args.yes)
