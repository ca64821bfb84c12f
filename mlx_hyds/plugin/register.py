"""Points stock mlx-lm at our models.

This runs in every program that imports mlx-lm, so it only leaves signposts: the models are
imported when a checkpoint asks for them. It runs *during* that import, hence the local imports.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextvars import ContextVar
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mlx_hyds import settings
from mlx_hyds.errors import InputError

MODEL_TYPES = ("deepseek_v4", "hy_v4")
# Sent to us only to be refused by name, and only while mlx-lm has nothing better.
NEIGHBOURS = {"hy_v4_vl": "hy_v4", "hy_v4_flash": "hy_v4"}
# Private names, so that no module of mlx-lm's is ever shadowed.
ALIAS = "hyds_{}"


class Loading(NamedTuple):
    folder: Path
    lazy: bool
    strict: bool


_loading: ContextVar[Loading | None] = ContextVar("loading", default=None)


def loading() -> Loading | None:
    """The call of mlx-lm's `load_model` that is under way, of which it tells the model nothing."""
    return _loading.get()


def hook_active() -> bool:
    """Whether Python ran our start-up hook, without which stock tools do not find the models."""
    return getattr(sys.modules.get("mlx_hyds_boot"), "started", False)


def register() -> None:
    """Makes mlx-lm load both model types with our code. Calling it again does nothing."""
    from mlx_lm import utils
    from mlx_lm.models import cache

    if not settings.enabled() or hasattr(cache, "HydsCache"):
        return
    # Look everything up first: if a later mlx-lm lacks one of these names, it is left as it was.
    generate = sys.modules["mlx_lm.generate"]  # the attribute of that name is a function
    load_model = _remembering(utils.load_model)
    load_tokenizer = _adapting_tokenizer(utils._load_tokenizer)
    make_cache = _refusing_a_size(cache.make_prompt_cache)
    sharded_load, save_model = _made_strict(utils.sharded_load), _refusing_parts(utils.save_model)

    utils.load_model, utils._load_tokenizer = load_model, load_tokenizer
    utils.sharded_load, utils.save_model = sharded_load, save_model
    for module in (cache, generate):
        vars(module)["make_prompt_cache"] = make_cache
    cache.HydsCache = _SavedCache
    sys.meta_path.append(_Aliases())
    types = {name: name for name in MODEL_TYPES}
    types |= {name: ours for name, ours in NEIGHBOURS.items() if not _upstream_has(name)}
    utils.MODEL_REMAPPING.update({name: ALIAS.format(ours) for name, ours in types.items()})


def _upstream_has(model_type: str) -> bool:
    return importlib.util.find_spec(f"mlx_lm.models.{model_type}") is not None


def _remembering(load_model: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load_model)
    def load(
        model_path: Path, lazy: bool = False, strict: bool = True, *args: Any, **options: Any
    ) -> Any:
        previous = _loading.set(Loading(Path(model_path), lazy, strict))
        try:
            return load_model(model_path, lazy, strict, *args, **options)
        finally:
            _loading.reset(previous)

    return load


def _is_ours(model: Any) -> bool:
    return type(model).__module__.startswith("mlx_hyds.")


def _made_strict(sharded_load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(sharded_load)
    def load(*args: Any, **options: Any) -> Any:
        loaded = sharded_load(*args, **options)
        if _is_ours(loaded[0]):
            loaded[0].require_loaded()
        return loaded

    return load


def _refusing_parts(save_model: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save_model)
    def save(save_path: Any, model: Any, **options: Any) -> Any:
        if _is_ours(model) and model.pools:
            raise InputError("cannot save a model whose experts stream from the disk")
        return save_model(save_path, model, **options)

    return save


def _adapting_tokenizer(load_tokenizer: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a model's `TOKENIZER_DEFAULTS` name a function that loads its tokenizer."""

    @functools.wraps(load_tokenizer)
    def load(*args: Any, defaults: dict[str, Any] | None = None, **options: Any) -> Any:
        if defaults and "hyds_loader" in defaults:
            return defaults["hyds_loader"](load_tokenizer, *args, **options)
        return load_tokenizer(*args, defaults=defaults, **options)

    return load


def _refusing_a_size(make_cache: Callable[..., Any]) -> Callable[..., Any]:
    """mlx-lm drops `max_kv_size` without a word when a model makes its own cache."""

    @functools.wraps(make_cache)
    def make(model: Any, max_kv_size: int | None = None) -> Any:
        if max_kv_size is not None and _is_ours(model):
            raise InputError(
                "--max-kv-size does not apply: this model picks its keys from the whole context. "
                "--kv-bits shrinks its cache"
            )
        return make_cache(model, max_kv_size)

    return make


class _SavedCache:
    """Stands for our cache class while mlx-lm reads a saved cache, before any model."""

    @staticmethod
    def from_state(state: Any) -> Any:
        from mlx_hyds.plugin.cache import HydsCache

        return HydsCache.from_state(state)


class _Aliases(MetaPathFinder, Loader):
    """Serves `mlx_hyds.plugin.TYPE` under the name that mlx-lm imports."""

    def __init__(self) -> None:
        self.types = {f"mlx_lm.models.{ALIAS.format(name)}": name for name in MODEL_TYPES}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self.types else None

    def exec_module(self, module: ModuleType) -> None:
        model_type = self.types[module.__name__]
        if _upstream_has(model_type):
            notice = f"mlx_hyds: running {model_type}; MLX_HYDS=off gives it back to mlx-lm"
            print(notice, file=sys.stderr)
        sys.modules[module.__name__] = importlib.import_module(f"mlx_hyds.plugin.{model_type}")
