"""The speed of a streamed Flash, from recorded routing replayed on a simulated Mac.

docs/performance.md has the method.
"""

import os
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from benchmarks.cost_model.chips import M4_MAX, M5_PRO
from benchmarks.cost_model.projection import CONTEXT, Projection
from benchmarks.cost_model.workload import Workload
from benchmarks.large_models.witness import routing
from benchmarks.large_models.witness.long_prompt import LONG_PROMPT, a_long_prompt
from benchmarks.large_models.witness.machine import Machine
from benchmarks.large_models.witness.replay import BUILD_SECONDS, SCHEDULE_SECONDS, Replay, Work
from devtools.graphcount.ours import hollow_conversion
from devtools.releases import load, sparse_release
from mlx_hyds.converter.plan.fit import plan_to_fit
from mlx_hyds.converter.source import open_source
from mlx_hyds.mac import Mac
from mlx_hyds.offload.residency import Residency
from mlx_hyds.offload.streaming import kinds_of

SMALL_M4_MAX = replace(M4_MAX, cores=32, bandwidth=M4_MAX.bandwidth * 410 / 546)
MACS = [(M5_PRO, 64, 11e9), (M4_MAX, 64, 5.5e9), (SMALL_M4_MAX, 36, 5.5e9)]  # GiB; the SSD's B/s
# A text's tokens are a prompt, steps that are not timed, steps that are, and a tool's result.
PROMPT, SETTLING, TIMED, RESULT = 632, 64, 128, 200
# With a tenth of its experts held, Flash found 60% of them in 220 tokens (ds4#848).
PUBLISHED_HELD, PUBLISHED_TOKENS = 0.1, 220


def hit_rate(chosen: np.ndarray, held: float = PUBLISHED_HELD) -> float:
    """Of a text's last `PUBLISHED_TOKENS` steps, after as many that fill the pool."""
    layers = chosen.shape[1]
    experts = layers * routing.EXPERTS
    residency = Residency(experts, int(held * experts), layers)
    numbers = chosen + routing.EXPERTS * np.arange(layers)[:, None]
    for steps in np.split(numbers[-2 * PUBLISHED_TOKENS :], 2):
        residency.hits = residency.misses = 0
        for needed in steps.reshape(-1, routing.CHOSEN):
            residency.use(needed)
            slots = residency.slot_of[needed]
            residency.admit(needed[slots < 0], set(slots.tolist()))
    return residency.hits / (residency.hits + residency.misses)


def a_turn(replay, passes, chosen) -> list[str]:
    """A prompt, a reply and a tool's result, priced at `CONTEXT`."""
    machine, residency = replay.machine, replay.pool.residency
    step, position = Work.of(passes, passes.step(CONTEXT), 1), 0

    def advance(tokens, times=1):
        nonlocal position
        work = step if tokens == 1 else Work.of(passes, passes.chunk(CONTEXT, tokens), tokens)
        before = counters()
        for _ in range(times):
            rows, position = slice(position, position + tokens), position + tokens
            replay.forward(chosen[rows], work)
        return (counters() - before) / times

    def counters():
        seconds = machine.now, machine.waited, machine.python
        return np.array([*seconds, machine.disk.bytes_read, residency.hits, residency.misses])

    advance(PROMPT)
    advance(1, SETTLING)
    with patch("os.open", wraps=os.open) as opens:
        seconds, waited, python, nbytes, hits, misses = advance(1, TIMED)
    return [
        f"{1 / seconds:.1f}",
        f"{hits / (hits + misses):.0%}",
        f"{nbytes / 1e6:.0f}",
        *(f"{1e3 * each:.0f}" for each in (passes.step(CONTEXT).total, waited, python)),
        f"{replay.tuner.winner.guesses}",
        f"{opens.call_count / TIMED:g}",
        f"{advance(RESULT)[0]:.1f}",
    ]


def run(scratch):
    texts, release = routing.recorded(), sparse_release(scratch / "release", "flash-0731")
    texts["Zipf"] = routing.zipf(texts["prose"])
    rates = (f"{text} {hit_rate(chosen):.0%}" for text, chosen in texts.items())
    print(f"Hit rates with a tenth held, where Flash's is 60%: {', '.join(rates)}\n")
    print(
        "| Mac | Text | tok/s with scheduling | tok/s | Hit rate | MB read | GPU ms "
        "| Waiting for the SSD | Pool's Python | Guesses | Files opened "
        f"| {RESULT} more tokens, s |\n|---|---|{'---:|' * 10}"
    )
    source, models, prefills = open_source(release), {}, []
    for chip, gib, bandwidth in MACS:
        plan = plan_to_fit(source, Mac.with_memory(gib), source.dtype)
        if (recipe := plan.recipe.name) not in models:
            hollow_conversion(release, recipe, scratch / recipe)
            models[recipe] = load(scratch / recipe, lazy=True)
        model = models[recipe]
        slots = (
            plan.pool_bytes(plan.streaming_limit) // kinds_of(model.source.weights)[0].slot_bytes
        )
        passes = Projection(Workload.of_plan(plan), chip).passes
        mac = f"{chip.name} {gib} GB, {bandwidth / 1e9:g} GB/s, "
        mac += f"{plan.share_held(plan.streaming_limit):.0%} held"
        for text, chosen in texts.items():
            turns = []
            for host in (SCHEDULE_SECONDS, BUILD_SECONDS):
                with (replay := Replay(model, slots, Machine(bandwidth), host)).simulated():
                    turns.append(a_turn(replay, passes, chosen))
            print(f"| {' | '.join([mac, text, turns[0][0], *turns[1]])} |", flush=True)
        with (replay := Replay(model, slots, Machine(bandwidth))).simulated():
            prefills.append(
                [mac, *a_long_prompt(replay, passes, [texts[text] for text in routing.TEXTS])]
            )
    print(f"\n| Mac | Chunk | Prefill of {LONG_PROMPT:,}, tok/s | Of its bound |")
    print(f"|---|{'---:|' * 3}")
    print("\n".join(f"| {' | '.join(row)} |" for row in prefills))
