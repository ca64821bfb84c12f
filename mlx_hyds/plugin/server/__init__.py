"""Wraps stock `mlx_lm.server`, to check and parse its replies and to check the caches it keeps.

Like `register`, this runs in every program that imports mlx-lm, and imports nothing until needed.
"""

import functools
import json
import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from mlx_hyds.errors import GarbageError
from mlx_hyds.plugin import is_ours

_NAME = "mlx_lm.server"


def is_generating() -> bool:
    """Whether this is the server's thread of generation, which an error in a batch would end."""
    return threading.current_thread().name.endswith("(_run_generate)")  # named for its target


def watch() -> None:
    """Wrap it now if the server is imported, and else when it is."""
    sys.meta_path.insert(0, _ServerFinder())
    wrap_running()


def wrap_running() -> None:
    """No import shows `python -m mlx_lm.server`, so loading one of our tokenizers calls this."""
    for module in filter(None, map(sys.modules.get, (_NAME, "__main__"))):
        if getattr(getattr(module, "__spec__", None), "name", None) == _NAME:
            _wrap(module)


def _wrap(server: ModuleType) -> None:
    generator = getattr(server, "ResponseGenerator", None)
    if generator is None or hasattr(stock := generator.generate, "hyds"):
        return

    @functools.wraps(stock)
    def generate(self: Any, request: Any, generation_args: Any, *more: Any, **options: Any) -> Any:
        context, responses = stock(self, request, generation_args, *more, **options)
        # Another request may have loaded another model since, but this method is of our tokenizer.
        tokenizer = getattr(context.tool_parser, "__self__", None)
        if is_ours(tokenizer) or is_ours(self.model_provider.model):  # a Base model's is stock
            responses = _until_garbage(responses)
        if is_ours(tokenizer) and request.request_type == "chat":
            from mlx_hyds.plugin.server.replies import take_over

            stops = generation_args.stop_words
            responses = take_over(tokenizer, context, responses, request.tools, stops)
        return context, responses

    generate.hyds = True  # type: ignore[attr-defined]
    generator.generate = generate
    if (kept := getattr(server, "LRUPromptCache", None)) is not None:
        kept.insert_cache = _unless_garbage(kept.insert_cache)
    handler: Any = getattr(server, "APIHandler", None)
    if hasattr(handler, "handle_completion"):
        handler.handle_completion = _reporting_garbage(handler.handle_completion)


def _reporting_garbage(stock: Callable[..., None]) -> Callable[..., None]:
    """The server would only hang up, and a client takes that for the end of a stream."""

    @functools.wraps(stock)
    def handle_completion(self: Any, *args: Any, **options: Any) -> None:
        try:
            stock(self, *args, **options)
        except GarbageError as error:
            body = json.dumps({"error": {"message": str(error), "type": "server_error"}})
            if not self.stream:
                self._headers_buffer = []  # they say 200, and have not been sent
                self._set_completion_headers(500)
                self.end_headers()
            self.wfile.write((f"data: {body}\n\n" if self.stream else body).encode())

    return handle_completion


def _unless_garbage(stock: Callable[..., None]) -> Callable[..., None]:
    """A garbage cache would fail every later prompt that begins alike, until a restart."""

    @functools.wraps(stock)
    def insert_cache(self: Any, model: Any, tokens: Any, prompt_cache: Any, **options: Any) -> None:
        if prompt_cache and is_ours(prompt_cache[0]):
            from mlx_hyds.parallel import ranks

            # Ranks that kept different prompts would fall out of step.
            if not ranks.is_distributed() and prompt_cache[0].holds_garbage():
                return
        stock(self, model, tokens, prompt_cache, **options)

    return insert_cache


def _until_garbage(responses: Iterable[Any]) -> Iterator[Any]:
    """Fails one request, on its own thread. Any NaN or +inf logit makes all its logprobs NaN."""
    for response in responses:
        if math.isnan(response.logprob):
            raise GarbageError
        yield response


class _ServerFinder(MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _NAME else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _wrap(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
