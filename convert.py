"""The same as `mlx_hyds convert`."""

import sys

from mlx_hyds.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
