"""Wraps the method of stock `mlx_lm.server` that starts a reply, so that `replies` can read it.

Like `register`, this runs in every program that imports mlx-lm, and imports nothing until needed.
"""

import functools
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_NAME = "mlx_lm.server"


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
        if type(tokenizer).__module__.startswith("mlx_hyds.") and request.request_type == "chat":
            from mlx_hyds.plugin.server.replies import take_over

            stops = generation_args.stop_words
            responses = take_over(tokenizer, context, responses, request.tools, stops)
        return context, responses

    generate.hyds = True  # type: ignore[attr-defined]
    generator.generate = generate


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
