"""A loaded model that takes requests from any thread."""

import itertools
import secrets
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import mlx.core as mx
from pydantic import Field

from mlx_hyds import validation
from mlx_hyds.cache.buffers import Packing, packing_for
from mlx_hyds.chat.grammar import Matcher
from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.engine.disk_cache import DiskCache
from mlx_hyds.engine.disk_folder import DiskFolder
from mlx_hyds.engine.events import Listener, Request
from mlx_hyds.engine.memory import MemoryBudget, MemoryUse
from mlx_hyds.engine.scheduler import Scheduler
from mlx_hyds.engine.thinking import ThinkingBudget
from mlx_hyds.engine.worker import Cancel, Close, RunFunction, Submit, Unloading, Worker
from mlx_hyds.errors import InputError
from mlx_hyds.ops.runtime.dispatch import kernels_in_use
from mlx_hyds.parallel import ranks
from mlx_hyds.plugin.load import load
from mlx_hyds.runtime.model import LoadedModel

T = TypeVar("T")
StepSize = Annotated[int | None, Field(ge=1, le=2**16)]
IdleSeconds = Annotated[float | None, Field(ge=0, le=10**8)]


class Ticket(NamedTuple):
    """A submitted request."""

    worker: Worker
    number: int

    def cancel(self) -> None:
        """Ends it soon, with `Done`. Safe from any thread, and after it has ended."""
        self.worker.post(Cancel(self.number))


class Engine:
    """Loads a model and runs requests on it, batched, on a thread of its own.

    `kv_bits` quantizes the caches. `prefill_step_size` fixes the size of a prompt's chunks. `disk`
    keeps prompts' caches for later runs too, on one Mac only. Under `mlx.launch` every rank makes
    an engine: rank 0 submits, and the others `follow`. With `unload_after`, it frees the model
    after so many idle seconds and loads it for the next request, and must be closed to end.
    """

    loaded_from: list[Path]  # the checkpoint and any adapter, if it loaded the model itself

    def __init__(
        self,
        path_or_repo: str | Path,
        *,
        adapter_path: str | None = None,
        kv_bits: int | None = None,
        pipeline: bool = False,
        prefill_step_size: int | None = None,
        disk: DiskFolder | None = None,
        unload_after: float | None = None,
    ) -> None:
        packing = _checked_options(kv_bits, prefill_step_size)  # before a load that takes minutes
        validation.check("unload_after", IdleSeconds, unload_after)
        if unload_after is not None and ranks.is_distributed():
            raise InputError("a model that several ranks share cannot be unloaded")
        model, tokenizer = load(path_or_repo, adapter_path=adapter_path, pipeline=pipeline)
        assert model.folder is not None
        self.loaded_from = [model.folder, *([Path(adapter_path)] if adapter_path else [])]
        unloading = None
        if unload_after is not None:
            reload = partial(self._reload, adapter_path, _versions(self.loaded_from))
            unloading = Unloading(unload_after, partial(delattr, self, "model"), reload)
        self._start(model, tokenizer, packing, prefill_step_size, disk, unloading)

    @classmethod
    def from_model(
        cls,
        model: LoadedModel,
        tokenizer: Any,
        *,
        kv_bits: int | None = None,
        prefill_step_size: int | None = None,
        disk: DiskFolder | None = None,
    ) -> Self:
        """An engine for what `mlx_lm.load` returned. It puts the model into eval mode.

        Neither call nor change the model until the engine is closed.
        """
        if not isinstance(model, LoadedModel):
            kind = type(model)
            raise InputError(f"{kind.__module__}.{kind.__name__} is not a model that mlx_hyds runs")
        packing, engine = _checked_options(kv_bits, prefill_step_size), cls.__new__(cls)
        engine._start(model.eval(), tokenizer, packing, prefill_step_size, disk)
        engine.loaded_from = []
        return engine

    def _start(
        self,
        model: LoadedModel,
        tokenizer: Any,
        packing: Packing | None,
        prefill_step_size: int | None,
        disk: DiskFolder | None,
        unloading: Unloading | None = None,
    ) -> None:
        self._folder, self.config, self.tokenizer = model.folder, model.config, tokenizer
        _prepare(model)
        self.packing, self.memory = packing, MemoryBudget.measure(model, packing)
        # Ranks would have to agree on each file that is found, read or evicted.
        self.disk = None if ranks.is_distributed() else disk
        self._prefill_step_size, self._usable_bytes = prefill_step_size, model.usable_bytes
        self._numbers = itertools.count()
        self._worker = Worker(self._scheduler_for(model), tokenizer, unloading)
        self._worker.start()
        self._close = weakref.finalize(self, _stop, self._worker)

    def _scheduler_for(self, model: LoadedModel) -> Scheduler:
        self.model = model
        on_disk = None if self.disk is None else _disk_cache(self.disk, model, self.packing)
        return Scheduler(model, self.memory, self.packing, self._prefill_step_size, on_disk)

    def _reload(self, adapter_path: str | None, versions: dict[str, str]) -> Scheduler:
        """Only the same files will do, since prompts are checked against what was first loaded."""
        if _versions(self.loaded_from) != versions:
            raise InputError(f"{self.folder} or its adapter has changed or gone: start again")
        model, _ = load(self.folder, adapter_path=adapter_path)
        _prepare(model)
        return self._scheduler_for(model)

    @property
    def loaded(self) -> bool:
        """False while `unload_after` has freed the model."""
        return hasattr(self, "model")

    @property
    def folder(self) -> Path:
        """The model's checkpoint."""
        if self._folder is None:
            raise InputError("this model was not loaded from a checkpoint")
        return self._folder

    @property
    def failure(self) -> BaseException | None:
        """What has stopped the engine as a whole, such as the loss of another rank."""
        return self._worker.failure

    def memory_use(self) -> MemoryUse:
        """Safe from any thread, and waits for nothing."""
        used, prefixes = mx.get_active_memory(), self._worker.prefix_cache_bytes
        return MemoryUse(used, self._usable_bytes, prefixes)

    def check(self, request: Request) -> Request:
        """The request with its seed and its limit filled in. Raises if it cannot run here."""
        max_tokens = self.memory.reply_limit(len(request.tokens), request.max_tokens)
        vocabulary = self.config.vocab_size
        for what, ids in (("prompt", request.tokens), ("logit_bias", request.penalties.logit_bias)):
            if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
                raise InputError(f"{what} has a token id outside the vocabulary of {vocabulary:,}")
        if request.sampling.top_k >= vocabulary:
            raise InputError(f"top_k must be less than the vocabulary, {vocabulary:,}")
        if request.grammar is not None:
            Matcher(self.tokenizer, request.grammar)  # compiled now, the engine's thread copies it
        if request.thinking_budget is not None:
            ThinkingBudget(self.tokenizer, request.thinking_budget, request.tokens)
        seed = secrets.randbits(63) if request.seed is None else request.seed
        return replace(request, tokens=list(request.tokens), max_tokens=max_tokens, seed=seed)

    def submit(self, request: Request, listener: Listener) -> Ticket:
        """Queues a request. The engine's thread calls `listener` with each event: keep it quick."""
        if not ranks.is_first():
            raise InputError("only rank 0 takes requests: call the engine's follow() on the others")
        ticket = Ticket(self._worker, next(self._numbers))
        self._worker.post(Submit(ticket.number, self.check(request), listener))
        return ticket

    def call(self, function: Callable[[Scheduler], T]) -> T:
        """Runs `function` on this rank's engine thread, between two ticks."""
        result: Future[T] = Future()
        self._worker.post(RunFunction(function, result))
        return result.result()

    def follow(self) -> None:
        """On a rank other than 0: waits until rank 0 closes its engine."""
        self._worker.join()
        if self.failure is not None:
            raise InputError(f"generation has failed: {self.failure}")

    def close(self) -> None:
        """Ends the thread, and fails any request that is still running."""
        self._close()


