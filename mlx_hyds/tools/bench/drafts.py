"""What drafting gains on a real reply."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mlx_lm.generate import stream_generate

from mlx_hyds.plugin.model import Model
from mlx_hyds.plugin.room import unweighed
from mlx_hyds.tools.bench.timing import Clock

# Drafts from random tokens would say nothing, so this part alone runs on text.
QUESTION = "Explain how a hash table works, and then write one in Python."


@dataclass(frozen=True)
class Drafts:
    tokens: int
    plain: float  # tokens a second
    drafted: float
    gain: float
    drafts: int
    acceptance: float
    tokens_per_pass: float


@contextmanager
def without_drafts(model: Model) -> Iterator[None]:
    depth, model.draft_depth = model.draft_depth, 0
    try:
        yield
    finally:
        model.draft_depth = depth


def measure_drafts(model: Model, tokenizer: Any, tokens: int, clock: Clock) -> Drafts | None:
    """A greedy reply without drafts, then as MLX_HYDS_DRAFT says. None if it is too short."""
    prompt = QUESTION
    if tokenizer.has_chat_template:
        messages = [{"role": "user", "content": QUESTION}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)

    def reply() -> list[float]:
        cache = model.make_cache()
        steps = stream_generate(unweighed(model), tokenizer, prompt, tokens, prompt_cache=cache)
        return [clock() for _ in steps]

    with without_drafts(model):
        plain = reply()
    reply()  # compiles the verify kernels, and lets `auto` find its depth
    model.drafting.take_stats()
    drafted = reply()
    stats = model.drafting.take_stats()
    if min(len(plain), len(drafted)) < 2:
        return None
    slow, fast = ((len(times) - 1) / (times[-1] - times[0]) for times in (plain, drafted))
    return Drafts(
        len(drafted),
        slow,
        fast,
        fast / slow,
        stats.drafted,
        stats.acceptance,
        stats.tokens_per_pass,
    )
