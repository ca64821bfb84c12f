"""The speed at which experts arrive from real files that are not in the page cache."""

import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.conversion import fill, flush, hollow_release
from devtools.graphcount.ours import hollow_conversion
from devtools.releases import load
from mlx_hyds.checkpoint.reader import READS_IN_FLIGHT
from mlx_hyds.offload.streaming import stream_experts

ROUNDS, SLOTS = 5, 64


def through_the_pool(pool, requests):
    pool.residency.reset({})
    for chosen in requests:
        if chosen.size <= pool.capacity:
            pool.fetch(0, chosen)
        else:
            list(pool.waves(0, chosen))


def plainly(folder, pool, requests):
    """The same ranges into the same memory, all queued at once on as many threads."""
    files = {path.name: os.open(path, os.O_RDONLY) for path in folder.glob("*.safetensors")}
    with ThreadPoolExecutor(READS_IN_FLIGHT) as threads:
        for slot, expert in enumerate(np.concatenate(requests, axis=None).tolist()):
            for file, offset, memory in pool.ranges(expert, slot % SLOTS):
                threads.submit(os.preadv, files[file], [memory], offset)
    for descriptor in files.values():
        os.close(descriptor)


def run(scratch):
    folder = scratch / "model"
    hollow_conversion(hollow_release(scratch / "release", "flash", 1), "lossless", folder)
    fill(folder)
    model = load(folder, lazy=True)
    size = sum(
        w.lossless.nbytes(w.shape[1:]) for n, w in model.source.weights.items() if "switch" in n
    )
    (pool,) = stream_experts(model, model.source, SLOTS * size)
    experts = np.random.default_rng(0).permutation(252)
    print("| Reading | Ours, GB/s | Plain, GB/s | Ratio |\n|---|---|---|---|")
    ratios = []
    for name, requests in (
        ("decode: 6 experts at a time", list(experts.reshape(-1, 1, 6))),
        ("prefill: a whole layer", [experts.reshape(-1, 6)]),
    ):
        speeds = {through_the_pool: [], plainly: []}
        for _ in range(ROUNDS):
            for read, args in ((through_the_pool, [pool]), (plainly, [folder, pool])):
                flush(folder)
                start = time.perf_counter()
                read(*args, requests)
                speeds[read].append(len(experts) * size / (time.perf_counter() - start) / 1e9)
        ours, plain = map(statistics.median, speeds.values())
        print(f"| {name} | {ours:.2f} | {plain:.2f} | {ours / plain:.2f} |")
        ratios.append(ours / plain)
    if min(ratios) < 0.9:
        sys.exit("that is under 90% of a plain read")
