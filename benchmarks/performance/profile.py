"""Counts our kernels for the projection, and rewrites mlx_hyds/speed/counted.json."""

import json
import re

from devtools.arithmetic.search import of_search
from devtools.graphcount import as_on_a_gpu
from devtools.graphcount.profile import FORMATS, ROWS, count_operations, count_profile
from mlx_hyds.checkpoint import trellis
from mlx_hyds.speed.profile import COUNTED, counted

from .checkpoints import RealSize


def report(real: RealSize) -> None:
    with as_on_a_gpu():
        models = [real.load(name, "lossless") for name in ("Flash", "Hy4")]
        counts = {"models": {ours.model.config.model_type: count_profile(ours) for ours in models}}
    for kernel in ROWS:
        counts[kernel] = {name: count_operations(kernel, name) for name in FORMATS[kernel]}
    counts["trellis_search"] = {bits: round(of_search(bits)) for bits in trellis.BITS}
    lists_on_one_line = re.sub(r"(?<=[\d[\],])\s+(?=[\d[\]])", "", json.dumps(counts, indent=2))
    COUNTED.write_text(lists_on_one_line + "\n")
    counted.cache_clear()
