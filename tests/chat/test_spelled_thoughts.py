"""An earlier turn's reasoning gives the same prompt however a client or a data set keeps it."""

import pytest

from mlx_hyds.tools.demo import WEATHER_TOOL

HI = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    ("turn", "reasoning", "content"),
    [
        ({"content": "<think>PLAN</think>Answer."}, "PLAN", "Answer."),
        ({"content": "\n<think>\nPLAN\n</think>\n\nAnswer."}, "PLAN", "Answer."),
        ({"content": "<think:opensource>PLAN</think:opensource>Answer."}, "PLAN", "Answer."),
        ({"content": [{"type": "text", "text": "<think>PLAN</think>A"}]}, "PLAN", "A"),
        ({"content": "<think>PLAN</think>A", "reasoning": "PLAN"}, "PLAN", "A"),
        ({"content": "<think></think>Answer."}, "", "Answer."),
        ({"content": "<think>PLAN, cut o"}, "PLAN, cut o", ""),
        ({"content": "A", "reasoning_details": [{"text": "PLAN"}, {"data": "x"}]}, "PLAN", "A"),
        ({"content": "A", "thinking": "PLAN"}, "PLAN", "A"),
    ],
)
def test_it_is_read_as_reasoning(tokenizer, turn, reasoning, content):
    def prompts(**fields):
        turns = [HI, {"role": "assistant", **fields}]
        as_training_data = tokenizer.apply_chat_template(turns)
        return as_training_data, tokenizer.apply_chat_template([*turns, HI], tools=[WEATHER_TOOL])

    assert prompts(**turn) == prompts(reasoning_content=reasoning, content=content)


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "user", "content": "<think>PLAN</think>Answer."},
        {"role": "assistant", "content": "Write <think>PLAN</think> first."},
        {"role": "assistant", "content": "<think> is a tag."},
        {"role": "assistant", "content": "<think>PLAN</think>Answer.", "reasoning": "Quote it."},
    ],
)
def test_other_tags_stay_text(tokenizer, turn):
    assert turn["content"] in tokenizer.apply_chat_template([HI, turn, HI], tokenize=False)
