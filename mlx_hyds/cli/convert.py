"""`mlx_hyds convert`. It takes every flag of `mlx_lm.convert`."""

import argparse
import shlex

from mlx_hyds.checkpoint.formats import FLOATS, MODES
from mlx_hyds.converter.convert import convert
from mlx_hyds.converter.plan.fit import PREFERENCES
from mlx_hyds.converter.plan.recipe import BUILT_IN
from mlx_hyds.converter.small_files import try_it
from mlx_hyds.paths import user_path
from mlx_hyds.tools.bench.drafts import time_folder
from mlx_hyds.tools.tuner import tune_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--hf-path", "--model", required=True, help="a checkpoint's folder or hub repository")
    add("--mlx-path", default="mlx_model", help="the folder to write (default: %(default)s)")
    add("--dry-run", action="store_true", help="show the plan; read only headers, write nothing")
    add("--json", action="store_true", help="with --dry-run: the plan as JSON")

    add = parser.add_argument_group("formats (lossless unless one is chosen)").add_argument
    add(
        "--fit",
        type=float,
        nargs="?",
        const=True,
        metavar="GB",
        help="a model that fits this Mac, or one with this much memory; with no sudo if it can",
    )
    add(
        "--prefer",
        choices=PREFERENCES,
        help="with --fit: quality is the largest model that a raised memory limit holds, "
        "and speed is the recipe `fast`, where that fits",
    )
    add(
        "--portable",
        action="store_true",
        help="only standard MLX formats, for other programs: no trellis experts, even the source's",
    )
    add(
        "--context",
        type=int,
        metavar="TOKENS",
        help="the context to leave memory for (default: 32,768; --fit leaves more where it can)",
    )
    add("--recipe", help=f"a TOML file, or one of {', '.join(BUILT_IN)}")
    add("-q", "--quantize", action="store_true", help="one format for every matrix")
    add("--q-bits", type=int, help="with -q: bits per weight (default: 4)")
    add("--q-group-size", type=int, help="with -q: weights per scale (default: 64)")
    modes = [name for name, mode in MODES.items() if mode.quantized and mode.portable]
    add("--q-mode", choices=modes, help="with -q (default: affine)")
    add(
        "--calibration",
        metavar="FILE",
        help="text to calibrate on, or an earlier conversion to take the statistics of "
        "(default: a built-in mix at 3 bits or fewer or if the recipe asks, and otherwise none)",
    )
    add("-d", "--dequantize", action="store_true", help="store every matrix unquantized")
    add("--dtype", choices=FLOATS, help="of unquantized tensors, and so of the activations")

    add = parser.add_argument_group("the hub").add_argument
    add("--revision", help="a branch, tag or commit of the source")
    add("--keep-source", action="store_true", help="download the source into the hub's cache")
    add("--upload-repo", help="upload the result to this repository")

    # Known only so that the refusal can name what replaces them.
    parser.add_argument("--quant-predicate", help=argparse.SUPPRESS)
    parser.add_argument("--trust-remote-code", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    convert(**{key: value for key, value in vars(args).items() if key != "run"})
    if not args.dry_run:
        if tune_folder(folder := user_path(args.mlx_path)):
            time_folder(folder)
        print(f"Done. Try: {try_it(shlex.quote(args.mlx_path))}")
