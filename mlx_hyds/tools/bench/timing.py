"""Times one turn of a conversation: a prompt, then a reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step, generation_stream

from mlx_hyds.plugin.model import Model

Clock = Callable[[], float]


@dataclass(frozen=True)
class Turn:
    prefill: float  # tokens a second
    decode: float
    seconds: float


@dataclass(frozen=True)
class Stopwatch:
    model: Model
    clock: Clock

    def turn(self, cache: list[Any], prompt_tokens: int, steps: int) -> Turn:
        """Adds a random prompt of two tokens or more to `cache`, and then `steps` + 1 tokens.

        The prompt's last token is a decoding step that nothing overlaps, so it counts as neither.
        """
        key = mx.random.key(cache[0].offset)
        prompt = mx.random.randint(0, self.model.config.vocab_size, [prompt_tokens], key=key)
        mx.eval(prompt)
        reached: dict[int, float] = {}
        replies = generate_step(
            prompt,
            self.model,
            max_tokens=steps + 1,
            prompt_cache=cache,
            prompt_progress_callback=lambda done, total: reached.update({done: self.clock()}),
        )
        first, *_, last = (self.clock() for _ in replies)
        mx.synchronize(generation_stream)  # mlx-lm leaves one more step running
        prefill, decode = reached[prompt_tokens - 1] - reached[0], last - first
        return Turn((prompt_tokens - 1) / prefill, steps / decode, prefill + decode)
