"""The arguments that `chat` and `serve` share."""

import argparse
from dataclasses import fields
from typing import Any

from mlx_hyds.chat.messages import EFFORTS
from mlx_hyds.engine.engine import Engine
from mlx_hyds.engine.options import Sampling
from mlx_hyds.tools.first_run import ALIASES, prepare_model


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        required=True,
        help=f"a folder, an id on the hub, or one of {', '.join(ALIASES)}, made to fit this Mac",
    )
    parser.add_argument("--yes", action="store_true", help="accept the plan for a first download")
    parser.add_argument("--adapter-path", help="LoRA adapters to apply")
    parser.add_argument("--effort", choices=EFFORTS, help="how hard to think; none turns it off")
    parser.add_argument(
        "--max-tokens", type=positive, help="the longest reply (default: the rest of the context)"
    )
    parser.add_argument("--kv-bits", type=int, choices=(4, 8), help="quantize the cache")
    parser.add_argument(
        "--pipeline", action="store_true", help="under mlx.launch, split by layer, not by tensor"
    )
    parser.add_argument(
        "--prefill-step-size",
        type=positive,
        metavar="TOKENS",
        help="the size of a prompt's chunks (default: as large as memory and time allow)",
    )
    sampling = parser.add_argument_group("sampling (default: the checkpoint's)")
    for field in fields(Sampling):
        sampling.add_argument(f"--{field.name.replace('_', '-')}", type=type(field.default))


def open_engine(args: argparse.Namespace) -> Engine:
    """Loads `--model`, after converting it if it names a release that this Mac lacks."""
    options = ("adapter_path", "kv_bits", "pipeline", "prefill_step_size")
    return Engine(
        prepare_model(args.model, yes=args.yes), **{name: getattr(args, name) for name in options}
    )


def sampling_changes(args: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in fields(Sampling)}
