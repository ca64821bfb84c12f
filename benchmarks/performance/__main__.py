"""Counts and projects our speed, prints the tables, and writes them into the docs."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

from devtools.graphcount.ours import ENVIRONMENT

from . import counts, decoding, macs, peers, prefill, published
from .checkpoints import RealSize

PARTS = {
    part.__name__.rpartition(".")[2]: part.report
    for part in (counts, decoding, prefill, published, macs, peers)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="leave the rest")
    parser.add_argument("--peers", help="a Python that has the peers, to count and time them again")
    args = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    parts = PARTS | {"peers": partial(peers.report, peer_python=args.peers)}
    with tempfile.TemporaryDirectory() as scratch:
        real = RealSize(Path(scratch))
        for name in args.only:
            parts[name](real)


if __name__ == "__main__":
    main()
