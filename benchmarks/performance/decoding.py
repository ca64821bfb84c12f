"""Decoding at 8K context: our counts, and the projected speeds."""

from benchmarks.cost_model.chips import M3_ULTRA
from benchmarks.cost_model.profile import stock_profile
from benchmarks.cost_model.projection import DSPARK_CODE, Projection, Speed
from devtools.graphcount import as_on_a_gpu
from devtools.graphcount.buffers import DEFAULT_LIMITS, count_command_buffers
from devtools.graphcount.ours import Ours
from devtools.graphcount.sizes import measure_sizes
from devtools.graphcount.work import key_bytes_loaded
from mlx_hyds.runtime.command_buffers import LIMITS

from .checkpoints import RealSize
from .counts import CONTEXT, count_drafter_bytes
from .tables import Rows, largest_terms, publish

DRAFTS = 3
PROJECTED = [("Flash-0731", "fast"), ("Flash-0731", "lossless"), ("Hy4", "all 4-bit")]


def report(real: RealSize) -> None:
    publish("decoding speeds", _speeds(real), text_columns=3)
    publish("decoding", _counts(real))


def _counts(real: RealSize) -> Rows:
    with as_on_a_gpu():
        flash, hy4 = (_counts_of(real.load(name, "lossless")) for name in ("Flash-0731", "Hy4"))
    return [["Counted, lossless", "Flash", "Hy4"], *([x, flash[x], hy4[x]] for x in flash)]


def _counts_of(ours: Ours) -> dict[str, str]:
    measure_sizes(tape := ours.at(CONTEXT).tape(1))
    buffers, unraised = (count_command_buffers(tape, *n) for n in (LIMITS.values(), DEFAULT_LIMITS))
    return {
        "Launches a token": f"{ours.at(CONTEXT).launches_per_token(1).total:,.0f}",
        "Command buffers a token (under MLX's own limits)": f"{buffers} ({unraised})",
        "GB of keys that attention's threadgroups load": f"{key_bytes_loaded(tape) / 1e9:.2f}",
        f"GB that the drafter reads for {DRAFTS} drafts": (
            f"{count_drafter_bytes(ours, DRAFTS) / 1e9:.2f}"
        ),
    }


def _speeds(real: RealSize) -> Rows:
    def row(work: str, speed: Speed) -> list[str]:
        label = work + (f", drafting {speed.drafts}" if speed.drafts else "")
        numbers = speed.costs.nbytes.total() / 1e9, speed.costs.total * 1e3, speed.tokens_per_second
        cells = largest_terms(speed), *(f"{n:.1f}" for n in numbers)
        return [f"{model}, {recipe}", label, *cells]

    rows = [["Checkpoint", "Work", "Largest terms", "GB a pass", "ms a pass", "tok/s"]]
    for model, recipe in PROJECTED:
        projection = Projection(real.workload(model, recipe), M3_ULTRA)
        speeds = {"no drafts": projection.decode(), "chat": projection.chat()}
        if projection.workload.markov_head:
            speeds["code"] = projection.drafted(DSPARK_CODE)
        if recipe == "lossless":
            stock = stock_profile(projection.workload.config)
            speeds["`mlx_lm.generate`"] = Projection(projection.workload, M3_ULTRA, stock).chat()
            speeds |= {
                f"code, {n} requests": projection.drafted(DSPARK_CODE, requests=n) for n in (2, 4)
            }
        rows += [row(work, speed) for work, speed in speeds.items()]
    return rows
