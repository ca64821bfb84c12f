"""Counts our kernels for the projection, and rewrites mlx_hyds/speed/counted.json."""

import json
import os
import re
import tempfile
from pathlib import Path

from devtools.arithmetic import matvecs
from devtools.graphcount import as_on_a_gpu
from devtools.graphcount.ours import ENVIRONMENT, Ours
from devtools.graphcount.profile import ROWS, count_operations, count_profile
from mlx_hyds.speed.profile import COUNTED

from . import checkpoints


def main() -> None:
    os.environ.update(ENVIRONMENT)
    counted = {"models": {}}
    with tempfile.TemporaryDirectory() as scratch, as_on_a_gpu():
        for model in ("Flash", "Hy4"):
            ours = Ours(checkpoints.real_size(Path(scratch), model, "lossless"))
            counted["models"][ours.model.config.model_type] = count_profile(ours)
    for kernel in ROWS:
        counted[kernel] = {name: count_operations(kernel, name) for name in matvecs.FORMATS}
    text = re.sub(r"(?<=[\d[\],])\s+(?=[\d[\]])", "", json.dumps(counted, indent=2))
    COUNTED.write_text(text + "\n")


if __name__ == "__main__":
    main()
