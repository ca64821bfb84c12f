"""Gives mlx-lm's tokenizer each model's chat format, think tags and tool parser."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.utils import load_config

from mlx_hyds.chat.encoding import PromptText, encode
from mlx_hyds.chat.formats import ChatFiles, ChatFormat
from mlx_hyds.chat.markup import Call, Markup, Tools
from mlx_hyds.chat.messages import Message
from mlx_hyds.chat.parser import parse
from mlx_hyds.errors import InputError
from mlx_hyds.models import architecture_named
from mlx_hyds.plugin import server

# Conversions made with forks of mlx-lm name modules here that stock mlx-lm does not have.
_MODULE_KEYS = ("chat_template_type", "tool_parser_type")
_NOT_JINJA = "{{ raise_exception('this chat format is code: call apply_chat_template') }}"


class ChatTokenizer(TokenizerWrapper):
    def __init__(self, stock: TokenizerWrapper, chat_format: ChatFormat) -> None:
        markup = chat_format.markup
        super().__init__(
            stock._tokenizer,
            lambda _: stock.detokenizer,
            eos_token_ids=stock.eos_token_ids,
            chat_template=chat_format.apply,
            tool_call_start=markup.calls_start,
            tool_call_end=markup.calls_end,
            tool_parser=self._parse_block,
            response_format={"transitions": _transitions(markup)},
        )
        self._chat_format = chat_format
        self._markup = markup.with_controls(stock.get_added_vocab())
        self._think_start, self._think_end = markup.think_start, markup.think_end
        self._think_start_tokens = tuple(self.encode_text(markup.think_start))
        self._think_end_tokens = tuple(self.encode_text(markup.think_end))

    @property
    def chat_format(self) -> ChatFormat:
        return self._chat_format

    @property
    def markup(self) -> Markup:
        return self._markup

    @property
    def chat_template(self) -> Any:
        """Never None, which `mlx_lm.evaluate` and mlx-lm's model cards take for no chat format."""
        return self._tokenizer.chat_template or _NOT_JINJA

    @chat_template.setter
    def chat_template(self, template: Any) -> None:
        self._tokenizer.chat_template = None if template == _NOT_JINJA else template

    def encode(self, text: Any, *args: Any, **options: Any) -> Any:
        """As in transformers, but in a rendered prompt what users wrote stays text."""
        if isinstance(text, PromptText) and not args and options.keys() <= {"add_special_tokens"}:
            return self.encode_text(text)
        return self._tokenizer.encode(text, *args, **options)

    def encode_text(self, text: str) -> list[int]:
        return encode(self, text)

    def apply_chat_template(
        self, conversation: Iterable[Message], *, tokenize: bool = True, **options: Any
    ) -> Any:
        """As in mlx-lm, but a control token that any argument spells out is encoded as text."""
        if options.get("chat_template") is not None:  # mlx_lm.server passes on a client's options
            raise InputError("a request cannot bring its own chat template")
        text = self._chat_format.apply(conversation, **options)
        return self.encode_text(text) if tokenize else text

    def _parse_block(self, text: str, tools: Tools) -> list[Call]:
        """mlx-lm's tool parser. Its server has taken off the opener: the block's, or a call's."""
        tools = tools or [{"name": ""}]  # this text can no longer become content
        readings = (
            parse(self._markup, opener + text, tools, thinking=False).tool_calls
            for opener in (self._markup.calls_start, self._markup.call_start)
        )
        if calls := max(readings, key=len):
            return [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
        raise ValueError("there is no whole tool call")


def _transitions(markup: Markup) -> dict[str, list[tuple[str, str]]]:
    """Where mlx-lm's `TextStateMachine` enters and leaves a block of calls."""
    starts, ends = zip(
        (markup.calls_start, markup.calls_end), *markup.misspelled_blocks, strict=True
    )

    def entries(tags: Iterable[str]) -> list[tuple[str, str]]:
        # The blank line before a call is markup. Left in the content, it would come back doubled.
        return [(lead + tag, "tool") for tag in tags for lead in {markup.before_calls, ""}]

    exits = [(end, "normal") for end in ends]
    return {
        "reasoning": entries(starts),
        "normal": entries([*starts, markup.call_start]) + exits,
        "tool": exits,
    }


def load(
    model_type: str,
    load_stock: Callable[..., TokenizerWrapper],
    folder: Path,
    overrides: dict[str, Any] | None = None,
    **options: Any,
) -> TokenizerWrapper:
    """Stands in for mlx-lm's tokenizer loader. A model with no chat format keeps the stock one."""
    stock = load_stock(folder, {**(overrides or {}), **dict.fromkeys(_MODULE_KEYS)}, **options)
    config = stock.init_kwargs  # what stock tools write to tokenizer_config.json
    for key in _MODULE_KEYS:
        config.pop(key, None)
    if isinstance(stock.chat_template, str):  # or every prompt would begin with the mark
        stock.chat_template = stock.chat_template.removeprefix("\ufeff")

    family = architecture_named(model_type).chat
    config |= family.tokenizer_additions(lambda name: _read(folder / name)) | config
    jinja = partial(_render, stock._tokenizer) if stock.chat_template is not None else None
    files = ChatFiles(load_config(folder), config, stock.get_vocab(), jinja)
    chat_format = family.chat_format(files)
    server.wrap_running()
    return ChatTokenizer(stock, chat_format) if chat_format else stock


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _render(tokenizer: Any, messages: list[Message], **options: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"the chat template refuses this request: {error}") from None
