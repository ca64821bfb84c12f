"""Prefill: our counts, and the projected speeds beside the published ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain

from benchmarks.cost_model.chips import M3_ULTRA, M5_MAX
from benchmarks.cost_model.projection import Projection
from benchmarks.cost_model.workload import Workload
from devtools.arithmetic.instructions import Counts
from devtools.arithmetic.tiles import of_tile
from devtools.attention.counts import MODELS, attention_loop, flops_ratio, indexer_loop
from devtools.graphcount import as_on_a_gpu
from devtools.graphcount.ours import LONGEST
from devtools.graphcount.sizes import measure_sizes
from mlx_hyds.converter.plan.fit import plan_to_fit
from mlx_hyds.converter.source import open_source
from mlx_hyds.mac import Mac

from .checkpoints import RealSize
from .counts import INT8_FORMATS
from .published import HELD_OUT, SEEN, K
from .tables import PERFORMANCE, Rows, largest_terms, publish

INT8 = PERFORMANCE.with_name("int8.md")
PROMPTS, CONTEXT, CHUNK = (2 * K, 32 * K, 256 * K), 8 * K, 8 * K
PROJECTED = [
    ("Flash", "lossless", M5_MAX),
    ("Flash", "lossless", M3_ULTRA),
    ("Hy4", "all 4-bit", M3_ULTRA),
]


def report(real: RealSize) -> None:
    publish("prefill speeds", _speeds(real), text_columns=4)
    publish("prefill peers", _beside_peers(real), text_columns=3)
    publish("int8 speeds", _with_int8(real), page=INT8)
    publish("int8 loops", _loop_shares(), page=INT8)
    flash, hy4 = (_counts(name, real) for name in ("Flash", "Hy4"))
    rows = [[what, flash[what], hy4[what]] for what in flash]
    publish("prefill", [["Counted, lossless", "Flash", "Hy4"], *rows])


def _counts(name: str, real: RealSize) -> dict[str, str]:
    with as_on_a_gpu():
        ours = real.load(name, "lossless")
        launches = ours.at(CONTEXT).launches(1, 200).total
        scratch = measure_sizes(ours.at(LONGEST - CHUNK).tape(1, CHUNK)).peak_scratch
    model = name.lower()
    loops = {
        "attention": partial(attention_loop, model),
        "indexer": partial(indexer_loop, MODELS[model].index_heads),
    }
    return {
        "Launches for 200 more tokens at 8K": f"{launches:,}",
        f"GB of scratch for {CHUNK:,} tokens at 1M": f"{scratch / 1e9:.1f}",
        "FLOPs issued over needed for the keys, 2K prompt": f"{flops_ratio(model, 2 * K):.2f}",
        **{f"Products' share of the {kind} loop's slots": _shares(x) for kind, x in loops.items()},
    }


def _shares(loop: Callable[..., Counts]) -> str:
    on_matrices, on_units = (loop(tensor_units=on).products for on in (False, True))
    return f"{on_matrices:.0%} ({on_units:.0%})"


def _speeds(real: RealSize) -> Rows:
    rows = [["Checkpoint", "Chip", "Prompt", "Largest terms", "tok/s"]]
    for model, recipe, chip in PROJECTED:
        for prompt in PROMPTS:
            speed = Projection(real.workload(model, recipe), chip).prefill(prompt)
            labels = f"{model}, {recipe}", chip.name, f"{prompt // K}K", largest_terms(speed)
            rows.append([*labels, f"{speed.tokens_per_second:,.0f}"])
    return rows


def _with_int8(real: RealSize) -> Rows:
    """For the Flash that `--model flash` makes on an M5 Max with 128 GB."""
    source = open_source(real.release("Flash-0731"))
    workload = Workload.of_plan(plan_to_fit(source, Mac.with_memory(128), source.dtype))
    rows = [["Prompt", "16-bit products, tok/s", "int8 products, tok/s", "Ratio"]]
    for prompt in PROMPTS:
        projections = (Projection(replace(workload, int8=on), M5_MAX) for on in (False, True))
        off, on = (each.prefill(prompt).tokens_per_second for each in projections)
        rows.append([f"{prompt // K}K", f"{off:,.0f}", f"{on:,.0f}", f"{on / off:.2f}"])
    return rows


def _loop_shares() -> Rows:
    rows = [["Loop", "16-bit: slots", "products", "int8: slots", "products"]]
    loops = {
        name: [of_tile(form, int8=on) for on in (False, True)]
        for name, form in INT8_FORMATS.items()
    }
    for heads in (each.index_heads for each in MODELS.values()):
        loops[f"indexer, {heads} heads"] = [
            indexer_loop(heads, tensor_units=True),
            indexer_loop(heads, int8=True),
        ]
    for name, pair in loops.items():
        rows.append([name, *chain(*([f"{x.slots:,.1f}", f"{x.products:.0%}"] for x in pair))])
    return rows


def _beside_peers(real: RealSize) -> Rows:
    """Flash's matrices are as released, and so no smaller than the peer's."""
    rows = [["Chip", "Work", "Peer", "Published tok/s", "Ours, projected"]]
    figures = [figure for figure in SEEN + HELD_OUT if figure.span]
    for figure in sorted(figures, key=lambda figure: (figure.chip.name, sum(figure.span))):
        speed = Projection(real.workload("Flash", "lossless"), figure.chip).prefill(*figure.span)
        labels = figure.chip.name, figure.work, figure.engine
        rows.append([*labels, f"{figure.published:.0f}", f"{speed.tokens_per_second:,.0f}"])
    return rows