def _stop(worker: Worker) -> None:
    worker.post(Close())
    if ranks.is_first() and worker is not threading.current_thread():
        worker.join()


def _prepare(model: LoadedModel) -> None:
    mx.eval(model.parameters())  # an unevaluated array belongs to this thread
    if model.drafter is not None and model.draft_depth != 0:
        model.drafting.proposer.prepare(model)


def _versions(folders: list[Path]) -> dict[str, str]:
    """Of the files that a load reads, by path."""
    return {
        files.describe(file): files.version(file)
        for files in map(LocalFiles, folders)
        for file in files.listing()
        if file.endswith((".safetensors", "config.json", "tokenizer.json"))
    }


def _checked_options(kv_bits: int | None, prefill_step_size: int | None) -> Packing | None:
    """Refuses a bad value, and returns the caches' format."""
    validation.check("prefill_step_size", StepSize, prefill_step_size)
    return None if kv_bits is None else packing_for(kv_bits)


def _disk_cache(folder: DiskFolder, model: LoadedModel, packing: Packing | None) -> DiskCache:
    """The part of `folder` that these weights fill, with this code and these settings."""
    code = version("mlx_hyds"), mx.__version__, kernels_in_use()  # type: ignore[attr-defined]
    name = f"{model.signer().disk_key()} {code} {packing} {model.draft_depth != 0} {model.int8}"
    return DiskCache(folder, name, model.config.snapshot_interval)
