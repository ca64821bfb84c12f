"""Runs any Python program with Metal simulated, then prints its launches per kernel."""

import argparse
import runpy
import sys
from pathlib import Path

from devtools.metalsim import simulate


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.metalsim", description=__doc__)
    parser.add_argument("--unchecked", action="store_true", help="skip memory checks, for speed")
    parser.add_argument("--reverse", action="store_true", help="run threads last to first")
    parser.add_argument("--traced", action="store_true", help="leave mx.compile on, as on a Mac")
    parser.add_argument("-m", dest="module", action="store_true", help="the program is a module")
    parser.add_argument("program", help="a script, or with -m a module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the program")
    args = parser.parse_args()
    if not args.module and not Path(args.program).exists():
        parser.error(f"no such script: {args.program}")

    sys.argv = [args.program, *args.arguments]
    with simulate(not args.unchecked, args.reverse, args.traced) as record:
        try:
            if args.module:
                runpy.run_module(args.program, run_name="__main__", alter_sys=True)
            else:
                sys.path.insert(0, str(Path(args.program).resolve().parent))
                runpy.run_path(args.program, run_name="__main__")
        finally:
            print(record.table())


if __name__ == "__main__":
    main()
