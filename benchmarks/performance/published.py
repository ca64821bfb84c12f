"""Other engines' published speeds, beside the cost model's for them and the plan's range.

The model's rates are measurements of single kernels, and none is fitted to a whole model. But the
figures in `SEEN` were looked at while choosing among them, so only `HELD_OUT` tests it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from benchmarks.cost_model.chips import M2_ULTRA, M3_ULTRA, M4_MAX, M5_MAX, M5_ULTRA, KnownChip
from benchmarks.cost_model.profile import Profile
from benchmarks.cost_model.projection import DSPARK_CODE, Projection
from benchmarks.cost_model.workload import Workload
from devtools.releases import RELEASES
from mlx_hyds.checkpoint.formats import MXFP4, MXFP8, Affine, Dense, Format
from mlx_hyds.models import build, read_config
from mlx_hyds.models.parameters import is_routed, is_router, keeps_float32
from mlx_hyds.tuning import estimate

from .checkpoints import COMMUNITY, RealSize
from .results import Results
from .tables import Rows, publish

TOLERANCE = 0.15
K = 1024
M3_ULTRA_60 = replace(M3_ULTRA, name="M3 Ultra, 60 cores", cores=60)

BF16 = Dense(mx.bfloat16)
Q2, Q3, Q4, Q8 = (Affine(mx.bfloat16, *size) for size in ((2, 128), (3, 128), (4, 64), (8, 64)))


class Checkpoint(NamedTuple):
    """A peer's formats, as the formats of ours that have their size."""

    release: str
    experts: Format
    attention: Format
    mlp: Format
    head: Format
    compressors: Format  # and indexers


RELEASED = Checkpoint("flash-0731", MXFP4, MXFP8, MXFP8, BF16, BF16)
MXFP4_Q8 = Checkpoint("flash-0731", MXFP4, Q8, Q8, Q8, BF16)
MXFP4_Q4 = Checkpoint("flash-0731", MXFP4, Q4, Q4, Q4, Q4)
Q2_Q8 = MXFP4_Q8._replace(experts=Q2)
HY4_Q4 = Checkpoint("hy4", Q4, Q4, Q4, Q4, Q4)


@cache
def workload(checkpoint: Checkpoint) -> Workload:
    def format_of(name: str) -> Format:
        if keeps_float32(name) or is_router(name):
            return BF16 if is_router(name) else Dense(mx.float32)
        if is_routed(name):
            return checkpoint.experts
        if "compressor" in name or "indexer" in name:
            return checkpoint.compressors
        if "attn" in name:
            return checkpoint.attention
        return checkpoint.head if "lm_head" in name else checkpoint.mlp

    raw, _, drafter = RELEASES[checkpoint.release]
    arrays = tree_flatten(build(config := read_config(raw), drafter).parameters())
    return Workload.of(config, {name: (x.shape, format_of(name)) for name, x in arrays})


def _operations(form: Format, rows: float, routed: bool) -> tuple[float, float]:
    """Assumed for every peer: MLX's 4-bit matvec, and 1.2 operations for each further row."""
    return 4.3 + 1.2 * (rows - 1), 0


# ds4 reports 1,100 launches for Flash's 43 layers at 3.9 µs each, and is not on MLX. It slows by
# 110 µs a layer when its indexers start.
DS4 = Profile(
    _operations,
    dependent_launches=1100 / 43,
    prefill_launches=1100 / 43,
    command_buffers=0,
    key_loads=64,
    launch_seconds=3.9e-6,
    top_k_seconds=110e-6,
)
# Custom kernels on MLX, which we could not count. They are assumed to launch as often as ds4's.
ON_MLX = replace(
    DS4,
    command_buffers=2,
    launch_seconds=Profile.launch_seconds,
    top_k_seconds=Profile.top_k_seconds,
)
TENSORFOLD = replace(ON_MLX, shares_noise=True)
OMLX = replace(ON_MLX, indexer_share=0.66)
GMLX = replace(ON_MLX, attends_on_tensor_units=True)


def _mlx_vlm(model: str, context: int) -> Projection:
    """Its launches are counted. It uses MLX's `gather_qmm`, at 387 GB/s (mlx#4509), and matmuls."""
    checkpoint, recipe = (RELEASED, "lossless") if model == "Flash" else (HY4_Q4, COMMUNITY)
    step = Results.read().step("mlx-vlm", model, recipe, context)
    layers = workload(checkpoint).config.num_hidden_layers
    profile = replace(
        ON_MLX,
        dependent_launches=step["chain"] / layers,
        command_buffers=step["by_name"]["GatherQMM"] / layers,
        key_loads=1,
        top_k_seconds=0,
        expert_share=387 / 692,
    )
    return Projection(workload(checkpoint), M3_ULTRA, profile)


