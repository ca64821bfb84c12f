"""`mlx_hyds demo`."""

import argparse
import shlex
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from mlx_hyds.chat.messages import to_json
from mlx_hyds.errors import InputError
from mlx_hyds.paths import user_path
from mlx_hyds.tools.demo import TITLES, Exchange, convert_sample, exchange

NOTICE = (
    "These are tiny sample models, not DeepSeek's or Tencent's weights: they know only the few "
    "made-up tasks that they were trained on. They have the real architectures and file layouts. "
    "Each is converted now, and then asked a few questions."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="leave the converted sample models in this folder, to try other commands on",
    )


def run(args: argparse.Namespace) -> None:
    kept = args.keep and user_path(args.keep)
    for model_type in TITLES:
        if kept and (kept / model_type).exists():
            raise InputError(f"{kept / model_type} exists: give --keep another folder")
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(NOTICE)
    with tempfile.TemporaryDirectory(prefix="mlx_hyds-demo-") as scratch:
        folder = kept or Path(scratch)
        models = {model_type: convert_sample(model_type, folder) for model_type in TITLES}
        for model_type, model in models.items():
            console.print(f"\nA sample model of {TITLES[model_type]}", style="bold")
            for turn in exchange(model):
                _show(console, turn)
    if kept:
        console.print("\nKept. Try:")
        for command, model in zip(("chat", "serve"), models.values(), strict=True):
            console.print(f"  mlx_hyds {command} --model {shlex.quote(str(model))}", soft_wrap=True)
    else:
        console.print("\nTo talk to them yourself: mlx_hyds demo --keep samples")


def _show(console: Console, turn: Exchange) -> None:
    reply = turn.reply
    lines = [(turn.role, turn.text, "cyan"), ("thinks", reply.reasoning, "dim")]
    lines += [("calls", f"{c['name']} {to_json(c['arguments'])}", "") for c in reply.tool_calls]
    for label, text, style in [*lines, ("says", reply.content, "")]:
        if text:
            console.print(Text(f"{label:>8}  {text}", style))
