"""Fills each `<!-- name -->` ... `<!-- end -->` of docs/performance.md from the results."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from .cases import BATCH, COMPARED, CONTEXTS, DECODE, OTHER_RECIPES, PREFILLS
from .chart import bar_chart
from .engines import ENGINES, OURS
from .projection import RATED_BANDWIDTH, bytes_read, fit, published_points
from .results import Results


def write(results: Results, docs: Path) -> None:
    def fill(match: re.Match) -> str:
        return f"<!-- {match[1]} -->\n{SECTIONS[match[1]](results)}\n<!-- end -->"

    page = docs / "performance.md"
    page.write_text(re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", fill, page.read_text(), flags=re.S))
    groups = defaultdict(list)
    for model, recipe, engine in _compared():
        launches = results.step(engine, model, recipe, *DECODE)["launches"]
        groups[model].append((engine, launches, engine == OURS))
    title = "GPU launches per token at 8K context (counted; fewer is better)"
    (docs / "performance.svg").write_text(bar_chart(title, groups))


def versions(results: Results) -> str:
    engines = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    return f"{engines}; on {results.machine}."


def decode(results: Results) -> str:
    formula = fit(published_points(results))
    rows = []
    for model, recipe, engine in [*_compared(), *[(*c, OURS) for c in OTHER_RECIPES]]:
        step = results.step(engine, model, recipe, *DECODE)
        read = bytes_read(step)
        counts = f"{step['launches']:,.0f}", f"{step['chain']:,.0f}"
        traffic = f"{read / 1e9:.1f}", f"{read / step['least_bytes']:.3f}"
        host = results.host_seconds[engine][f"{model}, {recipe}"]
        speeds = f"{host * 1e3:.1f}", f"{formula.speed(read, step['launches']):.0f}"
        rows.append([f"{model}, {recipe}", _name(engine), *counts, *traffic, *speeds])
    head = "Checkpoint|Engine|Launches|Longest chain|GB read|Over the least|Host ms|Projected tok/s"
    return _table(head, rows, labels=2)


def scaling(results: Results) -> str:
    steps = [*[(context, 1, 1) for context in CONTEXTS], BATCH]
    rows = []
    for model, recipe, engine in _compared():
        counted = [results.step(engine, model, recipe, *step) for step in steps]
        longest = counted[-2]
        over = f"{bytes_read(longest) / longest['least_bytes']:.3f}"
        rows.append([model, _name(engine), *[f"{s['launches']:,.0f}" for s in counted], over])
    contexts = "|".join(map(_tokens, CONTEXTS))
    return _table(f"Model|Engine|{contexts}|8K, batch 8|Bytes over the least at 1M", rows, labels=2)


def prefill(results: Results) -> str:
    rows = []
    for model, recipe, engine in _compared():
        counted = [results.step(engine, model, recipe, *step) for step in PREFILLS]
        launches = [f"{step['launches']:,}" for step in counted]
        scratch = [f"{step['peak_scratch'] / 1e9:,.1f}" for step in counted]
        largest = f"{counted[-1]['largest_array'] / 2**31:,.2f}"
        rows.append([model, _name(engine), *launches, *scratch, largest])
    head = "Model|Engine|Launches at 8K|at 1M|Scratch GB at 8K|at 1M|Largest array at 1M, over 2^31"
    return _table(head, rows, labels=2)


def kernels(results: Results) -> str:
    columns = []
    for model, recipe in COMPARED:
        variants = defaultdict(list)
        for name, groups, weight, cache, count in results.step(OURS, model, recipe, *DECODE)[
            "kernels"
        ]:
            variants[name].append((groups, (weight + cache) / 1e6, count))
        columns.append(variants)

    def cell(variants: list[tuple]) -> str:
        if not variants:
            return ""
        groups, megabytes, counts = zip(*variants, strict=True)
        return f"{sum(counts):g} x {_span(groups, ',')} groups, {_span(megabytes, ',.1f')} MB"

    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[f"`{name}`", *[cell(column[name]) for column in columns]] for name in names]
    return _table("|".join(["Kernel", *[model for model, _ in COMPARED]]), rows, labels=4)


def projection(results: Results) -> str:
    points = published_points(results)
    formula, rows = fit(points), []
    for point in points:
        unseen = fit([other for other in points if other is not point])
        speeds = [f.speed(point.bytes, point.launches) for f in (formula, unseen)]
        errors = [f"{speed:.1f} ({speed / point.speed - 1:+.0%})" for speed in speeds]
        rows.append([point.label, f"{point.speed:.1f}", *errors])
    return (
        f"    seconds per token = bytes read / {formula.bandwidth / 1e9:.0f} GB/s"
        f" + launches x {formula.launch_seconds * 1e6:.1f} µs\n\n"
        f"That bandwidth is {formula.bandwidth / RATED_BANDWIDTH:.0%} of the rated one.\n\n"
        + _table("Published figure|tok/s|Projected|When left out of the fit", rows)
    )


def timings(results: Results) -> str:
    def cell(engine: str, name: str) -> str:
        seconds = results.timings[engine].get(name)
        return "-" if seconds is None else f"{seconds * 1e3:,.1f}"

    rows = [[name, *[cell(engine, name) for engine in ENGINES]] for name in results.timings[OURS]]
    return _table("|".join(["CPU milliseconds", *ENGINES]), rows)


SECTIONS = {
    section.__name__: section
    for section in (versions, decode, scaling, prefill, kernels, projection, timings)
}


def _compared() -> Iterator[tuple[str, str, str]]:
    return ((*checkpoint, engine) for checkpoint, engines in COMPARED.items() for engine in engines)


def _name(engine: str) -> str:
    return f"**{engine}**" if engine == OURS else engine


def _tokens(count: int) -> str:
    return "1M" if count > 10**6 else f"{count // 1024}K" if count >= 1024 else str(count)


def _span(values: Iterable[float], style: str) -> str:
    return " to ".join(dict.fromkeys(format(end(values), style) for end in (min, max)))


def _table(head: str, rows: list[list[str]], labels: int = 1) -> str:
    """The columns after the first `labels` are numbers."""
    names = head.split("|")
    rule = ["---" if n < labels else "---:" for n in range(len(names))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [names, rule, *rows])
