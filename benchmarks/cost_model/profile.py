"""How an engine's kernels do the work: the half of the projection that is about code."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from mlx_hyds.checkpoint.formats import Format
from mlx_hyds.engine.chunks import MAX_CHUNK
from mlx_hyds.models import Config
from mlx_hyds.models.drafter import DRAFT_HEAD, MARKOV_CANDIDATES
from mlx_hyds.ops.experts import MAX_CHOICES
from mlx_hyds.ops.runtime.linears import MAX_ROWS

COUNTED = Path(__file__).with_name("counted.json")  # by `python -m benchmarks.performance`


@dataclass(frozen=True)
class Profile:
    """The defaults are published measurements of kernels on an M3 Ultra, or estimates from them."""

    # A matvec's operations for each weight and for each output, given its format, its rows of
    # input and whether it is a routed expert.
    operations: Callable[[Format, float, bool], tuple[float, float]]
    # These three are for each layer. A launch is dependent if it waits for the one before.
    dependent_launches: float
    prefill_launches: float  # dependent ones too
    command_buffers: float  # of a decoding step
    key_loads: float  # by how many threadgroups each key is loaded, for one query

    # For each layer: the launches that `hyper_project` saves a lone row, and the bytes that its
    # threadgroups load again for that. Several rows are charged the launches instead.
    fused_launches: float = 0
    repeated_bytes: float = 0

    launch_seconds: float = 6e-6  # MLX, in a real layer: 5 to 7 µs (DankAttn)
    top_k_seconds: float = 20e-6  # an estimate: one threadgroup, and over a dozen barriers
    expert_share: float = 585 / 692  # of the bandwidth (ds4's speed-bench)

    matvec_rows: int = 8  # more take a matrix product
    # How many choices of experts, shared ones included, its matvecs can group by expert. With None,
    # only each `matvec_rows` rows share theirs, until there are enough for MLX's sorted matmul.
    matvec_choices: int | None = None

    # Shares of the peak FLOPS without tensor units. oMLX's kernels reach 0.25 to 0.42, and 0.66.
    attention_share: float = 0.35
    indexer_share: float = 0.53
    attends_on_tensor_units: bool = False
    chunk: int = 2048  # tokens of a prompt
    # Rows that MLX's sorted matmul wastes on each expert, without and with tensor units. It reaches
    # 14.2 TFLOPS with 43 rows (mlx#4246), and on an M5 Max 14 with 24 (oMLX).
    expert_padding: tuple[float, float] = (19, 58)
    tiles_experts: bool = False  # whether our `sorted_experts` kernels take its place
    # The issue slots of our int8 loop for each weight, given its format: for a tile of rows, and
    # for each row, its product included. None if the engine has no int8 products.
    int8_slots: Callable[[Format], tuple[float, float]] | None = None
    # Of an indexer on int8: its loop's slots over the 16-bit loop's, and those that round a vector.
    int8_indexer: tuple[float, float] | None = None

    # A round of drafts.
    draft_head: Format | None = None  # None for the trunk's own
    markov_candidates: int | None = None  # None for the whole vocabulary
    shares_noise: bool = False  # whether drafts are drawn with the sampler's noise
    idle_seconds: float = 4e-3  # an estimate: the GPU waits while the host builds the round


@cache
def counted() -> dict:
    return json.loads(COUNTED.read_text("utf-8"))


def our_profile(config: Config) -> Profile:
    """The engine and the kernels of this package, on a Mac with memory to spare."""
    counts = counted()["models"][config.model_type]
    return Profile(
        _our_operations,
        **counts,
        matvec_rows=MAX_ROWS,
        matvec_choices=MAX_CHOICES,
        attends_on_tensor_units=True,
        chunk=MAX_CHUNK,
        tiles_experts=True,
        int8_slots=_our_int8_slots,
        int8_indexer=counted()["int8 indexer"].get(str(config.index_n_heads)),
        draft_head=DRAFT_HEAD,
        markov_candidates=MARKOV_CANDIDATES,
        shares_noise=True,
        idle_seconds=1e-3,  # an estimate: the next drafts run while the host builds their verify
    )


def stock_profile(config: Config) -> Profile:
    """The same under `mlx_lm.generate`, whose rounds are the engine's.

    Each takes 0.13 ms more of the host, timed on Linux, and about three more command buffers.
    """
    ours = our_profile(config)
    return replace(ours, idle_seconds=ours.idle_seconds + 0.2e-3)


def _name(form: Format) -> str:
    """A format's name in counted.json."""
    name = {"dense": "bfloat16"}.get(form.mode, form.mode)
    return f"{name} {form.bits}" if form.mode in ("affine", "trellis") else name


def _our_int8_slots(form: Format) -> tuple[float, float]:
    per_tile, per_row = counted()["int8"][_name(form)]
    return per_tile, per_row


def _our_operations(form: Format, rows: float, routed: bool) -> tuple[float, float]:
    table: Mapping[str, list] = counted()["experts" if routed else "project"]
    if (
        name := _name(form)
    ) not in table:  # a format that was not counted is priced as the dearest that was
        name = max(table, key=table.__getitem__)
    counted_rows, *counts = zip(*table[name], strict=True)
    tiles = max(rows / counted_rows[-1], 1)
    per_weight, per_output = (tiles * float(np.interp(rows, counted_rows, n)) for n in counts)
    return per_weight, per_output
