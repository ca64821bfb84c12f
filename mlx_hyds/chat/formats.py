"""Each model type's chat format, put together from what its checkpoint has."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_hyds.chat import deepseek_v4, dsml, hy_v4, sentences
from mlx_hyds.chat.jinja import Jinja
from mlx_hyds.chat.markup import Markup


class ChatFormat(NamedTuple):
    template: Callable[..., str]  # called like `apply_chat_template`
    markup: Markup


@dataclass(frozen=True)
class ChatFiles:
    """What a checkpoint has that bears on its chat format."""

    config: dict[str, Any]
    tokenizer_config: dict[str, Any]  # with the `tokenizer_additions`
    vocabulary: Iterable[str]
    jinja: Jinja | None


def _deepseek_v4(files: ChatFiles) -> ChatFormat | None:
    stored = files.tokenizer_config.get(sentences.CONFIG_KEY)
    ours = deepseek_v4.Template(sentences.PromptStrings.from_config(stored) if stored else None)
    if files.jinja:
        return ChatFormat(deepseek_v4.AddedTemplate(files.jinja, ours), dsml.MARKUP)
    is_base_model = not stored and files.config.get("expert_dtype") == "fp8"
    return None if is_base_model else ChatFormat(ours, dsml.MARKUP)


def _hy_v4(files: ChatFiles) -> ChatFormat | None:
    markup = hy_v4.markup(files.vocabulary)
    return ChatFormat(hy_v4.Template(files.jinja), markup) if files.jinja and markup else None


class Family(NamedTuple):
    chat_format: Callable[[ChatFiles], ChatFormat | None]  # None for a model that cannot chat
    tokenizer_additions: Callable[[sentences.ReadFile], dict[str, Any]] = lambda _: {}


FAMILIES = {
    "deepseek_v4": Family(_deepseek_v4, sentences.as_config),
    "hy_v4": Family(_hy_v4),
}


def tokenizer_additions(model_type: str, read_file: sentences.ReadFile) -> dict[str, Any]:
    """What a conversion adds to tokenizer_config.json, so that it needs no other chat file."""
    return FAMILIES[model_type].tokenizer_additions(read_file)
