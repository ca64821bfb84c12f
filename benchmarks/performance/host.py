"""Times how long one engine takes to build a token's graph at 8K, and prints JSON."""

import json
import sys

from tests.graphcount import as_on_a_gpu

from .count import open_engine


def main(name: str, folders: str) -> None:
    with as_on_a_gpu():
        seconds = {
            label: open_engine(name, folder).at(8192, 1).host_seconds(1)
            for label, folder in json.loads(folders).items()
        }
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
