"""Saved conversations: NAME holds the text and settings, NAME.cache.safetensors the cache.

The cache is only a shortcut. It carries its own tokens, so the JSON may be edited or moved alone.
"""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from mlx_hyds.atomic import atomic_write
from mlx_hyds.chat.messages import Message, function_of, normalized
from mlx_hyds.chat.request import effort_level
from mlx_hyds.checkpoint.files import parse_json
from mlx_hyds.engine.engine import Engine
from mlx_hyds.engine.options import Sampling
from mlx_hyds.errors import InputError
from mlx_hyds.parallel import ranks
from mlx_hyds.plugin.cache import ForeignCache
from mlx_hyds.tools.conversation.cache_file import (
    is_conversation_cache,
    restore_cache,
    save_cache,
)
from mlx_hyds.validation import no_other_keys, validated

VERSION_KEY, VERSION = "mlx_hyds_conversation", 2


@no_other_keys
@dataclass
class Saved:
    """The attributes of a `Conversation` that its file holds."""

    system: str | None
    effort: str | None
    max_tokens: Annotated[int, Field(ge=0)] | None
    sampling: Sampling
    tools: list[dict[str, Any]] | None
    messages: list[Message]
    tool_choice: str = "auto"  # from format 2 on, as are the next
    response_format: dict[str, Any] | None = None
    thinking_budget: Annotated[int, Field(ge=0)] | None = None


FIELDS = [field.name for field in fields(Saved)]


def save(path: Path, saved: Saved, engine: Engine, tokens: list[int]) -> None:
    """Writes both files, for their owner's eyes only. The cache holds no more than `tokens`."""
    cache = _cache_path(path)
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}")
    if path.exists():
        try:
            _read_json(path)
        except InputError:
            raise InputError(f"{path} exists and is no conversation: choose another name") from None
    if cache.exists() and not is_conversation_cache(cache):
        raise InputError(f"{cache} exists and is no conversation's cache: choose another name")
    text = json.dumps({VERSION_KEY: VERSION, **asdict(saved)}, ensure_ascii=False, indent=1)
    with atomic_write(path, private=True) as stream:
        stream.write(f"{text}\n".encode(errors="replace"))
    if ranks.is_distributed() or not save_cache(engine, tokens, cache):
        cache.resolve().unlink(missing_ok=True)  # an earlier save's would hold the earlier text


def read(path: Path) -> Saved:
    """Checks the whole file, so that a damaged one changes nothing."""
    stored = _read_json(path)
    try:
        saved = validated(Saved, {name: stored[name] for name in FIELDS if name in stored})
        effort_level(saved.effort)
        for tool in saved.tools or ():
            function_of(tool)
        saved.messages = saved.messages and normalized(saved.messages)
    except InputError as error:
        raise InputError(f"{path}: {error!s:.300}") from None
    return saved


def offer_cache(path: Path, engine: Engine) -> str | None:
    """Gives the engine the saved cache, or returns why not."""
    file = _cache_path(path)
    if ranks.is_distributed() or not file.exists():
        return "no cache was saved with it"
    try:
        restore_cache(engine, file)
    except ForeignCache:
        return "its cache is from another model"
    except Exception as error:  # damage can make mlx-lm's reader raise anything
        return f"its cache cannot be read ({error})"
    return None


def _cache_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.cache.safetensors")


def _read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        # A slip of the keyboard may name the cache, or a shard of 5 GB.
        looks_right = b"{" in file.read(8) or path.stat().st_size < 2**20
    stored = parse_json(path.read_bytes(), str(path)) if looks_right else {}
    if VERSION_KEY not in stored:
        raise InputError(f"{path} is not a saved conversation")
    if stored[VERSION_KEY] not in (1, VERSION):
        raise InputError(f"{path} has format {stored[VERSION_KEY]!r}; this reads up to {VERSION}")
    return stored
