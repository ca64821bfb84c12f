"""Counts and times mlx_hyds beside its peers. results.json keeps the peers' figures."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator

import mlx.core as mx

from . import cases, checkpoints
from .chart import bar_chart
from .checkpoints import RealSize
from .engines import ENGINES, OURS
from .results import Results
from .tables import DOCS, Rows, fill, publish

ROUNDS = 3  # engines take turns, since a shared machine is slow for minutes at a time


def run(python: str, *arguments: object) -> str:
    """The last line that a Python prints. Engines need different versions of mlx-lm."""
    command = [python, *map(str, arguments)]
    return subprocess.check_output(command, cwd=DOCS.parent, text=True).splitlines()[-1]


def count(engine: str, python: str, real: RealSize) -> list[dict]:
    counted = []
    for model, recipe, steps in cases.jobs(engine):
        print(f"counting {engine}: {model}, {recipe}, {steps}", flush=True)
        folder = real.folder(model, recipe)
        least = checkpoints.least(folder)
        printed = run(python, "-m", f"{__package__}.count", engine, folder, json.dumps(steps))
        counted += [
            {"model": model, "recipe": recipe, "least_bytes": least.bytes(step["context"]), **step}
            for step in json.loads(printed)
        ]
    return counted


def time_host(engine: str, python: str, real: RealSize) -> dict[str, float]:
    """Each in a new process: on a heap that earlier models have used, it takes longer."""
    seconds = {}
    for model, recipe in dict.fromkeys(job[:2] for job in cases.jobs(engine)):
        folder = real.folder(model, recipe)
        printed = run(python, "-m", f"{__package__}.host", engine, folder)
        seconds[f"{model}, {recipe}"] = float(printed)
    return seconds


def time(engine: str, python: str, real: RealSize) -> dict[str, float | None]:
    print(f"timing {engine}", flush=True)
    runs = [checkpoint for checkpoint, engines in cases.COMPARED.items() if engine in engines]
    large = {model: real.folder(model, recipe) for model, recipe in runs}
    names = ["DeepSeek", *(["Hy4"] if "Hy4" in large else [])]
    small = {name: checkpoints.small(real.scratch, name) for name in names}
    folders = [json.dumps(given, default=str) for given in (large, small)]
    return json.loads(run(python, "-m", f"{__package__}.timings", engine, *folders))


def best_of_rounds(measure: Callable, pythons: dict[str, str], real: RealSize) -> dict[str, dict]:
    rounds = [[measure(*engine, real) for engine in pythons.items()] for _ in range(ROUNDS)]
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


def report(real: RealSize, peer_python: str | None = None) -> None:
    """Times mean something only side by side, so without the peers only our counts are renewed."""
    results = Results.read()
    peers = {name: peer_python for name in ENGINES if name != OURS and peer_python}
    pythons = {OURS: sys.executable} | peers
    for engine, python in pythons.items():
        results.steps[engine] = count(engine, python, real)
        results.write()
    if peers:
        for engine, python in pythons.items():
            version = f"import importlib.metadata as m; print(m.version({engine!r}))"
            results.versions[engine] = run(python, "-c", version)
        results.machine = f"{mx.device_info()['device_name']}, MLX {mx.__version__}"
        results.host_seconds = best_of_rounds(time_host, pythons, real)
        results.timings = best_of_rounds(time, pythons, real)
        results.write()
    write(results)
    if missed := list(missed_bars(results)):
        sys.exit("\n".join(missed))


def write(results: Results) -> None:
    rows = [["Model", "Engine", "Launches", "GB read", "Host ms", "Scratch GB, 2,048 tokens at 1M"]]
    bars = defaultdict(list)
    for (model, recipe), engines in cases.COMPARED.items():
        for engine in engines:
            step = results.step(engine, model, recipe, *cases.DECODE)
            scratch = results.step(engine, model, recipe, *cases.PREFILL)["peak_scratch"]
            host = results.host_seconds[engine][f"{model}, {recipe}"]
            numbers = (f"{n:.1f}" for n in (bytes_read(step) / 1e9, host * 1e3, scratch / 1e9))
            rows.append([f"{model}, {recipe}", engine, f"{step['launches']:,.0f}", *numbers])
            bars[model].append((engine, step["launches"], engine == OURS))
    publish("peers", rows, text_columns=2)
    publish("timings", _timings(results))
    engines = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    fill("versions", f"Timed with {engines}, on {results.machine}.")
    title = "GPU launches per token at 8K context (counted; fewer is better)"
    (DOCS / "performance.svg").write_text(bar_chart(title, bars))


def bytes_read(step: dict) -> float:
    return step["weight_bytes"] + step["cache_bytes"]


def _timings(results: Results) -> Rows:
    def cell(engine: str, name: str) -> str:
        seconds = results.timings[engine].get(name)
        return "-" if seconds is None else f"{seconds * 1e3:,.1f}"

    names = [name for name in results.timings[OURS] if not re.search(" 400 | 1,000 ", name)]
    rows = [[name, *(cell(engine, name) for engine in ENGINES)] for name in names]
    return [["CPU milliseconds", *ENGINES], *rows]
