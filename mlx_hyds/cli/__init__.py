"""The `mlx_hyds` command. Each subcommand is a module here with `add_arguments` and `run`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from mlx_hyds.errors import GarbageError, InputError

COMMANDS = {
    "pull": "make a model that fits this Mac, and keep it under a name",
    "list": "show the models that are kept",
    "rm": "delete a kept model",
    "convert": "convert a release to MLX, losslessly or to fit a Mac",
    "chat": "talk to a model in the terminal",
    "serve": "serve a model over HTTP",
    "launch": "start Claude Code, Codex or OpenCode on a model of this Mac",
    "demo": "convert and run two tiny sample models",
    "doctor": "check the start-up hook and the Metal kernels",
    "bench": "measure speed and memory on this machine",
    "masks": "draw the keys that each query sees",
    "compare": "measure how far a conversion is from its source",
}


def main(argv: Sequence[str] | None = None) -> int:
    # macOS unwires a model after a second or two without GPU work, and wiring it again takes
    # seconds. MLX reads its remedy once, when it opens the GPU, which an import may do.
    os.environ.setdefault("MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS", "1000")
    try:
        args = _parse(sys.argv[1:] if argv is None else argv)
        return args.run(args) or 0
    except (InputError, GarbageError, OSError) as error:
        print(f"mlx_hyds: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="mlx_hyds")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('mlx_hyds')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in words[:1]:  # the others' imports would only slow the start
            module = importlib.import_module(f"mlx_hyds.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(words)
