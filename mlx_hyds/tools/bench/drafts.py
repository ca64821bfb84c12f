"""What drafting gains on a real reply."""

from dataclasses import dataclass
from typing import Any

from mlx_hyds.runtime.model import LoadedModel
from mlx_hyds.tools.bench.timing import stopwatch
from mlx_hyds.tuning.timer import Clock

# Drafts from random tokens would say nothing, so this part alone runs on text.
QUESTION = "Explain how a hash table works, and then write one in Python."


@dataclass(frozen=True)
class DraftGain:
    tokens: int
    plain: float  # tokens a second, without drafts
    drafted: float
    gain: float
    drafts: int
    acceptance: float
    tokens_per_pass: float


def measure_drafts(
    model: LoadedModel, tokenizer: Any, tokens: int, clock: Clock
) -> DraftGain | None:
    """A greedy reply without drafts, then as MLX_HYDS_DRAFT says. None if it is too short."""
    prompt = tokenizer.encode(QUESTION)
    if tokenizer.has_chat_template:
        messages = [{"role": "user", "content": QUESTION}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    replies = []
    for drafts in (False, True):
        with stopwatch(model, tokenizer, clock, drafts=drafts) as watch:
            watch.reply(prompt, tokens)  # makes the traces, and lets `auto` find its depth
            replies.append(watch.reply(prompt, tokens))
    slow, fast = replies
    if not slow.decode or not fast.decode:
        return None
    counts = fast.statistics.drafts
    speeds = slow.decode, fast.decode, fast.decode / slow.decode
    return DraftGain(
        len(fast.tokens), *speeds, counts.drafted, counts.acceptance, counts.tokens_per_pass
    )
