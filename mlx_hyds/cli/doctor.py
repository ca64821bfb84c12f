import argparse
import textwrap

from mlx_hyds.cli.model import add_first_run_arguments, obtained
from mlx_hyds.runtime.folder import find_model
from mlx_hyds.tools.doctor import examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", help="check this model's kernels; default: those of Flash, Pro and Hy4"
    )
    add_first_run_arguments(parser)


def run(args: argparse.Namespace) -> int:
    healthy = True
    folder = None if args.model is None else find_model(obtained(args), to_run=False)[0]
    for finding in examine(folder):
        mark = "ok" if finding.healthy else "FAIL"
        print(f"{mark:<5}{finding.subject}: {finding.summary}", flush=True)
        if finding.advice:
            print(textwrap.indent(finding.advice, " " * 5))
        healthy &= finding.healthy
    return 0 if healthy else 1
