"""`mlx_hyds rm`."""

import argparse

from rich.filesize import decimal

from mlx_hyds.checkpoint.kept import folder_named
from mlx_hyds.errors import InputError
from mlx_hyds.tools.asking import agrees
from mlx_hyds.tools.kept_model import KeptModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a name in `mlx_hyds list`")
    parser.add_argument("--yes", action="store_true", help="delete without asking")


def run(args: argparse.Namespace) -> None:
    kept = KeptModel(folder_named(args.name))
    kept.require_ours()
    if not kept.nbytes:
        raise InputError(f"there is no model named {args.name} in `mlx_hyds list`")
    what = f"{kept.name} ({decimal(kept.nbytes)})"
    if not args.yes and not (answer := agrees(f"Delete {what}?")):
        advice = ": there is no terminal to ask on, so add --yes" if answer is None else ""
        raise InputError(f"nothing was deleted{advice}")
    left = kept.delete()
    print(f"Deleted {what}.")
    for path in left:
        print(f"Left {str(path)!r}, which mlx_hyds did not make.")
