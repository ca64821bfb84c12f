"""What a model's chat format consists of, and what a checkpoint offers to make it from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_hyds.chat.jinja import Jinja
from mlx_hyds.chat.markup import Markup
from mlx_hyds.chat.messages import Message
from mlx_hyds.chat.sentences import ReadFile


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


class Family(NamedTuple):
    """How the checkpoints of one architecture chat."""

    chat_format: Callable[[ChatFiles], ChatFormat | None]  # None for a model that cannot chat
    # A conversation as calibration text, given the tokenizer's added tokens. It renders none of
    # the checkpoint's templates, since converting runs no code.
    transcript: Callable[[list[Message], list[str]], str]
    # What a conversion adds to tokenizer_config.json, so that it needs no other chat file.
    tokenizer_additions: Callable[[ReadFile], dict[str, Any]] = lambda _: {}
