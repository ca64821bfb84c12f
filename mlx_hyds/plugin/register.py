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
from collections.abc import Callable, Iterator, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from inspect import BoundArguments
from pathlib import Path
from types import ModuleType
from typing import Any

from mlx_hyds import settings
from mlx_hyds.errors import InputError
from mlx_hyds.model_types import MODEL_TYPES, REFUSED_IN_MLX_LM
from mlx_hyds.plugin import is_ours, server
from mlx_hyds.plugin.loading import Loading, under_way

MIN_MLX_LM, NEXT_MLX_LM = (0, 32, 2), (0, 33)  # the range in pyproject.toml
# Private names, so that no module of mlx-lm's is ever shadowed.
ALIAS = "hyds_"

Function = Callable[..., Any]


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
    """Make mlx-lm load the `MODEL_TYPES` with our code. It is safe to call again.

    If mlx-lm is not as expected, this raises and leaves it untouched.
    """
    if not settings.enabled():
        return
    from mlx_lm import utils
    from mlx_lm.models import cache

    if hasattr(cache, "HydsCache"):
        _remap_types(utils.MODEL_REMAPPING)
        return
    _require_supported_version()
    tuner = importlib.import_module("mlx_lm.tuner.utils")
    # As attributes of the package, these two names are functions.
    generate, convert = sys.modules["mlx_lm.generate"], sys.modules["mlx_lm.convert"]
    wrappers = [
        _wrap(utils._download, _download, "path_or_hf_repo", "allow_patterns"),
        _wrap(utils.load_model, _load_model, "model_path", "model_config", "lazy", "strict"),
        _wrap(tuner.load_adapters, _load_adapters, "model", "adapter_path"),
        _wrap(utils._load_tokenizer, _load_tokenizer, "model_path", "tokenizer_config_extra"),
        _wrap(utils.sharded_load, _sharded_load),
        _wrap(utils.save, _save, "src_path_or_repo"),
        _wrap(utils.save_model, _save_model, "model"),
        _wrap(cache.make_prompt_cache, _make_prompt_cache, "model", "max_kv_size"),
        _wrap(cache.save_prompt_cache, _save_prompt_cache, "cache"),
        _wrap(generate.generate_step, _generate_step, "model", "sampler", "logits_processors"),
    ]
    batch_step = _wrap(generate.GenerationBatch._step, _batch_step, "self")

    _remap_types(utils.MODEL_REMAPPING)
    replacements = {id(wrapper.__wrapped__): wrapper for wrapper in wrappers}
    for names in map(vars, (utils, cache, tuner, generate, convert)):
        names.update({k: replacements[id(v)] for k, v in names.items() if id(v) in replacements})
    generate.GenerationBatch._step = batch_step
    cache.HydsCache = _SavedCache
    sys.meta_path.append(_Aliases())
    server.watch()


def _remap_types(remapping: dict[str, str]) -> None:
    refused = [name for name in REFUSED_IN_MLX_LM if not _upstream_has(name)]
    remapping.update({name: ALIAS + name for name in (*MODEL_TYPES, *refused)})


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


def _download(stock: Function, call: BoundArguments) -> Any:
    """Fetch the shards that the index names too. mlx-lm fetches only `model*.safetensors`."""
    folder, given = stock(*call.args, **call.kwargs), call.arguments
    everything = not given["allow_patterns"] and not Path(given["path_or_hf_repo"]).exists()
    if everything and _holds_ours(folder):
        from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS

        from mlx_hyds.checkpoint.files import LocalFiles
        from mlx_hyds.checkpoint.shards import shard_files

        files = LocalFiles(folder)
        if absent := [glob.escape(each) for each in shard_files(files) if not files.exists(each)]:
            given["allow_patterns"] = [*DEFAULT_ALLOW_PATTERNS, *absent]
            return stock(*call.args, **call.kwargs)
    return folder


def _load_model(stock: Function, call: BoundArguments) -> Any:
    """Show mlx-lm the shards that the index names, and note the call for `loading()`."""
    given = call.arguments
    if not _holds_ours(given["model_path"], given["model_config"]):
        return stock(*call.args, **call.kwargs)
    from mlx_hyds.checkpoint.files import LocalFiles, allow_many_open_files
    from mlx_hyds.checkpoint.shards import read_shards

    allow_many_open_files()
    files = LocalFiles(given["model_path"])
    files.size("config.json")  # which is then watched like the shards
    shards = read_shards(files, whole=given["strict"])
    with (
        under_way(Loading(files, shards, given["lazy"], given["strict"])),
        _linked(files.folder, shards.files) as given["model_path"],
    ):
        loaded = stock(*call.args, **call.kwargs)
    files.require_unchanged()  # MLX, the identity and a pool have each opened them by name
    return loaded


def _load_adapters(stock: Function, call: BoundArguments) -> Any:
    if not is_ours(model := call.arguments["model"]):
        return stock(*call.args, **call.kwargs)
    from mlx_hyds.runtime.folder import require_adapter

    # mlx-lm would find no layer for a streamed expert's tensors, and blame the adapter.
    model.require_in_memory(require_adapter(call.arguments["adapter_path"]))
    try:
        return stock(*call.args, **call.kwargs)
    except ValueError as error:  # another model's adapter, with a line for each of its tensors
        raise InputError(" ".join(map(str.strip, str(error).splitlines()[:2]))) from None


