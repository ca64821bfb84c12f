"""Times how long one engine takes to build a token's graph at 8K, and prints the seconds."""

import sys

from devtools.graphcount import as_on_a_gpu

from .count import open_engine


def main(name: str, folder: str) -> None:
    with as_on_a_gpu():
        print(open_engine(name, folder).at(8192, 1).host_seconds(1))


if __name__ == "__main__":
    main(*sys.argv[1:])
