"""Counts our kernels for the cost model, and rewrites its counted.json."""

import json
import re

from benchmarks.cost_model.profile import COUNTED, counted
from benchmarks.cost_model.workload import Workload
from devtools.arithmetic import matvecs, tiles
from devtools.attention.counts import MODELS, index_rounding, indexer_loop
from devtools.graphcount import as_on_a_gpu
from devtools.graphcount.buffers import count_command_buffers
from devtools.graphcount.ours import Ours
from devtools.graphcount.rounds import drafting_at
from devtools.graphcount.sizes import measure_sizes
from devtools.graphcount.tape import Array
from devtools.graphcount.work import collapses_repeated, key_bytes_loaded, weight_bytes_named
from mlx_hyds.runtime.command_buffers import LIMITS

from .checkpoints import RealSize

CONTEXT, CHUNK = 8192, 2048
ROWS = {"project": (1, 2, 4, 6, 8), "experts": (1, 2, 4)}
FORMATS = {"project": matvecs.FORMATS, "experts": matvecs.FORMATS | matvecs.TRELLIS_FORMATS}
INT8_FORMATS = {name: form for name, form in FORMATS["experts"].items() if form.int8_group}


def report(real: RealSize) -> None:
    with as_on_a_gpu():
        models = [real.load(name, "lossless") for name in ("Flash", "Hy4")]
        counts = {"models": {ours.model.config.model_type: count_profile(ours) for ours in models}}
    for kernel in ROWS:
        counts[kernel] = {name: count_operations(kernel, name) for name in FORMATS[kernel]}
    counts["int8"] = {name: count_int8_slots(name) for name in INT8_FORMATS}
    counts["int8 indexer"] = {
        str(x.index_heads): count_int8_indexer(x.index_heads) for x in MODELS.values()
    }
    lists_on_one_line = re.sub(r"(?<=[\d[\],])\s+(?=[\d[\]])", "", json.dumps(counts, indent=2))
    COUNTED.write_text(lists_on_one_line + "\n")
    counted.cache_clear()


def count_profile(ours: Ours) -> dict[str, float]:
    """The fields of the cost model's `Profile` that are counts."""
    config, session = ours.model.config, ours.at(CONTEXT)
    layers = config.num_hidden_layers
    chain = session.launches_per_token(1).chain
    measure_sizes(tape := session.tape(1))
    repeated = collapses_repeated(tape)
    counts = {
        "dependent_launches": chain / layers,
        "prefill_launches": session.launches(1, CHUNK).chain / layers,
        "command_buffers": count_command_buffers(tape, *LIMITS.values()) / layers,
        "key_loads": key_bytes_loaded(tape) / (2 * config.keys_seen(CONTEXT).attended),
        "fused_launches": len(repeated) / layers,
        "repeated_bytes": sum(repeated) // layers,
    }
    return {name: round(count, 2) for name, count in counts.items()}


def count_drafter_bytes(ours: Ours, drafts: int) -> float:
    """The weights that a round reads beyond the trunk's, with the published overlap."""
    config, work = ours.model.config, Workload.of_model(ours.model)
    rows = config.draft_block if work.markov_head else 1

    def share(weight: Array) -> float:
        stacked = len(weight.shape) == 3 and weight.shape[0] == config.n_routed_experts
        return work.distinct_experts(rows) / config.n_routed_experts if stacked else 1

    trunk = weight_bytes_named(ours.at(CONTEXT).tape(1), share)
    with drafting_at(ours.at(CONTEXT), drafts) as session:
        return weight_bytes_named(session.tape(1), share) - trunk


def count_int8_slots(format_name: str) -> list[float]:
    """The issue slots for each weight: those of a tile, and those of each of its rows."""
    rows = tiles.TILE_ROWS // 2
    half, full = (
        tiles.of_tile(INT8_FORMATS[format_name], n, int8=True).slots for n in (rows, 2 * rows)
    )
    return [round(2 * half - full, 2), round((full - half) / rows, 3)]


def count_int8_indexer(heads: int) -> list[float]:
    """The issue slots of its loop over those of the 16-bit one, and those that round a vector."""
    narrow, wide = indexer_loop(heads, int8=True), indexer_loop(heads, tensor_units=True)
    return [round(narrow.slots / wide.slots, 3), round(index_rounding().slots)]


def count_operations(kernel: str, format_name: str) -> list[list[float]]:
    """For each number of rows: that number, the operations a weight, and those for each output."""
    form, table = FORMATS[kernel][format_name], []
    for rows in ROWS[kernel]:
        if kernel == "project":
            loop, whole = matvecs.of_project(form, rows)  # most inputs take no norm
        else:
            loop, whole = matvecs.of_experts(form, rows)
        per_output = (whole.operations - loop.operations) * matvecs.WIDTH
        table.append([rows, round(loop.operations, 2), round(per_output)])
    return table
