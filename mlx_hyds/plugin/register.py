"""Points stock mlx-lm at our models.

This runs in every program that imports mlx-lm, so the models are imported only when a checkpoint
asks for them, and each wrapper passes another model's call on unchanged. It runs *during* that
import, hence the local imports.
"""

import contextlib
import functools
import glob
import importlib
import importlib.util
import inspect
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from inspect import BoundArguments
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mlx_hyds import settings
from mlx_hyds.errors import InputError

MIN_MLX_LM, NEXT_MLX_LM = (0, 32, 2), (0, 33)  # the range in pyproject.toml
MODEL_TYPES = ("deepseek_v4", "hy_v4")
# Sent to us only to be refused by name, and only while mlx-lm has nothing better.
NEIGHBOURS = {"hy_v4_vl": "hy_v4", "hy_v4_flash": "hy_v4"}
# Private names, so that no module of mlx-lm's is ever shadowed.
ALIAS = "hyds_{}"

Function = Callable[..., Any]


class Loading(NamedTuple):
    folder: Path
    lazy: bool
    strict: bool


_loading: ContextVar[Loading | None] = ContextVar("loading", default=None)


def loading() -> Loading | None:
    """The arguments of the `load_model` call under way, which mlx-lm keeps from the model."""
    return _loading.get()


def hook_active() -> bool:
    """Whether Python ran our start-up hook, without which stock tools do not find the models."""
    return getattr(sys.modules.get("mlx_hyds_boot"), "started", False)


def _require_supported_version() -> None:
    """Raise unless the imported mlx-lm is a version whose private names we have tested."""
    version = getattr(sys.modules["mlx_lm"], "__version__", "unknown")
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if not MIN_MLX_LM <= release < NEXT_MLX_LM:
        low, high = (".".join(map(str, bound)) for bound in (MIN_MLX_LM, NEXT_MLX_LM))
        raise InputError(
            f"DeepSeek-V4 and Hy4 need mlx-lm>={low},<{high}, and this is {version}. "
            "Other models are not affected"
        )


def register() -> None:
    """Make mlx-lm load both model types with our code. Calling it again does nothing.

    If mlx-lm is not as expected, this raises and leaves it untouched.
    """
    if not settings.enabled():
        return
    from mlx_lm import utils
    from mlx_lm.models import cache

    if hasattr(cache, "HydsCache"):
        return
    _require_supported_version()
    # As attributes of the package, these two names are functions.
    generate, convert = sys.modules["mlx_lm.generate"], sys.modules["mlx_lm.convert"]
    wrappers = [
        _wrap(utils.load_model, _load_model, "model_path", "lazy", "strict"),
        _wrap(
            utils._load_tokenizer,
            _load_tokenizer,
            "model_path",
            "tokenizer_config_extra",
            "defaults",
        ),
        _wrap(utils.sharded_load, _sharded_load),
        _wrap(utils.save, _save, "src_path_or_repo"),
        _wrap(utils.save_model, _save_model, "model"),
        _wrap(cache.make_prompt_cache, _make_prompt_cache, "model", "max_kv_size"),
    ]
    types = {name: name for name in MODEL_TYPES}
    types |= {name: ours for name, ours in NEIGHBOURS.items() if not _upstream_has(name)}

    utils.MODEL_REMAPPING.update({name: ALIAS.format(ours) for name, ours in types.items()})
    replacements = {id(wrapper.__wrapped__): wrapper for wrapper in wrappers}
    for names in map(vars, (utils, cache, generate, convert)):
        names.update({k: replacements[id(v)] for k, v in names.items() if id(v) in replacements})
    cache.HydsCache = _SavedCache
    sys.meta_path.append(_Aliases())


def _upstream_has(model_type: str) -> bool:
    return importlib.util.find_spec(f"mlx_lm.models.{model_type}") is not None


