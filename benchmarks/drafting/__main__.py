"""Prints the tables of docs/drafting.md."""

import argparse

from . import agreement, samples


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    tables = parser.add_subparsers(required=True)
    tables.add_parser("samples", help=samples.__doc__).set_defaults(rows=samples.rows)
    peer = tables.add_parser("agreement", help=agreement.__doc__)
    peer.add_argument("python", help="a Python that has mlx-vlm")
    peer.set_defaults(rows=agreement.rows)
    arguments = vars(parser.parse_args())
    for number, row in enumerate(arguments.pop("rows")(**arguments)):
        print(f"| {' | '.join(row)} |", flush=True)
        if number == 0:
            print("| --- |" + " ---: |" * (len(row) - 1))


if __name__ == "__main__":
    main()