def _estimated(checkpoint: Checkpoint, chip: KnownChip, context: int) -> float:
    work = workload(checkpoint)
    return 1 / estimate.token_seconds(work.config, work.token_bytes, chip, context)


class Figure(NamedTuple):
    engine: str
    chip: KnownChip
    work: str
    published: float  # tokens a second
    project: Callable[[], float]
    span: tuple[int, int] | None = None  # of a prefill: its tokens, and those before them
    estimated: Callable[[], float] | None = None  # of a single step, by the plan's formula


class Run(NamedTuple):
    """Each method pairs a published speed with its projection."""

    engine: str
    chip: KnownChip
    checkpoint: Checkpoint
    profile: Profile

    def _figure(self, work: str, published: float, speed: Callable[[Projection], float]) -> Figure:
        def project() -> float:
            return speed(Projection(workload(self.checkpoint), self.chip, self.profile))

        return Figure(self.engine, self.chip, work, published, project)

    def decode(self, context: int, published: float) -> Figure:
        work = f"decode at {context:,}"
        figure = self._figure(work, published, lambda p: p.decode(context).tokens_per_second)
        return figure._replace(estimated=partial(_estimated, self.checkpoint, self.chip, context))

    def verify(self, rows: int, milliseconds: float) -> Figure:
        work, published = f"verify {rows} rows", rows * 1e3 / milliseconds
        return self._figure(work, published, lambda p: rows / p.passes.step(512, rows).total)

    def batch(self, requests: int, published: float) -> Figure:
        work = f"{requests} requests"
        return self._figure(work, published, lambda p: p.decode(512, requests).tokens_per_second)

    def chat(self, published: float) -> Figure:
        return self._figure("chat, drafts", published, lambda p: p.chat(512).tokens_per_second)

    def code(self, published: float) -> Figure:
        return self._figure(
            "code, drafts", published, lambda p: p.drafted(DSPARK_CODE, 512).tokens_per_second
        )

    def prefill(self, tokens: int, published: float, end: int | None = None) -> Figure:
        """A whole prompt or, with `end`, the `tokens` before that position."""
        start = (end or tokens) - tokens
        work = f"prefill at {end:,}" if end else f"prefill {tokens:,}"
        figure = self._figure(work, published, lambda p: p.prefill(tokens, start).tokens_per_second)
        return figure._replace(span=(tokens, start))


def mlx_vlm(model: str, context: int, published: float) -> Figure:
    def project() -> float:
        return _mlx_vlm(model, context).decode(context).tokens_per_second

    figure = Figure(f"mlx-vlm, {model}", M3_ULTRA, f"decode at {context:,}", published, project)
    checkpoint = RELEASED if model == "Flash" else HY4_Q4
    return figure._replace(estimated=partial(_estimated, checkpoint, M3_ULTRA, context))


# From antirez/ds4 (speed-bench/, docs/PERFORMANCE.md, and numbers 755 and 779), ashhart/TensorFold
# (docs/recipes/deepseek-v4-flash.md), asher/gmlx (docs/benchmarks.md), jundot/omlx
# (docs/experimental/deepseek_v4_ane_prefill.md) and Blaizzy/mlx-vlm (for Flash, number 2097).
ds4 = Run("ds4, mxfp4", M3_ULTRA, MXFP4_Q8, DS4)
ds4_2bit = Run("ds4, 2-bit", M3_ULTRA, Q2_Q8, DS4)
ds4_m5 = ds4_2bit._replace(chip=M5_MAX)
ds4_pro = ds4_2bit._replace(engine="ds4, Pro, 2-bit", checkpoint=Q2_Q8._replace(release="pro"))
tensorfold = Run("TensorFold", M3_ULTRA_60, MXFP4_Q4, TENSORFOLD)
omlx = Run("oMLX", M3_ULTRA, RELEASED, OMLX)
gmlx = Run("gmlx, 2-bit", M5_MAX, Q2_Q8, GMLX)
gmlx_3bit = Run("gmlx, 3-bit", M5_MAX, Q2_Q8._replace(experts=Q3), GMLX)
# From fireside-labs/m5-ultra-llm-benchmarks.
omlx_m5 = Run("oMLX, 4-bit", M5_ULTRA, MXFP4_Q4, OMLX)
ds4_m4, ds4_m2 = (ds4_2bit._replace(chip=chip) for chip in (M4_MAX, M2_ULTRA))

