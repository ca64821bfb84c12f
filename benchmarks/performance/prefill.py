"""Prefill: our counts, and the projected speeds beside the published ones."""

from benchmarks.cost_model.chips import M3_ULTRA, M5_MAX
from benchmarks.cost_model.projection import Projection
from devtools.attention.counts import attention_share, flops_ratio, indexer_share
from devtools.graphcount import as_on_a_gpu
from devtools.graphcount.ours import LONGEST
from devtools.graphcount.sizes import measure_sizes

from .checkpoints import RealSize
from .published import HELD_OUT, SEEN, K
from .tables import Rows, largest_terms, publish

PROMPTS, CONTEXT, CHUNK = (2 * K, 32 * K, 256 * K), 8 * K, 8 * K
PROJECTED = [
    ("Flash", "lossless", M5_MAX),
    ("Flash", "lossless", M3_ULTRA),
    ("Hy4", "all 4-bit", M3_ULTRA),
]


def report(real: RealSize) -> None:
    publish("prefill speeds", _speeds(real), text_columns=4)
    publish("prefill peers", _beside_peers(real), text_columns=3)
    flash, hy4 = (_counts(name, real) for name in ("Flash", "Hy4"))
    rows = [[what, flash[what], hy4[what]] for what in flash]
    publish("prefill", [["Counted, lossless", "Flash", "Hy4"], *rows])


def _counts(name: str, real: RealSize) -> dict[str, str]:
    with as_on_a_gpu():
        ours = real.load(name, "lossless")
        launches = ours.at(CONTEXT).launches(1, 200).total
        scratch = measure_sizes(ours.at(LONGEST - CHUNK).tape(1, CHUNK)).peak_scratch
    model = name.lower()
    return {
        "Launches for 200 more tokens at 8K": f"{launches:,}",
        f"GB of scratch for {CHUNK:,} tokens at 1M": f"{scratch / 1e9:.1f}",
        "FLOPs issued over needed for the keys, 2K prompt": f"{flops_ratio(model, 2 * K):.2f}",
        "Products' share of the attention loop's issue slots": f"{attention_share(model):.0%}",
        "Products' share of the indexer loop's issue slots": f"{indexer_share(model):.0%}",
    }


def _speeds(real: RealSize) -> Rows:
    rows = [["Checkpoint", "Chip", "Prompt", "Largest terms", "tok/s"]]
    for model, recipe, chip in PROJECTED:
        for prompt in PROMPTS:
            speed = Projection(real.workload(model, recipe), chip).prefill(prompt)
            labels = f"{model}, {recipe}", chip.name, f"{prompt // K}K", largest_terms(speed)
            rows.append([*labels, f"{speed.tokens_per_second:,.0f}"])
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
