from random import Random

import mlx_lm
import pytest

from mlx_hyds.tools.demo import TITLES, convert_sample
from training.dialogues import dialogue
from training.score import SEED


def greedy_replies(model, tokenizer, count):
    """A sample model's greedy replies to `count` newly drawn questions."""
    rng, replies = Random(SEED), []
    for chat in (dialogue(rng, 1) for _ in range(count)):
        asked = [message["role"] for message in chat.messages].index("user") + 1
        prompt = tokenizer.apply_chat_template(
            chat.messages[:asked], add_generation_prompt=True, **chat.options
        )
        replies.append(mlx_lm.generate(model, tokenizer, prompt, max_tokens=100))
    return replies


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TITLES)
def test_trained_drafters_pay_through_stock_mlx_lm(model_type, tmp_path, monkeypatch):
    model, tokenizer = mlx_lm.load(str(convert_sample(model_type, tmp_path)))
    model.draft_depth = 0
    undrafted = greedy_replies(model, tokenizer, 3)
    model.draft_depth = 3
    monkeypatch.setattr("mlx_hyds.draft.lookup.History.match", lambda *_: None)
    assert greedy_replies(model, tokenizer, 3) == undrafted
    assert model.drafting.stats.tokens_per_pass >= 1.8
