"""The arguments that `chat` and `serve` share."""

import argparse
import math
import sys
from dataclasses import fields
from typing import Any

from mlx_hyds.chat.request import EFFORTS
from mlx_hyds.cli.model import HELP, add_first_run_arguments
from mlx_hyds.engine.disk_folder import DiskFolder
from mlx_hyds.engine.engine import Engine
from mlx_hyds.engine.options import Sampling
from mlx_hyds.parallel import ranks
from mlx_hyds.paths import home
from mlx_hyds.tools.first_run import prepare_model


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def count(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=HELP)
    add_first_run_arguments(parser)
    parser.add_argument("--adapter-path", help="LoRA adapters to apply")
    parser.add_argument("--effort", choices=EFFORTS, help="how hard to think; none turns it off")
    parser.add_argument(
        "--thinking-budget",
        type=count,
        metavar="TOKENS",
        help="close the reasoning after so many tokens, even if a client asks for more",
    )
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
    parser.add_argument(
        "--disk-cache-gb",
        type=amount,
        metavar="GB",
        help="the size of the prefix cache on disk, 0 for none "
        "(default: 20, or a tenth of the free disk if that is less)",
    )
    sampling = parser.add_argument_group("sampling (default: the checkpoint's)")
    for field in fields(Sampling):
        sampling.add_argument(f"--{field.name.replace('_', '-')}", type=type(field.default))


def open_engine(args: argparse.Namespace, unload_after: float | None = None) -> Engine:
    """Loads `--model`, after converting it if it names a release that this Mac lacks."""
    folder, disk = prepare_model(args.model, prefer=args.prefer, yes=args.yes), None
    if args.disk_cache_gb != 0 and not ranks.is_distributed():
        limit = args.disk_cache_gb and int(args.disk_cache_gb * 1e9)
        try:
            disk = DiskFolder(home() / "prefixes", limit)
        except OSError as error:  # no reason not to run
            print(f"mlx_hyds: running without a disk cache: {error}", file=sys.stderr)
    names = "adapter_path", "kv_bits", "pipeline", "prefill_step_size"
    options = {name: getattr(args, name) for name in names}
    return Engine(folder, disk=disk, unload_after=unload_after, **options)


def sampling_changes(args: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in fields(Sampling)}
