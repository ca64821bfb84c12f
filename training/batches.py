"""Dialogues as token ids, in batches of like length."""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_hyds.plugin.tokenizer import ChatTokenizer
from training.dialogues import dialogue

LONGEST = 256


class Batch(NamedTuple):
    tokens: np.ndarray  # [B, L], padded on the right
    replied: np.ndarray  # bool [B, L]: the tokens that the model itself would have written

    def at_replies(self, values: mx.array) -> tuple[mx.array, mx.array]:
        """The rows of `values` [B, L, D] that predict a reply's tokens, and those tokens."""
        row, position = np.nonzero(self.replied[:, 1:])
        targets = self.tokens[row, position + 1]
        return values.flatten(0, 1)[mx.array(row * values.shape[1] + position)], mx.array(targets)


def batches(
    tokenizer: ChatTokenizer, rng: Random, most_turns: int, size: int, **mix: float
) -> Iterator[Batch]:
    """Without end, each of about `size` tokens."""
    while True:
        dialogues = (dialogue(rng, rng.randint(1, most_turns), **mix) for _ in range(256))
        rows = [tokenizer.apply_chat_template(each.messages, **each.options) for each in dialogues]
        rows = sorted((row[:LONGEST] for row in rows), key=len)
        groups = []
        while rows:
            count = max(1, size // len(rows[-1]))
            groups.append(rows[-count:])
            del rows[-count:]
        rng.shuffle(groups)
        yield from (batch_of(group, tokenizer) for group in groups)


def batch_of(rows: list[list[int]], tokenizer: ChatTokenizer) -> Batch:
    """In both formats a prompt ends with a control token and one or two think tags."""
    tags = {*tokenizer.think_start_tokens, *tokenizer.think_end_tokens}
    controls = {number for token, number in tokenizer.get_added_vocab().items() if "｜>" in token}
    tokens = np.full((len(rows), max(map(len, rows))), tokenizer.eos_token_id, np.int32)
    replied = np.zeros(tokens.shape, bool)
    for number, row in enumerate(rows):
        tokens[number, : len(row)] = row
        replying = False
        for position, token in enumerate(row):
            if token in tags and row[position - 1] in controls | tags:
                replying = True
            elif replying:
                replied[number, position] = True
                replying = token != tokenizer.eos_token_id
    return Batch(tokens, replied)
