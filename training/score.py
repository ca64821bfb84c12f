"""`python -m training.score FOLDER` measures a converted sample on newly drawn dialogues."""

import argparse
from collections import defaultdict
from pathlib import Path
from random import Random

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm import load

from mlx_hyds.engine.options import Sampling
from mlx_hyds.plugin.tokenizer import ChatTokenizer
from training.batches import LONGEST, batch_of
from training.dialogues import Dialogue, dialogue

SEED = 1000  # one that training does not use


def score(
    model: nn.Module, tokenizer: ChatTokenizer, chat: Dialogue, temperature: float
) -> tuple[bool, float] | None:
    """Whether greedy decoding gives the last exchange exactly, and the chance that sampling does.

    None if it has no one right reply, or is longer than any that was trained.
    """
    last = max(i for i, message in enumerate(chat.messages) if message["role"] == "user")
    question = chat.messages[last]["content"]
    tokens = tokenizer.apply_chat_template(chat.messages, **chat.options)
    if len(tokens) > LONGEST or (chat.last_task == "story" and "about" not in question):
        return None
    batch = batch_of([tokens], tokenizer)
    asked = tokenizer.apply_chat_template(chat.messages[: last + 1], **chat.options)
    batch.replied[:, : len(asked)] = False
    logits, targets = batch.at_replies(model(mx.array(batch.tokens)))
    surprise = nn.losses.cross_entropy(logits / temperature, targets, reduction="sum")
    return bool(mx.all(logits.argmax(axis=-1) == targets)), float(mx.exp(-surprise))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m training.score", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dialogues", type=int, default=400)
    args = parser.parse_args()
    model, tokenizer = load(str(args.folder))
    temperature = Sampling.of_checkpoint(args.folder).temp
    rng, by_task = Random(SEED), defaultdict(list)
    for _ in range(args.dialogues):
        chat = dialogue(rng, rng.randint(1, 6))
        if result := score(model, tokenizer, chat, temperature):
            by_task[chat.last_task].append(result)
    print(f"{'task':10} {'count':>5} {'greedy':>7} {'sampled':>7}")
    everything = [result for results in by_task.values() for result in results]
    for task, results in [*sorted(by_task.items()), ("all", everything)]:
        greedy, sampled = np.mean(results, axis=0)
        print(f"{task:10} {len(results):5} {greedy:7.1%} {sampled:7.1%}")


if __name__ == "__main__":
    main()
