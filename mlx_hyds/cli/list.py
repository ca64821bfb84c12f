"""`mlx_hyds list`."""

import argparse
import json
from typing import Any

from rich.filesize import decimal

from mlx_hyds.checkpoint.kept import models_folder
from mlx_hyds.errors import InputError
from mlx_hyds.paths import missing_part
from mlx_hyds.tables import render_table
from mlx_hyds.tools.kept_model import KeptModel, kept_models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> None:
    entries = [_entry(kept) for kept in kept_models()]
    if args.json:
        print(json.dumps(entries, indent=2))
    elif entries:
        heading = ["Name", "Made from", "Preference", "State", "Size"]
        cells = "name", "source", "prefer", "state"
        rows = [[*(each[key] or "" for key in cells), decimal(each["bytes"])] for each in entries]
        print(render_table([heading, *rows], text_columns=4))
        print(f"\nThey are in {models_folder()}")
    else:
        print(f"No model is kept in {models_folder()}. `mlx_hyds pull flash` makes one.")


def _entry(kept: KeptModel) -> dict[str, Any]:
    try:
        origin, preferences, state = kept.origin, kept.preferences, _state(kept)
    except (InputError, OSError):  # one damaged folder should not hide the others
        origin, preferences, state = None, [], "damaged"
    return {
        "name": kept.name,
        "folder": str(kept.folder),
        "source": origin and origin.name,
        "revision": origin and origin.commit,
        "prefer": next(iter(preferences), None),
        "state": state,
        "bytes": kept.nbytes,
    }


def _state(kept: KeptModel) -> str:
    if missing_part(kept.folder):
        return "disk not connected"
    if kept.ready:
        return "ready; remake unfinished" if kept.remade.exists() else "ready"
    return "unfinished" if kept.origin or kept.remade.exists() else "no model"
