"""The engine's thread, which alone runs the model."""

import gc
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.utils import maybe_set_recommended_wired_limit
from pydantic import TypeAdapter

from mlx_hyds.engine.chunks import MAX_CHUNK
from mlx_hyds.engine.events import Done, Event, Failed, Listener, Request
from mlx_hyds.engine.generation import Generation
from mlx_hyds.engine.scheduler import Scheduler
from mlx_hyds.engine.time_slices import TimeSlices
from mlx_hyds.errors import InputError, NoMemory, Unavailable
from mlx_hyds.mac import kept_awake
from mlx_hyds.models import budget
from mlx_hyds.parallel import ranks

# To agree on a tick, ranks must let the GPU run dry. So they decode several tokens in each.
PASSES_PER_TICK_ON_RANKS = 8
HEARTBEAT_SECONDS = 0.5  # idle ranks agree this often, which shows if one has died

log = logging.getLogger(__name__)


class Submit(NamedTuple):
    number: int
    request: Request
    listener: Listener


class Cancel(NamedTuple):
    number: int


class RunFunction(NamedTuple):
    """A function to run on the scheduler, after the cancellations that came before it."""

    function: Callable[[Scheduler], Any]
    result: Future


class Close(NamedTuple):
    pass


Message = Submit | Cancel | RunFunction | Close


class Unloading(NamedTuple):
    """How an engine gives its model up `after` so many idle seconds, and gets it back."""

    after: float
    unload: Callable[[], None]
    reload: Callable[[], Scheduler]


@dataclass
class Tick:
    """Rank 0's decisions for one iteration of the loop."""

    arrivals: dict[int, Request] = field(default_factory=dict)
    cancelled: list[int] = field(default_factory=list)
    decode: bool = False
    closing: bool = False