SEEN = [
    *(ds4.decode(*figure) for figure in ((128, 45.7), (2 * K, 43.4), (8 * K, 38.7))),
    tensorfold.decode(512, 45),
    mlx_vlm("Flash", 512, 32.0),
    ds4.prefill(2 * K, 662),
    *(gmlx.prefill(*figure) for figure in ((200_000, 603), (300_000, 542), (500_000, 441))),
]
HELD_OUT = [
    mlx_vlm("Flash", 8 * K, 27.6),
    mlx_vlm("Hy4", 512, 13.8),
    mlx_vlm("Hy4", 8 * K, 12.8),
    *(ds4_2bit.decode(*figure) for figure in ((2 * K, 44.5), (64 * K, 34.5))),
    ds4_m5.decode(2 * K, 45.3),
    ds4_pro.decode(2 * K, 12.4),
    *(gmlx.decode(*figure) for figure in ((512, 42.6), (4 * K, 38.8), (300_000, 27.6))),
    *(tensorfold.verify(rows, 21 + 7 * (rows - 1)) for rows in (4, 6)),
    tensorfold.chat(49),
    tensorfold.code(70.8),
    *(ds4.prefill(*figure) for figure in ((32, 112), (128, 276), (512, 513))),
    ds4.prefill(2 * K, 593, end=8 * K),
    ds4_2bit.prefill(2 * K, 391, end=64 * K),
    *(omlx.prefill(*figure) for figure in ((4 * K, 636), (32 * K, 596))),
    *(tensorfold.prefill(*figure) for figure in ((2 * K, 444), (32 * K, 362), (128 * K, 260))),
    ds4_m5.prefill(2 * K, 790),
    *(ds4_m5.prefill(2 * K, speed, end) for speed, end in ((557, 32 * K), (399, 64 * K))),
    *(gmlx.prefill(*figure) for figure in ((4 * K, 784), (50_000, 766))),
    *(gmlx_3bit.decode(*figure) for figure in ((512, 34.9), (4 * K, 32.5))),
    gmlx_3bit.prefill(4 * K, 572),
    *(ds4_m4.decode(*figure) for figure in ((2 * K, 26.8), (32 * K, 24.5))),
    ds4_m4.prefill(2 * K, 344),
    *(ds4_m2.decode(*figure) for figure in ((2 * K, 29.2), (64 * K, 23.5))),
    ds4_m2.prefill(2 * K, 321),
    ds4_m5.code(63),
    tensorfold.batch(4, 63),
    omlx_m5.decode(10_000, 34.8),
    omlx_m5.chat(42.5),
    omlx_m5.code(63.1),
    omlx_m5.prefill(10_000, 1368),
]


def decoding_ratios() -> list[float]:
    """Published over projected speed, for each held-out figure that is not of a prefill."""
    return [figure.published / figure.project() for figure in HELD_OUT if not figure.span]


def report(_: RealSize) -> None:
    publish("estimates", _estimates(), text_columns=3)
    publish("published", _errors(), text_columns=3)


def _estimates() -> Rows:
    """A row for each engine and chip: its single steps beside the plan's range, bold if outside."""
    steps = defaultdict(list)
    for figure in (each for each in SEEN + HELD_OUT if each.estimated):
        high = figure.estimated()
        speed = f"{figure.published:.1f}"
        if not estimate.LOW_END * high <= figure.published <= high:
            speed = f"**{speed}**"
        context = figure.work.removeprefix("decode ")
        steps[figure.engine, figure.chip.name].append(
            f"{speed} {context} ({estimate.speed_range(1 / high)})"
        )
    texts = [text for each in steps.values() for text in each]
    inside = sum(not text.startswith("*") for text in texts)
    heading = ["Engine", "Chip", f"Published tok/s (the range): {inside} of {len(texts)} inside"]
    return [heading, *([*run, "; ".join(texts)] for run, texts in steps.items())]


def _errors() -> Rows:
    """A row for each engine and chip: the error on each held-out figure, in bold if too large."""
    errors = defaultdict(list)
    for figure in HELD_OUT:
        error = figure.project() / figure.published - 1
        text = f"{figure.work} {error:+.0%}"
        errors[figure.engine, figure.chip.name].append(
            f"**{text}**" if abs(error) > TOLERANCE else text
        )
    close = sum(not text.startswith("*") for texts in errors.values() for text in texts)
    heading = [
        "Engine",
        "Chip",
        f"Projected against published: {close} of {len(HELD_OUT)} within 15%",
    ]
    return [heading, *([*run, "; ".join(texts)] for run, texts in errors.items())]
