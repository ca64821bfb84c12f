"""Prefill: our counts beside their bars, and the projected speeds beside the published ones."""

from functools import cache
from statistics import fmean

from devtools.attention.counts import attention_share, flops_ratio, indexer_share
from devtools.graphcount import as_on_a_gpu
from devtools.graphcount.ours import LONGEST, Ours
from devtools.graphcount.sizes import measure_sizes
from devtools.graphcount.tape import Array
from devtools.graphcount.work import weight_bytes_loaded, weight_bytes_named, weight_flops
from mlx_hyds.models.budget import scratch_bytes
from mlx_hyds.speed.profile import our_profile
from mlx_hyds.speed.projection import Projection
from mlx_hyds.speed.workload import Workload
from mlx_hyds.tuning.chip import M3_ULTRA, M5_MAX

from .checkpoints import RealSize
from .published import HELD_OUT, SEEN, K
from .tables import Rows, aim, bar, largest_terms, publish

PROMPTS, TURNS, CONTEXT = (2 * K, 32 * K, 256 * K), (32, 128, 512), 8 * K
# Whole prompts, with the tokens a second that we aim for.
PROJECTED = [
    ("Flash", "lossless", M5_MAX, {2 * K: 1200, 32 * K: None, 256 * K: 800}),
    ("Flash", "lossless", M3_ULTRA, {2 * K: 720, 32 * K: None, 256 * K: None}),
    ("Hy4", "all 4-bit", M3_ULTRA, dict.fromkeys(PROMPTS)),
]


def report(real: RealSize) -> None:
    publish("prefill speeds", _speeds(real), text_columns=4)
    publish("prefill peers", _beside_peers(real), text_columns=3)
    rows = [["Counted", "Now", "At most", "Met"]]
    for name in ("Flash", "Hy4"):
        rows += _counts(name, real)
    publish("prefill", rows)


def _counts(name: str, real: RealSize) -> Rows:
    ratios = [flops_ratio(name.lower(), prompt) for prompt in PROMPTS]
    with as_on_a_gpu():
        ours = real.load(name, "lossless")
        rows = [_flops(name, ours, *case) for case in zip(PROMPTS, ratios, strict=True)]
        rows += _traffic(name, ours)
    for kernel, share in (("attention", attention_share), ("indexer", indexer_share)):
        what = f"{name}: % of the {kernel} loop's issue slots that are not matrix operations"
        rows.append(bar(what, 100 * (1 - share(name.lower())), 15))
    return rows


def _flops(name: str, ours: Ours, prompt: int, for_keys: float) -> list[str]:
    tokens = min(our_profile(ours.model.config).chunk, prompt)
    needed = _flops_needed(ours, prompt, tokens)
    for_weights = _flops_issued(ours, tokens) / needed[0]
    parts = f"weights {for_weights:.2f}, keys {for_keys:.2f}"
    what = f"{name}: FLOPs issued over needed at {prompt // K}K ({parts})"
    return bar(what, fmean((for_weights, for_keys), needed), 1.15)


def _traffic(name: str, ours: Ours) -> Rows:
    config, rows = ours.model.config, []
    for turn in TURNS:
        what = f"{name}: weight bytes over the least, turn of {turn}"
        rows.append(bar(what, _weights_over_least(ours, turn), 1.1))
    if name == "Flash":
        launches = ours.at(CONTEXT).launches(1, 200).total
        rows.append(bar("Flash: launches for 200 more tokens at 8K", launches, 1500, ",.0f"))
    chunk = our_profile(config).chunk
    scratch = measure_sizes(ours.at(LONGEST - chunk).tape(1, chunk)).peak_scratch
    what = f"{name}: scratch for {chunk:,} tokens at 1M, over the budget's"
    return [*rows, bar(what, scratch / scratch_bytes(config, chunk), 1)]


def _flops_needed(ours: Ours, prompt: int, tokens: int) -> tuple[float, float]:
    """By the last `tokens` of a prompt: for the weights, and for attention and the indexer."""
    config, work = ours.model.config, Workload.of_model(ours.model)
    copies = {True: config.num_experts_per_tok, False: 1}
    weights = sum(part.weights * copies[part.routed] for part in work.trunk + work.head)
    keys = sum(
        config.num_attention_heads * (seen.attended + seen.values)
        + config.index_n_heads * seen.scored
        for seen in (config.keys_seen(prompt - row) for row in range(tokens))
    )
    return 2 * tokens * weights, 2 * keys


@cache
def _flops_issued(ours: Ours, tokens: int) -> float:
    """For the weights of a chunk, with all its logits."""
    tape = ours.at(CONTEXT).tape(1, tokens, logits=True)
    return weight_flops(tape, our_profile(ours.model.config).expert_padding[0])


def _weights_over_least(ours: Ours, turn: int) -> float:
    """Tokens choose their experts at random."""
    experts, chosen = ours.model.config.n_routed_experts, ours.model.config.num_experts_per_tok

    def share(weight: Array) -> float:
        stacked = len(weight.shape) == 3 and weight.shape[0] == experts
        return 1 - (1 - chosen / experts) ** turn if stacked else 1

    tape = ours.at(CONTEXT).tape(1, turn)
    return weight_bytes_loaded(tape, share) / weight_bytes_named(tape, share)


def _speeds(real: RealSize) -> Rows:
    rows = [["Checkpoint", "Chip", "Prompt", "Largest terms", "tok/s", "Aim"]]
    for model, recipe, chip, aims in PROJECTED:
        for prompt, least in aims.items():
            speed = Projection(real.workload(model, recipe), chip).prefill(prompt)
            labels = f"{model}, {recipe}", chip.name, f"{prompt // K}K", largest_terms(speed)
            rows.append([*labels, f"{speed.tokens_per_second:,.0f}", aim(speed, least)])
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
