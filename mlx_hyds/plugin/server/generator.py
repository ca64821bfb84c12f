"""The server's generation thread: one pinned model, bounded caches, and no work thrown away."""

import logging
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import Queue
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx
from mlx_lm import server as stock
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_config

from mlx_hyds.errors import InputError
from mlx_hyds.models import read_config
from mlx_hyds.parallel import ranks
from mlx_hyds.plugin.room import Room
from mlx_hyds.plugin.server.caches import Admission, KeptCaches

PINNED = stock.ModelDescription("default_model", draft="default_model", adapter=None)


class Prompt(NamedTuple):
    """What mlx-lm's `_tokenize` returns."""

    tokens: list[int]
    segments: list[list[int]]
    checkpoints: list[str]  # a copy of the cache is kept after this many segments
    initial_state: str
    vision: None = None


class Generator(stock.ResponseGenerator):
    def __init__(self, provider: stock.ModelProvider) -> None:
        """Returns once the model is loaded, or raises what loading raised."""
        self._loaded: Future[Room] = Future()
        self._failure: Exception | None = None
        self._tokenizing = threading.Lock()
        self._batches: weakref.WeakSet[_Batches] = weakref.WeakSet()
        super().__init__(provider, prompt_cache=None)
        try:
            self.room = self._loaded.result()
        except BaseException:
            self.stop_and_join()
            raise
        self.admission = Admission(self.room)

    def prepare(self, request: Any, template_options: Any, forced_call: str | None) -> Prompt:
        """Tokenizes on the request's own thread, so that a long prompt stalls no other reply."""
        tokenizer = self.model_provider.tokenizer
        args = SimpleNamespace(chat_template_kwargs=template_options)
        with self._tokenizing:
            tokens, segments, kinds, state, _ = super()._tokenize(tokenizer, request, args)
            if forced_call is not None:
                markup = tokenizer.markup
                opening = markup.before_calls + markup.calls_start + markup.begin_call(forced_call)
                tokens, state = tokens + tokenizer.encode_text(opening), "tool"
        # Our caches rewind to anywhere, so checkpoints would only cost copies. The one after the
        # system text stays, for requests that share it and arrive while this one runs.
        if kinds[0] == "system":
            return Prompt(tokens, [segments[0], tokens[len(segments[0]) :]], ["system"], state)
        return Prompt(tokens, [tokens], [], state)

    def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> Prompt:
        return request.prepared

    def _run_generate(self) -> None:
        super()._run_generate()
        mx.clear_streams()  # left to the thread's exit, this can race the program's and abort it

    def _generate(self) -> None:
        provider, args = self.model_provider, self.cli_args
        try:
            provider.load_default()  # here, since MLX ties unevaluated arrays to their thread
            config = read_config(load_config(Path(args.model)))
            room = Room.measure(config, quantized_cache=args.kv_bits is not None)
        except Exception as error:
            self._loaded.set_exception(error)
            return
        self.prompt_cache = KeptCaches(args.prompt_cache_size, room, self._make_cache)
        self._loaded.set_result(room)
        try:
            with mock.patch.object(stock, "BatchGenerator", partial(_Batches, self)):
                super()._generate()
        except Exception as error:
            self._failure = error
            raise

    def raise_if_failed(self) -> None:
        """mlx-lm would go on listening, although it can never answer again."""
        if self._failure is not None:
            raise InputError(f"generation has failed: {self._failure}")

    def _make_cache(self) -> list[Any]:
        models = self.model_provider.model, self.model_provider.draft_model
        return [part for model in models if model is not None for part in make_prompt_cache(model)]

    def keep(self, tokens: list[int], cache: list[Any]) -> None:
        self.prompt_cache.insert_cache(self.model_provider.model_key, tokens, cache)

    def _log_cache_stats(self) -> None:
        kept = self.prompt_cache
        logging.info("Keeping %d caches, %s bytes", len(kept), f"{kept.nbytes:,}")

    def _next_request(self, timeout: float | None = None) -> Any:
        # mlx-lm asks about twice a second while it generates, which is when caches grow.
        if timeout is None:
            self.prompt_cache.make_room(sum(batch.prompt_cache_nbytes for batch in self._batches))
        return super()._next_request(timeout)

    def _serve_single(self, request: tuple[Queue, Any, Any], stream: Any) -> None:
        """The path of seeded requests and of --kv-bits."""
        replies = _CancellingQueue(request[0])
        fetched: list[Any] = []
        with (
            mock.patch.object(self.prompt_cache, "on_fetch", lambda *pair: fetched.extend(pair)),
            mock.patch.object(self, "_is_distributed", False),  # or it would refuse to stop early
        ):
            super()._serve_single((replies, *request[1:]), stream)
        if replies.cancelled:
            tokens, cache = fetched
            self.keep(tokens[: cache[0].offset], cache)


class _Batches(BatchGenerator):
    def __init__(self, generator: Generator, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._generator = generator
        generator._batches.add(self)

    def remove(self, uids: Iterable[int]) -> None:
        """Keeps what was computed for a client that has gone: it usually comes straight back."""
        for cache, tokens in super().remove(uids, return_prompt_caches=True).values():
            self._generator.keep(list(tokens), cache)


class _CancellingQueue:
    """Passes replies on. If the client has gone, all ranks stop at the same chunk or token."""

    def __init__(self, replies: Queue) -> None:
        self._replies = replies
        self._context: Any = None
        self._gone, self._tokens = threading.Event(), 0
        self.cancelled = False

    def put(self, item: Any) -> None:
        match item:
            case stock.GenerationContext():
                self._context = item
                self._context.stop = self._gone.set
            case stock.Response():
                self._tokens += 1
                if ranks.may_poll(self._tokens):
                    self._context._should_stop = ranks.any_rank(self._gone.is_set())
            case (done, total) if done < total and ranks.any_rank(self._gone.is_set()):
                self.cancelled = True
                raise ConnectionAbortedError
        self._replies.put(item)