def _wrap(stock: Function, handler: Callable[[Function, BoundArguments], Any], *needs: str) -> Any:
    """A function with `stock`'s signature, whatever that is, whose calls go to `handler`.

    The handler may use the parameters that it `needs`, and passes on the rest unseen.
    """
    signature = inspect.signature(stock)
    if missing := [name for name in needs if name not in signature.parameters]:
        raise InputError(f"mlx-lm's {stock.__name__} has no parameter {missing[0]!r}")

    @functools.wraps(stock)
    def wrapper(*args: Any, **options: Any) -> Any:
        call = signature.bind(*args, **options)
        call.apply_defaults()
        return handler(stock, call)

    return wrapper


def _is_ours(model: Any) -> bool:
    return any(kind.__module__.startswith("mlx_hyds.") for kind in type(model).__mro__)


def _load_model(stock: Function, call: BoundArguments) -> Any:
    """Note the call for `loading()`."""
    given = call.arguments
    previous = _loading.set(Loading(Path(given["model_path"]), given["lazy"], given["strict"]))
    try:
        with _safe_to_glob(given["model_path"]) as folder:
            given["model_path"] = folder
            return stock(*call.args, **call.kwargs)
    finally:
        _loading.reset(previous)


def _load_tokenizer(stock: Function, call: BoundArguments) -> Any:
    """Let a model's `TOKENIZER_DEFAULTS` name a function that loads its tokenizer."""
    if loader := (call.arguments["defaults"] or {}).get("hyds_loader"):
        options = dict(call.arguments, defaults=None)
        folder, overrides = options.pop("model_path"), options.pop("tokenizer_config_extra")
        return loader(stock, folder, overrides, **options)
    return stock(*call.args, **call.kwargs)


def _sharded_load(stock: Function, call: BoundArguments) -> Any:
    """Refuse a checkpoint with tensors missing, where mlx-lm would run on random weights."""
    loaded = stock(*call.args, **call.kwargs)
    if _is_ours(loaded[0]):
        loaded[0].require_loaded()
    return loaded


def _save(stock: Function, call: BoundArguments) -> Any:
    """Let mlx-lm find the source's generation_config.json, which it copies."""
    with _safe_to_glob(call.arguments["src_path_or_repo"]) as source:
        call.arguments["src_path_or_repo"] = source
        return stock(*call.args, **call.kwargs)


def _save_model(stock: Function, call: BoundArguments) -> Any:
    if _is_ours(model := call.arguments["model"]) and model.pools:
        raise InputError("cannot save a model whose experts stream from the disk")
    return stock(*call.args, **call.kwargs)


def _make_prompt_cache(stock: Function, call: BoundArguments) -> Any:
    """Refuse `max_kv_size`, which mlx-lm silently drops when a model makes its own cache."""
    if call.arguments["max_kv_size"] is not None and _is_ours(call.arguments["model"]):
        raise InputError(
            "--max-kv-size does not apply: this model picks its keys from the whole context. "
            "--kv-bits shrinks its cache"
        )
    return stock(*call.args, **call.kwargs)


@contextlib.contextmanager
def _safe_to_glob(folder: str | Path) -> Iterator[str | Path]:
    """`folder`, or a link to it if it holds a model of ours and its path looks like a pattern.

    mlx-lm globs without escaping, so for `flash [4-bit]` it finds nothing, or `flash 4`'s weights.
    """
    if glob.escape(str(folder)) == str(folder) or _model_type(folder) not in MODEL_TYPES:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, re.sub(r"[*?[\]]", "_", Path(folder).resolve().name))
        link.symlink_to(Path(folder).resolve())
        yield link


def _model_type(folder: str | Path) -> Any:
    from mlx_lm.utils import load_config

    try:
        return load_config(Path(folder)).get("model_type")
    except (OSError, ValueError):  # mlx-lm is about to report it
        return None


class _SavedCache:
    """Stands for our cache class, since mlx-lm reads a saved cache before it loads a model."""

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
