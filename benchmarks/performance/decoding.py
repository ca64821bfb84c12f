"""Decoding at 8K context: our counts beside their bars, and the projected speeds."""

from devtools.arithmetic import matvecs
from devtools.graphcount import as_on_a_gpu
from devtools.graphcount.buffers import DEFAULT_LIMITS, count_command_buffers
from devtools.graphcount.profile import CONTEXT, count_drafter_bytes
from devtools.graphcount.rounds import drafting_at
from devtools.graphcount.sizes import measure_sizes
from devtools.graphcount.work import key_bytes_loaded
from mlx_hyds.engine.command_buffers import LIMITS
from mlx_hyds.speed.profile import counted
from mlx_hyds.speed.projection import DSPARK_CODE, Projection, Speed
from mlx_hyds.tuning.chip import M3_ULTRA

from .checkpoints import RealSize
from .tables import Rows, aim, bar, largest_terms, publish
from .waits import waits_per_round

DRAFTS = 3
# What is projected, with the tokens a second that we aim for.
PROJECTED = {
    ("Flash-0731", "fast"): {"chat": 72, "code": 105},
    ("Flash-0731", "lossless"): {},
    ("Hy4", "all 4-bit"): {"chat": 24},
}


def report(real: RealSize) -> None:
    heading = ["Counted", "Now", "At most", "Met"]
    publish("decoding", [heading, *_arithmetic(), *_graph(real)])
    publish("decoding speeds", _speeds(real), text_columns=3)


def _arithmetic() -> Rows:
    def ours(name: str, rows: int) -> float:
        return next(count for n, count, _ in counted()["project"][name] if n == rows)

    def worst(rows: int) -> float:
        return max(ours(name, rows) for name in ("affine 4", "affine 5", "mxfp8"))

    over_mlx = {
        name: ours(name, 1) / matvecs.of_mlx(form).loop.operations
        for name, form in matvecs.FORMATS.items()
        if form.bits
    }
    name = max(over_mlx, key=over_mlx.__getitem__)
    return [
        bar("Operations a weight with a norm, 4 rows: most of 4-bit, 5-bit and mxfp8", worst(4), 8),
        bar("The same, 6 rows", worst(6), 10.5, ".2f"),
        bar(f"The same, 1 row, over MLX's: most of all formats ({name})", over_mlx[name], 1),
    ]


def _graph(real: RealSize) -> Rows:
    with as_on_a_gpu():
        flash, hy4 = real.load("Flash-0731", "lossless"), real.load("Hy4", "lossless")
        launches = [model.at(CONTEXT).launches_per_token(1).total for model in (flash, hy4)]
        measure_sizes(hy4_tape := hy4.at(CONTEXT).tape(1))
        keys, tape = key_bytes_loaded(hy4_tape), flash.at(CONTEXT).tape(1)
        drafter = count_drafter_bytes(flash, DRAFTS)
        step = flash.at(CONTEXT).host_seconds(1)
        with drafting_at(flash.at(CONTEXT), DRAFTS) as session:
            round_ = session.host_seconds(1)
    buffers, unraised = (count_command_buffers(tape, *n) for n in (LIMITS.values(), DEFAULT_LIMITS))
    return [
        bar("GB of keys that attention's threadgroups load, Hy4 token", keys / 1e9, 1.5),
        bar(f"Command buffers, Flash token ({unraised} under MLX's own limits)", buffers, 15),
        bar("Host waits a round, on a small model", waits_per_round(DRAFTS), 1),
        bar(f"Host CPU time for a round of {DRAFTS} drafts over a step's", round_ / step, 1.3),
        bar("GB that DSpark reads for that round", drafter / 1e9, 1.3),
        bar("Launches, Flash token", launches[0], 900, ",.0f"),
        bar("Launches, Hy4 token", launches[1], 1600, ",.0f"),
    ]


def _speeds(real: RealSize) -> Rows:
    def row(work: str, speed: Speed, aims: dict[str, int]) -> list[str]:
        label = work + (f", drafting {speed.drafts}" if speed.drafts else "")
        numbers = speed.costs.nbytes.total() / 1e9, speed.costs.total * 1e3, speed.tokens_per_second
        cells = largest_terms(speed), *(f"{n:.1f}" for n in numbers), aim(speed, aims.get(work))
        return [f"{model}, {recipe}", label, *cells]

    rows = [["Checkpoint", "Work", "Largest terms", "GB a pass", "ms a pass", "tok/s", "Aim"]]
    for (model, recipe), aims in PROJECTED.items():
        projection = Projection(real.workload(model, recipe), M3_ULTRA)
        speeds = {"plain": projection.decode(), "chat": projection.chat()}
        if projection.workload.markov_head:
            speeds["code"] = projection.drafted(DSPARK_CODE)
        rows += [row(work, speed, aims) for work, speed in speeds.items()]
    return rows
