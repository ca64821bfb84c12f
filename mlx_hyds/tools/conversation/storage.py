"""Saved conversations: NAME holds the text and settings, NAME.cache.safetensors the cache.

The cache is only a shortcut. It carries its own tokens, so the JSON may be edited or moved alone.
"""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache

from mlx_hyds.chat.markup import Tools
from mlx_hyds.chat.messages import Message, effort_level, function_of, normalized
from mlx_hyds.checkpoint.files import parse_json
from mlx_hyds.engine.options import Sampling
from mlx_hyds.errors import InputError
from mlx_hyds.parallel import ranks
from mlx_hyds.tools.conversation.engine import Engine

VERSION_KEY, VERSION = "mlx_hyds_conversation", 1


@dataclass
class Saved:
    system: str
    effort: str | None
    max_tokens: int | None
    sampling: Sampling
    tools: Tools
    messages: list[Message]


FIELDS = [field.name for field in fields(Saved)]


def save(path: Path, saved: Saved, engine: Engine) -> None:
    ranks.on_first(lambda: _write_text(path, saved))
    if engine.tokens and not ranks.is_distributed():
        about = {"model": engine.fingerprint, "tokens": json.dumps(engine.tokens)}
        _replace(_cache_path(path), lambda new: save_prompt_cache(str(new), engine.cache, about))
    else:  # an earlier save's would still hold the earlier text
        ranks.on_first(lambda: _cache_path(path).unlink(missing_ok=True))


def read(path: Path) -> Saved:
    stored = ranks.on_first(lambda: _read_json(path))
    try:
        return _checked(Saved(**{name: stored[name] for name in FIELDS}))
    except KeyError as missing:
        raise InputError(f"{path} has no {missing}") from None
    except (InputError, TypeError) as error:
        raise InputError(f"{path}: {error}") from None


def restore_cache(path: Path, engine: Engine) -> str | None:
    """Gives the engine the saved cache, or returns why not."""
    file = _cache_path(path)
    if ranks.is_distributed() or not file.exists():
        return "no cache was saved with it"
    try:
        cache, about = load_prompt_cache(str(file), return_metadata=True)
        if about["model"] != engine.fingerprint:
            return "its cache is from another model"
        engine.forget()  # there may be no room for both
        mx.eval([part.state for part in cache])
        engine.cache, engine.tokens = cache, json.loads(about["tokens"])
    except (KeyError, RuntimeError, ValueError) as error:
        return f"its cache cannot be read ({error})"
    return None


def _cache_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.cache.safetensors")


def _write_text(path: Path, saved: Saved) -> None:
    if path.exists():
        try:
            _read_json(path)
        except InputError:
            raise InputError(f"{path} exists and is no conversation: choose another name") from None
    text = json.dumps({VERSION_KEY: VERSION, **asdict(saved)}, ensure_ascii=False, indent=1)
    _replace(path, lambda new: new.write_text(text + "\n", "utf-8", errors="replace"))


def _replace(path: Path, write: Callable[[Path], Any]) -> None:
    """A full disk or an interruption must leave the earlier save whole."""
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}")
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as scratch:
        new = Path(scratch, path.name)
        try:
            write(new)
        except RuntimeError as error:  # MLX's
            raise InputError(f"cannot write {path}: {error}") from None
        os.replace(new, path)


def _read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        # A slip of the keyboard may name the cache, or a shard of 5 GB.
        looks_right = b"{" in file.read(8) or path.stat().st_size < 2**20
    stored = parse_json(path.read_bytes(), str(path)) if looks_right else {}
    if VERSION_KEY not in stored:
        raise InputError(f"{path} is not a saved conversation")
    if stored[VERSION_KEY] != VERSION:
        raise InputError(f"{path} has format {stored[VERSION_KEY]!r}; this reads {VERSION}")
    return stored


def _checked(saved: Any) -> Saved:
    if not isinstance(saved.system, str) or not isinstance(saved.messages, list):
        raise InputError("system must be text, and messages a list")
    if saved.max_tokens is not None and not (
        type(saved.max_tokens) is int and saved.max_tokens > 0
    ):
        raise InputError("max_tokens must be a positive whole number or null")
    effort_level(None, saved.effort)
    for tool in saved.tools or ():
        function_of(tool)
    if not isinstance(saved.sampling, dict):
        raise InputError("sampling must be an object")
    saved.sampling = Sampling(**saved.sampling)
    saved.messages = normalized(saved.messages) if saved.messages else []
    return saved
