"""The engine's own costs: `python -m benchmarks.engine`.

Host time is the CPU time of the engine's thread for each token, with a sample model whose forward
pass is replaced by constant logits. It includes the tick, the cache's bookkeeping, building the
sampler's graph, and detokenizing. The wait of a new request or a cancellation is projected for the
real models on an M3 Ultra: the two layers in flight, of the chunk that the engine would choose.
"""

import queue
import sys
import tempfile
import time
from pathlib import Path

import mlx.core as mx

from devtools.releases import load, sparse_release
from mlx_hyds.engine.chunks import ChunkSizes
from mlx_hyds.engine.engine import Engine
from mlx_hyds.engine.events import Done, Request
from mlx_hyds.engine.options import Sampling
from mlx_hyds.tools.demo import SAMPLES

TOKENS, ROUNDS, MAX_HOST_MS = 1000, 3, 0.3
CONTEXTS, MAX_WAIT = (0, 2**15, 2**18, 2**20 - 2**13), 2.0


def host_ms(engine, sampling, clients):
    events = queue.SimpleQueue()
    began = engine.call(lambda _: time.thread_time())
    for client in range(clients):
        engine.submit(Request([5, 6 + client], sampling, max_tokens=TOKENS), events.put)
    tokens = 0
    while tokens < clients * TOKENS:
        if isinstance(event := events.get(), Done):
            tokens += event.statistics.reply_tokens
    return 1e3 * (engine.call(lambda _: time.thread_time()) - began) / tokens


def host_times():
    engine = Engine(SAMPLES / "deepseek_v4")
    logits = mx.where(mx.arange(engine.config.vocab_size) > 300, 0.0, -100.0)
    mx.eval(logits)
    engine.model.forward = lambda step, **_: step.after_writes(
        mx.broadcast_to(logits, (step.batch, step.length, len(logits)))
    )
    engine.model.draft_depth = 0
    samplings = {"greedy": Sampling(temp=0), "default": Sampling(), "top-p": Sampling(top_p=0.95)}
    for name, sampling in samplings.items():
        for clients in (1, 8):
            best = min(host_ms(engine, sampling, clients) for _ in range(ROUNDS))
            print(f"host time, {name}, {clients} at once: {best:.3f} ms a token")
            yield best < MAX_HOST_MS


def waits():
    for name in ("flash-0731", "pro-0813", "hy4-fp8"):
        with tempfile.TemporaryDirectory() as folder:
            chunks = ChunkSizes(load(sparse_release(Path(folder), name), lazy=True), None)
        for context in CONTEXTS:
            size = chunks.largest(context, 2**13, 2**40)
            wait = 2 * chunks.layer_seconds(context, size)
            print(
                f"{name} after {context:,} tokens: chunks of {size:,}, projected wait {wait:.2f} s"
            )
            yield wait <= MAX_WAIT


if __name__ == "__main__":
    sys.exit(int(not all([*host_times(), *waits()])))
