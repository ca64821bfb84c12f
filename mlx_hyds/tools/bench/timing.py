"""Times replies as the engine makes them."""

import itertools
import queue
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from mlx_hyds.engine.events import Done, Event, Failed, Request, Statistics, Token
from mlx_hyds.engine.memory import MemoryBudget
from mlx_hyds.engine.options import Sampling
from mlx_hyds.engine.scheduler import Scheduler
from mlx_hyds.engine.worker import Close, Submit, Worker
from mlx_hyds.plugin.model import Model
from mlx_hyds.tuning.timer import Clock


class TimedReply(NamedTuple):
    first_token: float  # seconds from the request
    decode: float  # tokens a second from then on
    tokens: list[int]
    statistics: Statistics


class Stopwatch:
    """Sends greedy requests to a running engine, one at a time."""

    def __init__(self, worker: Worker, clock: Clock) -> None:
        self._worker, self._clock, self._numbers = worker, clock, itertools.count()

    def reply(self, prompt: Sequence[int], max_tokens: int) -> TimedReply:
        events: queue.SimpleQueue[tuple[Event, float]] = queue.SimpleQueue()
        request = Request(list(prompt), Sampling(temp=0), max_tokens=max_tokens, seed=0)
        began, reply, times = self._clock(), [], []
        self._worker.post(
            Submit(next(self._numbers), request, lambda event: events.put((event, self._clock())))
        )
        while True:
            match events.get():
                case Token() as token, now:
                    reply.append(token.id)
                    times.append(now)
                case Failed(error), _:
                    raise error
                case Done(statistics), _:
                    decode = (len(times) - 1) / (times[-1] - times[0]) if times[1:] else 0.0
                    return TimedReply(times[0] - began, decode, reply, statistics)


class NoText:
    """A tokenizer for random tokens: it writes nothing, and no token ends a reply."""

    eos_token_ids, last_segment = frozenset[int](), ""

    def __init__(self) -> None:
        self.detokenizer = self

    def encode(self, text: str, **options: Any) -> list[int]:
        return []

    def add_token(self, token: int) -> None:
        pass

    def finalize(self) -> None:
        pass


@contextmanager
def stopwatch(
    model: Model, tokenizer: Any, memory: MemoryBudget, clock: Clock, *, drafts: bool
) -> Iterator[Stopwatch]:
    """Runs an engine with an empty prefix cache. With `drafts`, it drafts as the model says."""
    depth, model.draft_depth = model.draft_depth, model.draft_depth if drafts else 0
    worker = Worker(Scheduler(model, memory), tokenizer)
    worker.start()
    try:
        yield Stopwatch(worker, clock)
    finally:
        worker.post(Close())
        worker.join()
        model.draft_depth = depth
