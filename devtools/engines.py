"""Drives a scheduler without a thread, and counts the tokens that a model really runs."""

from mlx_hyds.cache import Cache
from mlx_hyds.engine.events import Done, Failed, Request, Token
from mlx_hyds.engine.generation import Generation
from mlx_hyds.engine.options import Sampling
from mlx_hyds.tools.bench.timing import NoText

GREEDY = Sampling(temp=0)


class Client:
    """A request to a scheduler, and the events that it has had."""

    def __init__(
        self, scheduler, tokens, max_tokens=8, sampling=GREEDY, seed=0, tokenizer=None, **options
    ):
        self.events = []
        request = Request(list(tokens), sampling, max_tokens=max_tokens, seed=seed, **options)
        self.generation = Generation(request, tokenizer or NoText(), self.events.append)
        scheduler.add(self.generation)

    @property
    def reply(self):
        return [event.id for event in self.events if isinstance(event, Token)]

    @property
    def statistics(self):
        (done,) = (event for event in self.events if isinstance(event, Done | Failed))
        if isinstance(done, Failed):
            raise done.error
        return done.statistics


def tick(scheduler):
    scheduler.admit()
    if scheduler.prefills:
        scheduler.prefill()
    scheduler.decode()


def run(scheduler):
    while not scheduler.idle:
        tick(scheduler)


def count_tokens_run(monkeypatch):
    """Returns a list that receives the length of each pass through any model."""
    lengths, advancing = [], Cache.advancing

    def counted(self, shape, *args):
        lengths.append(shape[1])
        return advancing(self, shape, *args)

    monkeypatch.setattr(Cache, "advancing", counted)
    return lengths
