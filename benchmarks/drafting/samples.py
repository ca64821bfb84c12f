"""The samples' trained drafters through stock `mlx_lm.generate`, on newly drawn dialogues."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import mlx_lm

from devtools.drafting import sample_replies
from mlx_hyds.tools.demo import TITLES, convert_sample

DIALOGUES = 40


def rows() -> Iterator[list[str]]:
    yield ["Sample", "Drafts", "Rounds", "Accepted", "Tokens a round", "Same text"]
    for model_type in TITLES:
        with tempfile.TemporaryDirectory() as scratch:
            model, tokenizer = mlx_lm.load(str(convert_sample(model_type, Path(scratch))))
        model.draft_depth = 0
        plain = sample_replies(model, tokenizer, DIALOGUES)
        for depth in (1, 3, 5):
            model.draft_depth = depth
            replies = sample_replies(model, tokenizer, DIALOGUES)
            stats, same = model.drafting.take_stats(), sum(map(str.__eq__, replies, plain))
            yield [
                *(f"{model_type}, {type(model.drafter).__name__}", str(depth), str(stats.rounds)),
                *(f"{stats.acceptance:.0%}", f"{1 + stats.accepted / stats.rounds:.2f}"),
                f"{same} of {DIALOGUES}",
            ]
