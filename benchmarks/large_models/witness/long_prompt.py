"""A long prompt in the chunks that the engine takes, with the memory that its pool would lend."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from benchmarks.cost_model.costs import Passes
from benchmarks.large_models.witness.replay import Replay, Work
from mlx_hyds.engine.chunks import MAX_CHUNK, ChunkSizes
from mlx_hyds.engine.loan import Loan

LONG_PROMPT = 4 * MAX_CHUNK
WIRING_BANDWIDTH = 60e9  # macOS takes 15 to 19 ms to wire a GB (ds4#201)


def a_long_prompt(replay: Replay, passes: Passes, texts: list[np.ndarray]) -> list[str]:
    """Its first chunk, its speed, and that over the speed of the slower of reading alone and
    computing alone in the largest chunks. The time includes refilling a pool that has lent."""
    machine, pool, recorded = replay.machine, replay.pool, np.concatenate(texts)
    model = SimpleNamespace(config=passes.workload.config, stage=None, replays=None, pools=[pool])
    loan, sizes = Loan(model, ChunkSizes(model, None)), []

    def allocate(slots: int) -> None:
        pool.capacity = slots
        machine.now += slots * pool.slot_bytes / WIRING_BANDWIDTH

    with (
        patch.object(machine.disk, "shutdown", lambda **_: None, create=True),
        patch.object(pool, "_allocate", allocate),
        patch("mlx_hyds.offload.pool.ThreadPoolExecutor", lambda *_: machine.disk),
    ):
        while (done := sum(sizes)) < LONG_PROMPT:
            sizes.append(size := loan.chunk_size(replay, done, LONG_PROMPT - done, 0))
            chosen = recorded.take(range(done, done + size), axis=0, mode="wrap")
            replay.forward(chosen, Work.of(passes, passes.chunk(done, size), size))
        loan.release(replay)
        machine.run(loan.collect)
    starts = range(0, LONG_PROMPT, MAX_CHUNK)
    computing = sum(passes.chunk(start, MAX_CHUNK).total for start in starts)
    alone = max(computing, machine.disk.bytes_read / machine.disk.bandwidth)
    return [f"{sizes[0]:,}", f"{LONG_PROMPT / machine.now:.0f}", f"{alone / machine.now:.2f}"]