class Worker(threading.Thread):
    """Runs a scheduler on the messages that other threads `post`."""

    def __init__(self, scheduler: Scheduler, tokenizer: Any, unloading: Unloading | None) -> None:
        super().__init__(name="mlx_hyds engine", daemon=True)
        self.failure: BaseException | None = None  # what ended it, if not `Close`
        self.prefix_cache_bytes = 0  # as of the last tick, for other threads to read
        self._scheduler, self._tokenizer = scheduler, tokenizer
        self._unloading = unloading
        self._mail: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._early: list[Message] = []  # taken from `_mail` already, while it waited
        self._posting, self._open = threading.RLock(), True
        self._listeners: dict[int, Listener] = {}
        self._generations: dict[int, Generation] = {}
        self._calls: list[RunFunction] = []
        self._awake = ExitStack()  # keeps the Mac from sleep for as long as there are requests

    def post(self, message: Message) -> None:
        """Queues a message. Safe from any thread, and from a signal handler."""
        with self._posting:
            if self._open:
                self._mail.put(message)
            elif isinstance(message, Submit | RunFunction):
                raise self._stopped()

    def run(self) -> None:
        try:
            while True:
                with _memory_settings(self._scheduler), self._awake:
                    unloading = self._loop()
                if unloading is None or not self._rest(unloading):
                    break
        except BaseException as error:
            self.failure = error
        with self._posting:
            self._open = False
        self._refuse_mail(self._stopped())
        vars(self).pop("_scheduler", None)
        self._generations.clear()
        mx.clear_streams()  # left to the thread's exit, this can race the program's and abort it

    def _loop(self) -> Unloading | None:
        """Runs until it is closed, or until it is time for the `Unloading` that it returns."""
        scheduler, slices, distributed = self._scheduler, TimeSlices(), ranks.is_distributed()
        wire = TypeAdapter(Tick) if distributed else None
        timeout = HEARTBEAT_SECONDS if distributed else None
        while True:
            self.prefix_cache_bytes = scheduler.prefix_cache.nbytes
            if idle := scheduler.idle:
                self._awake.close()
                if self._unloading and not self._await_mail(self._unloading.after):
                    return self._unloading
            tick = self._read_mail(timeout if idle and ranks.is_first() else 0)
            tick.decode = slices.decodes_next(scheduler, arriving=bool(tick.arrivals))
            if wire is not None:
                tick = wire.validate_json(ranks.broadcast(wire.dump_json(tick)))
            if tick.closing:
                self._answer_calls()
                return None
            if idle and tick.arrivals:
                self._awake.enter_context(kept_awake())
            for number, request in tick.arrivals.items():
                send, pools = partial(self._send, number), scheduler.model.pools
                generation = Generation(request, self._tokenizer, send, pools)
                self._generations[number] = generation
                scheduler.add(generation)
            for number in tick.cancelled:
                if number in self._generations:
                    scheduler.cancel(self._generations[number])
            self._answer_calls()
            scheduler.admit()
            slices.run(scheduler, tick.decode, PASSES_PER_TICK_ON_RANKS if distributed else 1)

    def _rest(self, unloading: Unloading) -> bool:
        """Frees the model, and loads it for the next request. False if it is closed first."""
        del self._scheduler
        self.prefix_cache_bytes = 0
        unloading.unload()
        _free_memory()
        log.info("unloaded the model after %g idle seconds", unloading.after)
        while True:
            self._await_mail(None)
            match self._early[0]:
                case Close():
                    return False
                case Submit() | RunFunction():
                    log.info("loading the model again")
                    try:
                        with kept_awake():
                            self._scheduler = unloading.reload()
                        return True
                    except (InputError, OSError) as error:
                        log.warning("cannot load the model: %s", error)
                        cause = error if isinstance(error, NoMemory) else "see the server's log"
                        refusal = Unavailable(f"the model cannot be loaded again: {cause}")
                    _free_memory()
                    if self._refuse_mail(refusal).closing:
                        return False
                case Cancel():
                    self._early.clear()

    def _await_mail(self, timeout: float | None) -> bool:
        """Whether a message came within so many seconds. It stays unread."""
        with suppress(queue.Empty):
            self._early = self._early or [self._mail.get(timeout=timeout)]
        return bool(self._early)

    def _refuse_mail(self, error: Exception) -> Tick:
        """Fails every request and call that is waiting or under way."""
        tick = self._read_mail(0)
        while self._calls:
            self._calls.pop(0).result.set_exception(error)
        for number in list(self._listeners):
            self._send(number, Failed(error))
        return tick

    def _read_mail(self, timeout: float | None) -> Tick:
        """Takes all messages, waiting so many seconds for the first."""
        tick = Tick()
        with suppress(queue.Empty):
            while True:
                match self._early.pop() if self._early else self._mail.get(timeout=timeout):
                    case Submit(number, request, listener):
                        tick.arrivals[number], self._listeners[number] = request, listener
                    case Cancel(number):
                        tick.cancelled.append(number)
                    case RunFunction() as call:
                        self._calls.append(call)
                    case Close():
                        tick.closing = True
                timeout = 0
        return tick

    def _answer_calls(self) -> None:
        while self._calls:
            function, result = self._calls.pop(0)
            try:
                result.set_result(function(self._scheduler))
            except Exception as error:
                result.set_exception(error)

    def _send(self, number: int, event: Event) -> None:
        listener = self._listeners.get(number)  # only rank 0 has any
        if isinstance(event, Done | Failed):
            self._listeners.pop(number, None)
            self._generations.pop(number, None)
        try:
            if listener is not None:
                listener(event)
        except Exception:  # nobody is listening any more
            self.post(Cancel(number))

    def _stopped(self) -> Exception:
        return RuntimeError(f"the engine has stopped: {self.failure or 'it was closed'}")


def _free_memory() -> None:
    gc.collect()  # a model and its traces refer to each other
    mx.clear_cache()


@contextmanager
def _memory_settings(scheduler: Scheduler) -> Iterator[None]:
    """Keeps the weights wired, between requests too, and bounds MLX's cache of freed buffers."""
    wired = maybe_set_recommended_wired_limit()
    bound = budget.scratch_bytes(scheduler.model.config, MAX_CHUNK)
    cached = mx.set_cache_limit(bound)
    mx.set_cache_limit(min(cached, bound))
    try:
        yield
        mx.synchronize()
    finally:
        mx.set_cache_limit(cached)
        if wired is not None:
            mx.set_wired_limit(wired)
