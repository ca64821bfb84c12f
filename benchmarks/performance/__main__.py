"""Counts and times mlx_hyds beside its peers, and rewrites the tables of docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import mlx.core as mx

from devtools.graphcount.ours import ENVIRONMENT

from . import cases, checkpoints, report
from .engines import ENGINES, OURS
from .projection import bytes_read
from .results import Results

ROOT = Path(__file__).parents[2]
ROUNDS = 3  # engines take turns, since a shared machine is slow for minutes at a time


def run(python: str, *arguments: object) -> str:
    """The last line that a Python prints. Engines need different versions of mlx-lm."""
    environment = os.environ | ENVIRONMENT
    command = [python, *map(str, arguments)]
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()[-1]


def count(engine: str, python: str, scratch: Path) -> list[dict]:
    counted = []
    for model, recipe, steps in cases.jobs(engine):
        print(f"counting {engine}: {model}, {recipe}, {steps}", flush=True)
        folder = checkpoints.real_size(scratch, model, recipe)
        least = checkpoints.least(folder)
        printed = run(python, "-m", f"{__package__}.count", engine, folder, json.dumps(steps))
        counted += [
            {"model": model, "recipe": recipe, "least_bytes": least.bytes(step["context"]), **step}
            for step in json.loads(printed)
        ]
    return counted


def time_host(engine: str, python: str, scratch: Path) -> dict[str, float]:
    """Each in a new process: on a heap that earlier models have used, it takes longer."""
    seconds = {}
    for model, recipe in dict.fromkeys(job[:2] for job in cases.jobs(engine)):
        folder = checkpoints.real_size(scratch, model, recipe)
        printed = run(python, "-m", f"{__package__}.host", engine, folder)
        seconds[f"{model}, {recipe}"] = float(printed)
    return seconds


def time(engine: str, python: str, scratch: Path) -> dict[str, float | None]:
    print(f"timing {engine}", flush=True)
    runs = [checkpoint for checkpoint, engines in cases.COMPARED.items() if engine in engines]
    real = {model: checkpoints.real_size(scratch, model, recipe) for model, recipe in runs}
    names = ["DeepSeek", *(["Hy4"] if "Hy4" in real else [])]
    small = {name: checkpoints.small(scratch, name) for name in names}
    folders = [json.dumps(given, default=str) for given in (real, small)]
    return json.loads(run(python, "-m", f"{__package__}.timings", engine, *folders))


def best_of_rounds(measure: Callable, pythons: dict[str, str], scratch: Path) -> dict[str, dict]:
    rounds = [[measure(*engine, scratch) for engine in pythons.items()] for _ in range(ROUNDS)]
    return {
        engine: {name: first and min(run[name] for run in runs) for name, first in runs[0].items()}
        for engine, runs in zip(pythons, zip(*rounds, strict=True), strict=True)
    }


def missed_bars(results: Results) -> Iterator[str]:
    """Those on launches and array sizes are tests."""
    for (model, recipe), engines in cases.COMPARED.items():
        host = {engine: results.host_seconds[engine][f"{model}, {recipe}"] for engine in engines}
        if (share := host.pop(OURS) / min(host.values())) > 1 / 3:
            yield f"{model} takes {share:.2f} of the best peer's host time"
        step = results.step(OURS, model, recipe, *cases.DECODE)
        if (excess := bytes_read(step) / step["least_bytes"]) > 1.05:
            yield f"{model} reads {excess:.2f} times the least"


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument(
        "--peers", help="a Python that has the peers; without it, keep their results"
    )
    parser.add_argument("--only", choices=["counts", "timings", "tables"], help="keep the rest")
    args = parser.parse_args()

    results = Results.read()
    pythons = {OURS: sys.executable} | {name: args.peers for name in ENGINES if name != OURS}
    pythons = {name: python for name, python in pythons.items() if python and args.only != "tables"}
    with tempfile.TemporaryDirectory() as scratch:
        for engine, python in pythons.items():
            version = f"import importlib.metadata as m; print(m.version({engine!r}))"
            results.versions[engine] = run(python, "-c", version)
            results.machine = f"{mx.device_info()['device_name']}, MLX {mx.__version__}"
            if args.only != "timings":
                results.steps[engine] = count(engine, python, Path(scratch))
            results.write()
        if args.only != "counts":
            results.host_seconds |= best_of_rounds(time_host, pythons, Path(scratch))
            results.timings |= best_of_rounds(time, pythons, Path(scratch))
            results.write()
    report.write(results, ROOT / "docs")
    if missed := list(missed_bars(results)):
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
