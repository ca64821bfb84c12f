"""Each rank's memory: measured on a few real-width layers, and counted on the whole models."""

import sys

from benchmarks.conversion import hollow_release
from devtools.graphcount.ours import hollow_conversion
from devtools.ranks import outputs, run_ranks
from devtools.releases import load, sparse_release
from mlx_hyds.parallel.tensor import Split

LOAD = """
import psutil, resource, sys
import mlx.core as mx
from mlx.utils import tree_flatten
import mlx_hyds.plugin.model
from mlx_lm.utils import load_tokenizer, sharded_load

def peak():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

group = mx.distributed.init()
load_tokenizer(sys.argv[1])
before = psutil.Process().memory_info().rss  # not the peak: Linux starts that at the parent's
model, _ = sharded_load(sys.argv[1], **{f"{sys.argv[2]}_group": group})
print(peak() - before, sum(array.nbytes for _, array in tree_flatten(model.parameters())))
"""


def run(scratch):
    print(
        "| Model | Ranks | Share, GB | Replicated, GB | A rank holds, GB |\n|---|---|---|---|---|"
    )
    for name in ("flash", "pro", "hy4-fp8"):
        model = load(sparse_release(scratch / name, name), lazy=True)
        weights, sizes = model.source.weights, model.source.sizes
        for ranks in (2, 4):
            split = Split(model.config, weights, 0, ranks)
            kept = sum(size for key, size in sizes.items() if split.cut(key) is None)
            figures = (sum(sizes.values()) - kept) / ranks, kept, split.nbytes
            print(f"| {name} | {ranks} |", " | ".join(f"{size / 1e9:.1f}" for size in figures), "|")

    print("\n| Split | Rank | Parameters, GB | Peak growth, GB | Ratio |\n|---|---|---|---|---|")
    folder = scratch / "model"
    hollow_conversion(hollow_release(scratch / "release", "flash", 2), "lossless", folder)
    for file in (scratch / "release").glob("tokenizer*"):
        (folder / file.name).write_bytes(file.read_bytes())
    for mode in ("tensor", "pipeline"):
        for rank, printed in enumerate(outputs(run_ranks(2, ["-c", LOAD, folder, mode], scratch))):
            grown, held = (int(size) / 1e9 for size in printed.split())
            print(f"| {mode} | {rank} | {held:.2f} | {grown:.2f} | {grown / held:.2f} |")
            if grown > 1.05 * held:
                sys.exit("that is more than 5% over its parameters")
