"""Times a real reply, without drafts and with them."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from mlx_hyds.checkpoint.shards import shard_bytes
from mlx_hyds.models import budget
from mlx_hyds.plugin.load import load
from mlx_hyds.runtime.folder import find_model
from mlx_hyds.runtime.model import LoadedModel
from mlx_hyds.tools.bench.timing import stopwatch
from mlx_hyds.tools.tuner import say
from mlx_hyds.tuning.timer import Clock

# Drafts from random tokens would say nothing, so this part alone runs on text.
QUESTION = "Explain how a hash table works, and then write one in Python."
TOKENS_AFTER_CONVERSION = 64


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


def time_folder(folder: Path, clock: Clock = time.perf_counter) -> None:
    """Prints the speed of a model that has just been converted. A failure must not fail that.

    It may be meant for another Mac, or a server may be running, so it is loaded only if it fits
    both Metal's limit and the memory that is free.
    """
    try:
        room = min(budget.usable_bytes(), psutil.virtual_memory().available)
        if budget.least_bytes(find_model(folder)[1], shard_bytes(folder)) > room:
            say("the model does not fit in memory now, so it is not timed: run `mlx_hyds bench`")
            return
        say("loading the model to time a reply; Ctrl-C skips it")
        if speed := measure_drafts(*load(folder), TOKENS_AFTER_CONVERSION, clock):
            drafted = f", and {speed.drafted:,.1f} with them" if speed.drafts else ""
            say(f"measured on a short reply: {speed.plain:,.1f} tokens/s without drafts{drafted}")
        else:
            say("its reply was too short to time: run `mlx_hyds bench`")
    except (Exception, KeyboardInterrupt) as error:
        reason = str(error) or type(error).__name__
        say(f"the model is converted, but was not timed ({reason}): run `mlx_hyds bench`")
