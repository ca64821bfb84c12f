"""Counts a token's work beside other engines'. results.json keeps the peers' figures."""

import json
import subprocess
import sys

import mlx.core as mx

from . import cases
from .checkpoints import RealSize
from .engines import OURS, PEERS
from .results import Results
from .tables import README, fill, publish

ROUNDS = 3  # engines alternate, since a shared machine is slow for minutes at a time


def run(python: str, *arguments: object) -> str:
    """The last line that a Python prints. Engines need different versions of mlx-lm."""
    command = [python, *map(str, arguments)]
    return subprocess.check_output(command, cwd=README.parent, text=True).splitlines()[-1]


def count(engine: str, python: str, real: RealSize) -> list[dict]:
    counted = []
    for model, recipe, steps in cases.jobs(engine):
        print(f"counting {engine}: {model}, {recipe}, {steps}", flush=True)
        folder = real.folder(model, recipe)
        printed = run(python, "-m", f"{__package__}.count", engine, folder, json.dumps(steps))
        counted += [{"model": model, "recipe": recipe, **step} for step in json.loads(printed)]
    return counted


def time_host(engine: str, python: str, real: RealSize) -> dict[str, float]:
    """Each in a new process: on a heap that earlier models have used, it takes longer."""
    seconds = {}
    for model, recipe in dict.fromkeys(job[:2] for job in cases.jobs(engine)):
        folder = real.folder(model, recipe)
        printed = run(python, "-m", f"{__package__}.host", engine, folder)
        seconds[f"{model}, {recipe}"] = float(printed)
    return seconds


def best_host_times(pythons: dict[str, str], real: RealSize) -> dict[str, dict[str, float]]:
    rounds = [[time_host(*engine, real) for engine in pythons.items()] for _ in range(ROUNDS)]
    return {
        engine: {name: min(run[name] for run in runs) for name in runs[0]}
        for engine, runs in zip(pythons, zip(*rounds, strict=True), strict=True)
    }


def report(real: RealSize, peer_python: str | None = None) -> None:
    """Times mean something only side by side, so without the peers only our counts are renewed."""
    results = Results.read()
    peers = dict.fromkeys(PEERS, peer_python) if peer_python else {}
    pythons = {OURS: sys.executable} | peers
    for engine, python in pythons.items():
        results.steps[engine] = count(engine, python, real)
        results.write()
    if peers:
        for engine, python in pythons.items():
            version = f"import importlib.metadata as m; print(m.version({engine!r}))"
            results.versions[engine] = run(python, "-c", version)
        results.machine = f"{mx.device_info()['device_name']}, MLX {mx.__version__}"
        results.host_seconds = best_host_times(pythons, real)
        results.write()
    write(results)


def write(results: Results) -> None:
    rows = [["Model", "Engine", "Launches", "GB read", "Host ms", "Scratch GB, 2,048 tokens at 1M"]]
    for (model, recipe), engines in cases.COMPARED.items():
        for engine in engines:
            step = results.step(engine, model, recipe, *cases.DECODE)
            scratch = results.step(engine, model, recipe, *cases.PREFILL)["peak_scratch"]
            host = results.host_seconds[engine][f"{model}, {recipe}"]
            read = step["weight_bytes"] + step["cache_bytes"]
            numbers = (f"{n:.1f}" for n in (read / 1e9, host * 1e3, scratch / 1e9))
            rows.append([f"{model}, {recipe}", engine, f"{step['launches']:,.0f}", *numbers])
    publish("peers", rows, text_columns=2)
    engines = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    fill("versions", f"Timed with {engines}, on {results.machine}.")