def _load_tokenizer(stock: Function, call: BoundArguments) -> Any:
    """Give the tokenizer of one of our models its chat format."""
    options = dict(call.arguments)
    folder, overrides = options.pop("model_path"), options.pop("tokenizer_config_extra")
    if (model_type := str(_config(folder).get("model_type"))) not in MODEL_TYPES:
        return stock(*call.args, **call.kwargs)
    from mlx_hyds.plugin import tokenizer

    return tokenizer.load(model_type, stock, folder, overrides, **options)


def _sharded_load(stock: Function, call: BoundArguments) -> Any:
    """Refuse a checkpoint with tensors missing, where mlx-lm would run on random weights."""
    loaded = stock(*call.args, **call.kwargs)
    if is_ours(model := loaded[0]):
        model.require_loaded()
        model.source.files.require_unchanged()  # its weights were read after `_load_model`
    return loaded


def _save(stock: Function, call: BoundArguments) -> Any:
    """Let mlx-lm find the source's generation_config.json, which it copies."""
    if not _holds_ours(source := call.arguments["src_path_or_repo"]):
        return stock(*call.args, **call.kwargs)
    with _linked(Path(source)) as call.arguments["src_path_or_repo"]:
        return stock(*call.args, **call.kwargs)


def _save_model(stock: Function, call: BoundArguments) -> Any:
    if is_ours(model := call.arguments["model"]) and model.pools:
        raise InputError("cannot save a model whose experts stream from the disk")
    return stock(*call.args, **call.kwargs)


def _make_prompt_cache(stock: Function, call: BoundArguments) -> Any:
    """Refuse `max_kv_size`, which mlx-lm silently drops when a model makes its own cache."""
    if call.arguments["max_kv_size"] is not None and is_ours(call.arguments["model"]):
        raise InputError(
            "--max-kv-size does not apply: this model picks its keys from the whole context. "
            "--kv-bits shrinks its cache"
        )
    return stock(*call.args, **call.kwargs)


def _save_prompt_cache(stock: Function, call: BoundArguments) -> Any:
    """Sign our caches. Their `state` cannot, since mlx-lm also reads it to generate."""
    if isinstance(caches := call.arguments["cache"], Sequence):
        for cache in filter(is_ours, caches):
            cache.sign()
    return stock(*call.args, **call.kwargs)


def _generate_step(stock: Function, call: BoundArguments) -> Any:
    if not is_ours(call.arguments["model"]):
        return stock(*call.args, **call.kwargs)
    from mlx_hyds.plugin import decoding

    return decoding.generate_step(stock, call)


def _batch_step(stock: Function, call: BoundArguments) -> Any:
    if not is_ours((batch := call.arguments["self"]).model):
        return stock(*call.args, **call.kwargs)
    from mlx_hyds.plugin import decoding

    return decoding.batch_step(stock, batch)


@contextlib.contextmanager
def _linked(folder: Path, shards: Sequence[str] = ()) -> Iterator[Path]:
    """A folder of links, in which mlx-lm finds `folder`'s small files and exactly these shards.

    It takes every `model*.safetensors`. It also globs without escaping, so for `flash [4-bit]`
    it would find nothing, or `flash 4`'s weights.
    """
    names = {file.name: file.name for file in folder.iterdir() if file.suffix != ".safetensors"}
    names |= {f"model-{number}.safetensors": shard for number, shard in enumerate(shards)}
    with tempfile.TemporaryDirectory() as scratch:
        for link, name in names.items():
            Path(scratch, link).symlink_to(folder.absolute() / name)
        yield Path(scratch)


def _holds_ours(folder: str | Path, changes: dict | None = None) -> bool:
    """Whether mlx-lm will build one of our models from a folder, given these changes of config."""
    config = _config(folder)
    config = config and config | (changes or {})
    return str(config.get("model_type")) in MODEL_TYPES and config.get("model_file") is None


def _config(folder: str | Path) -> dict[str, Any]:
    """The folder's config.json, or nothing if it cannot be read, which mlx-lm will report."""
    from mlx_lm.utils import load_config

    try:
        return load_config(Path(folder))
    except (OSError, ValueError):
        return {}


class _SavedCache:
    """Stands for our cache class, since mlx-lm reads a saved cache before it loads a model."""

    @staticmethod
    def from_state(state: Any) -> Any:
        from mlx_hyds.plugin.cache import HydsCache

        return HydsCache.from_state(state)


class _Aliases(MetaPathFinder, Loader):
    """Serves `mlx_hyds.plugin.model` under the name that mlx-lm imports for each of our types."""

    prefix = f"mlx_lm.models.{ALIAS}"

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.startswith(self.prefix) else None

    def exec_module(self, module: ModuleType) -> None:
        model_type = module.__name__.removeprefix(self.prefix)
        if _upstream_has(model_type):
            notice = f"mlx_hyds: running {model_type}; MLX_HYDS=off gives it back to mlx-lm"
            print(notice, file=sys.stderr)
        sys.modules[module.__name__] = importlib.import_module("mlx_hyds.plugin.model")
