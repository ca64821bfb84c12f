"""Gives mlx-lm's tokenizer each model's chat format, think tags and tool parser."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mlx_lm.generate import TextStateMachine
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.utils import load_config

from mlx_hyds.chat import deepseek_v4, dsml, hy_v4, sentences
from mlx_hyds.chat.markup import Markup
from mlx_hyds.chat.messages import Message, effort_level, normalized

Template = Callable[..., str]

# Conversions made with forks of mlx-lm name modules here that stock mlx-lm does not have.
_MODULE_KEYS = ("chat_template_type", "tool_parser_type")
# A Unicode noncharacter, which marks where the tokenizer must not join two pieces of text.
_BREAK = "\ufdd0"
# The added tokens that shape a conversation: those between bars, think tags, and Hy4's tags.
_CONTROL = re.compile(r".*｜.*|<\|.+\|>|</?(think|\w+:\w+)>")


class ChatTokenizer(TokenizerWrapper):
    def __init__(self, stock: TokenizerWrapper, template: Template, markup: Markup) -> None:
        # The blank line before a call is markup. Left in the content, it would come back doubled.
        starts = {markup.before_calls + markup.calls_start, markup.calls_start}
        to_tool = [(start, "tool") for start in sorted(starts)]
        super().__init__(
            stock._tokenizer,
            lambda _: stock.detokenizer,
            eos_token_ids=stock.eos_token_ids,
            chat_template=template,
            tool_call_start=markup.calls_start,
            tool_call_end=markup.calls_end,
            tool_parser=markup.parse_calls,
            response_format={"transitions": {"normal": to_tool, "reasoning": to_tool}},
        )
        self._markup = markup
        self._think_start, self._think_end = markup.think_start, markup.think_end
        self._think_start_tokens = tuple(self.encode_text(markup.think_start))
        self._think_end_tokens = tuple(self.encode_text(markup.think_end))
        controls = [
            re.escape(token) for token in self.get_added_vocab() if _CONTROL.fullmatch(token)
        ]
        self._controls = re.compile("|".join(controls) or "(?!)")

    @property
    def markup(self) -> Markup:
        return self._markup

    def reply_machine(self, stop_words: Sequence[str] = ()) -> TextStateMachine:
        """mlx-lm's, except that only the prompt opens reasoning: an answer may name the tag."""
        markup, to_tool = self._markup, self.response_transitions["normal"]
        edges = {
            "reasoning": [(markup.think_end, "normal"), *to_tool],
            "normal": to_tool,
            "tool": [(markup.calls_end, "normal")],
        }
        return TextStateMachine(
            {state: [*out, *((word, state) for word in stop_words)] for state, out in edges.items()}
        )

    def encode_text(self, text: str) -> list[int]:
        return self.encode(text, add_special_tokens=False)

    def apply_chat_template(
        self, conversation: Iterable[Message], *, tokenize: bool = True, **options: Any
    ) -> Any:
        """As in mlx-lm, but a control token that a user or a tool spells out is encoded as text."""
        if not tokenize:
            return self._chat_template(conversation, **options)
        messages = normalized(conversation)
        for message in messages:
            if message["role"] in ("user", "tool"):
                message["content"] = self._controls.sub(_broken, message["content"])
        pieces = self._chat_template(messages, **options).split(_BREAK)
        return [token for piece in pieces for token in self.encode_text(piece)]


def _broken(control: re.Match[str]) -> str:
    return control[0][0] + _BREAK + control[0][1:]


def load(
    model_type: str,
    load_stock: Callable[..., TokenizerWrapper],
    folder: Path,
    overrides: dict[str, Any] | None = None,
    **options: Any,
) -> TokenizerWrapper:
    """Stands in for mlx-lm's tokenizer loader. A model with no chat format keeps the stock one."""
    stock = load_stock(folder, {**(overrides or {}), **dict.fromkeys(_MODULE_KEYS)}, **options)
    for key in _MODULE_KEYS:
        stock.init_kwargs.pop(key, None)
    jinja = None
    if isinstance(stock.chat_template, str):  # or every prompt would begin with the mark
        stock.chat_template = stock.chat_template.removeprefix("\ufeff")
    if stock.chat_template is not None:
        jinja = partial(stock._tokenizer.apply_chat_template, tokenize=False)

    if model_type == "hy_v4":
        markup = hy_v4.markup(stock.get_vocab())
        return ChatTokenizer(stock, hy_v4.Template(jinja), markup) if jinja and markup else stock
    found = _deepseek_sentences(folder, stock.init_kwargs)
    if jinja:
        return ChatTokenizer(stock, partial(_third_party_template, jinja), dsml.MARKUP)
    if found is None and load_config(folder).get("expert_dtype") == "fp8":  # a Base model
        return stock
    return ChatTokenizer(stock, deepseek_v4.Template(found), dsml.MARKUP)


def _deepseek_sentences(folder: Path, config: dict[str, Any]) -> sentences.PromptStrings | None:
    if sentences.CONFIG_KEY in config:
        return sentences.PromptStrings.from_config(config[sentences.CONFIG_KEY])
    found = sentences.read(lambda name: _read(folder / name))
    if found:  # so that they outlive mlx_lm.convert and mlx_lm.fuse
        config[sentences.CONFIG_KEY] = found.to_config()
    return found


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _third_party_template(
    jinja: Template,
    messages: Iterable[Message],
    *,
    enable_thinking: bool | None = True,
    reasoning_effort: str | None = None,
    **options: Any,
) -> str:
    """A Jinja template that someone added to DeepSeek-V4 may switch thinking by either name."""
    effort = effort_level(enable_thinking, reasoning_effort)
    thinking = effort != "none"
    options = {"thinking_mode": "thinking" if thinking else "chat", **options}
    if thinking and effort:
        options["reasoning_effort"] = effort
    return jinja(normalized(messages), enable_thinking=thinking, **options)
