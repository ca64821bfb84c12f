"""The server under load, and its speed: `python -m benchmarks.serving load` or `speed`.

Both run the sample models. `load` exits with 1 if it finds a fault.
"""

import argparse
import sys

from rich import print
from rich.table import Table

from benchmarks.serving import load, speed
from mlx_hyds.tools.demo import SAMPLES

MODELS = ("deepseek_v4", "hy_v4")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, help="default: both")
    parts = parser.add_subparsers(dest="part", required=True)
    loaded = parts.add_parser("load", description=load.__doc__)
    loaded.add_argument("--requests", type=int, default=2000)
    loaded.add_argument("--clients", type=int, default=32)
    timed = parts.add_parser("speed", description=speed.__doc__)
    timed.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32])
    timed.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    failed = False
    for model in [args.model] if args.model else MODELS:
        if args.part == "load":
            rows, passed = load.measure(SAMPLES / model, args.requests, args.clients)
            failed |= not passed
        else:
            rows = speed.measure(SAMPLES / model, args.clients, args.rounds)
        table = Table(*rows[0], title=model)
        for row in rows:
            table.add_row(*row.values())
        print(table)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
