"""Times one engine's other work on the CPU, in that engine's own Python, and prints JSON.

Times are CPU seconds, which other programs disturb less than the clock. None means "cannot".
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from .engines import ENGINES, hide_torch

CHUNK = 2048  # mlx-lm's
TOKENS, TURNS = (400, 4_000), (1_000, 10_000)


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(repeats))


def conversation(turns: int) -> list[dict]:
    text = "A sentence of some ordinary length. " * 8
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n in range(2 * turns - 1)]


def time_small_model(engine, model: str, tokens: int) -> dict[str, float | None]:
    from devtools.graphcount.session import arrays_in

    ids, cache = mx.arange(tokens)[None] * 7919 % 317, engine.model.make_cache()

    def prefill() -> None:
        for start in range(0, tokens, CHUNK):
            engine.forward(ids[:, start : start + CHUNK], cache)
            mx.eval(arrays_in(cache))

    def decode() -> None:
        mx.eval(engine.forward(ids[:, :1], cache), arrays_in(cache))

    def save() -> None:
        with tempfile.TemporaryDirectory() as folder:
            engine.save(f"{folder}/cache.safetensors", cache)

    def trim() -> None:
        for layer in cache:
            layer.trim(100)
        decode()  # or a trim could put its work off

    times = {"prefill": seconds(prefill), "decode a token": seconds(decode, 8)}
    times["save the cache"] = seconds(save, 3)
    trimmable = all(layer.is_trimmable() for layer in cache)
    times["trim 100 and decode"] = seconds(trim) if trimmable else None
    return {f"small {model}, {tokens:,} tokens: {name}": value for name, value in times.items()}


def main(name: str, real_size: str, small: str) -> None:
    hide_torch()
    times: dict[str, float | None] = {"import": seconds(ENGINES[name])}
    engine = ENGINES[name]()
    for turns in TURNS:
        messages = conversation(turns)
        times[f"chat template, {turns:,} turns"] = seconds(lambda m=messages: engine.render(m), 5)
    for model, folder in json.loads(real_size).items():
        times[f"open {model} lazily"] = seconds(lambda f=folder: engine.load(Path(f)), 2)
    for model, folder in json.loads(small).items():
        engine.load(Path(folder))
        mx.eval(engine.model.parameters())
        time_small_model(engine, model, 140)  # to warm up
        for tokens in TOKENS:
            times |= time_small_model(engine, model, tokens)
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
