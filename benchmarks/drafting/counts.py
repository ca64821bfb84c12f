"""A round at real size, counted on the lazy graph, and its projected speed on an M3 Ultra."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks.performance.projection import fit, published_points
from benchmarks.performance.results import Results
from devtools.graphcount import Session, as_on_a_gpu
from devtools.graphcount.ours import ENVIRONMENT, Ours, hollow_conversion
from devtools.graphcount.rounds import drafting_at
from devtools.graphcount.session import TOKENS
from devtools.graphcount.sizes import measure_sizes
from devtools.graphcount.traffic import measure_traffic
from devtools.releases import sparse_release

CONTEXT = 8192
# An allowance for one wait: the GPU drains, the host wakes, and the next work is submitted.
SYNC_SECONDS = 0.3e-3

# vllm-ascend#13640: 0.74, 0.48, 0.26, 0.17 and 0.13 by position
DSPARK = {2: 2.22, 3: 2.48, 5: 2.78}
# The release, the recipe, and for each depth that has a published figure, the tokens a round.
CASES = {
    # jundot/omlx#2113 and ROCm/ATOM#1372
    "Flash, MTP": ("flash", "lossless", {1: 1.77, 3: 2.60}),
    "Flash-0731, DSpark": ("flash-0731", "lossless", DSPARK),
    "Flash-0731, `fast`": ("flash-0731", "fast", DSPARK),
    # tenstorrent/tt-metal: 0.775, then 0.63 of those, and 0.63 of those
    "Hy4, MTP": ("hy4-fp8", "lossless", {1: 1.775, 2: 2.26, 3: 2.57}),
}


class Pass(NamedTuple):
    launches: float
    bytes: float
    host_seconds: float


def count(session: Session) -> Pass:
    def read() -> int:
        measure_sizes(tape := session.tape(1))
        return sum(launch.weight + launch.cache for launch in measure_traffic(tape))

    launches = session.launches_per_token(1).total
    return Pass(launches, mean(read() for _ in range(TOKENS)), session.host_seconds(1))


def rows() -> Iterator[list[str]]:
    formula = fit(published_points(Results.read()))
    os.environ.update(ENVIRONMENT)
    yield [
        *("Checkpoint", "Drafts", "Tokens a pass", "Launches a token", "GB a token"),
        *("Waits a token", "Host ms a round", "Projected tok/s", "Gain"),
    ]
    for name, (release, recipe, published) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch, as_on_a_gpu():
            folder = Path(scratch, "mlx")
            hollow_conversion(sparse_release(Path(scratch, "release"), release), recipe, folder)
            ours = Ours(folder)
            passes = [("off", 1.0, 0, count(ours.at(CONTEXT)))]
            for depth, tokens in ({0: 1.0} | published).items():
                with drafting_at(ours.at(CONTEXT), depth) as session:
                    passes.append((str(depth), tokens, depth and tokens, count(session)))
        plain = formula.speed(passes[0][-1].bytes, passes[0][-1].launches)
        for depth, tokens, waits, counted in passes:
            # A step is built while the one before it runs. A round cannot be.
            host = counted.host_seconds if waits else 0
            gpu = 1 / formula.speed(counted.bytes, counted.launches)
            speed = tokens / (gpu + host + waits * SYNC_SECONDS)
            yield [
                *(name, depth, f"{tokens:.2f}", f"{counted.launches / tokens:,.0f}"),
                *(f"{counted.bytes / tokens / 1e9:.1f}", f"{waits / tokens:.0f}"),
                *(f"{host * 1e3:.0f}" if waits else "", f"{speed:.1f}", f"{speed / plain:.2f}"),
            ]
