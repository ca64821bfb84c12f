"""Models larger than the machine.

python -m benchmarks.large_models PART [SCRATCH]

macs    what runs on which Mac, from the converter's plans
reads   the expert pool's reading speed, beside a bare parallel read (writes 7 GB)
host    the host's time for a streamed token with no miss, beside a resident one's
flash   the whole of Flash within MLX_HYDS_MEMORY_GB=16 (needs that memory)
witness the speed of a streamed Flash, from recorded routing on a simulated GPU and SSD
"""

import argparse
import importlib
import tempfile
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("part", choices=["macs", "reads", "host", "flash", "witness"])
parser.add_argument("scratch", nargs="?")
args = parser.parse_args()
with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
    importlib.import_module(f"{__package__}.{args.part}").run(Path(scratch))
