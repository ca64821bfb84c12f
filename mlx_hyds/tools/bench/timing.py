"""Times replies as the engine makes them."""

import queue
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from mlx_hyds.engine.engine import Engine
from mlx_hyds.engine.events import Done, Event, Failed, Request, Statistics, Token
from mlx_hyds.engine.options import Sampling
from mlx_hyds.runtime.model import LoadedModel
from mlx_hyds.tuning.timer import Clock


class TimedReply(NamedTuple):
    first_token: float  # seconds from the request
    decode: float  # tokens a second from then on
    tokens: list[int]
    statistics: Statistics


class Stopwatch:
    """Sends greedy requests to a running engine, one at a time."""

    def __init__(self, engine: Engine, clock: Clock) -> None:
        self._engine, self._clock = engine, clock

    def reply(self, prompt: Sequence[int], max_tokens: int) -> TimedReply:
        events: queue.SimpleQueue[tuple[Event, float]] = queue.SimpleQueue()
        request = Request(list(prompt), Sampling(temp=0), max_tokens=max_tokens, seed=0)
        began, reply, times = self._clock(), [], []
        self._engine.submit(request, lambda event: events.put((event, self._clock())))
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
    model: LoadedModel, tokenizer: Any, clock: Clock, *, drafts: bool
) -> Iterator[Stopwatch]:
    """Runs an engine with an empty prefix cache. With `drafts`, it drafts as the model says."""
    depth, model.draft_depth = model.draft_depth, model.draft_depth if drafts else 0
    try:
        with closing(Engine.from_model(model, tokenizer)) as engine:
            yield Stopwatch(engine, clock)
    finally:
        model.draft_depth = depth
