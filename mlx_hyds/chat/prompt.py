"""A request's messages or raw text as tokens. Any number of threads may call this at once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mlx_hyds.chat.encoding import PromptText, encode, masked
from mlx_hyds.chat.grammar import reply_grammar
from mlx_hyds.chat.markup import Markup, Tools
from mlx_hyds.chat.messages import (
    Message,
    as_turns,
    developer_as_system,
    effort_level,
    function_of,
    normalized,
)
from mlx_hyds.chat.parser import ReplyParser
from mlx_hyds.errors import InputError

# A client's template options that are passed on. Others could replace the template itself.
_SWITCHES = ("drop_thinking", "preserved_thinking")


@dataclass(frozen=True)
class Prompt:
    """Tokens to continue, and what it takes to read the reply."""

    tokens: list[int]
    markup: Markup | None = None
    tools: Tools = None
    thinking: bool = False  # whether the reply starts inside the reasoning
    grammar: str | None = None  # that the reply must follow, for a `grammar.Matcher`
    begun: str = ""  # the prose that the reply goes on from, which may have opened a quote

    def parser(self, **options: Any) -> ReplyParser:
        return ReplyParser(
            self.markup, thinking=self.thinking, tools=self.tools, begun=self.begun, **options
        )


def text_prompt(tokenizer: Any, text: str, *, limit: int) -> Prompt:
    """A raw prompt, in which control tokens are real. Raises `ContextOverflow` past `limit`."""
    return Prompt(encode(tokenizer, text, limit))


def chat_prompt(
    tokenizer: Any,
    messages: Iterable[Message],
    *,
    limit: int,
    tools: Tools = None,
    effort: str | None = None,
    response_format: Any = None,
    continue_final: bool = False,
    forced_call: str | None = None,
    single_call: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Prompt:
    """The prompt for the assistant's next turn. Raises `ContextOverflow` past `limit` tokens.

    With `continue_final` the reply goes on from the last message, which is the assistant's.
    `forced_call` requires a call to the tool of that name, or with "" to any. The prompt's grammar
    enforces that, `single_call`, strict tools and the response format. `options` are a client's
    `chat_template_kwargs`, and overrule `effort`.
    """
    markup = getattr(tokenizer, "markup", None)
    if markup is None:
        raise InputError("this model has no chat format, so it can only continue raw text")
    options = options or {}
    turns = as_turns(developer_as_system(normalized(messages)))
    begun = _begun_turn(turns) if continue_final else None
    effort = _chosen_effort(effort, options)
    offered = tools if forced_call is None else _offered(tools, forced_call)

    text = tokenizer.apply_chat_template(
        turns,
        tokenize=False,
        add_generation_prompt=True,
        tools=tools or None,
        response_format=response_format,
        reasoning_effort=effort,
        **{name: bool(options[name]) for name in _SWITCHES if name in options},
    ).masked
    thinking = text.rstrip().endswith(markup.think_start)
    prose = ""
    if begun:
        text += masked(begun["reasoning_content"]) if thinking else ""
        if begun["content"]:
            text += (markup.think_end if thinking else "") + masked(begun["content"])
            thinking = False
        if forced_call is None:  # such a call is real wherever it stands
            prose = begun["reasoning_content" if thinking else "content"]
    tokens = encode(tokenizer, PromptText(text), limit)
    if begun and begun["content"] and response_format:
        raise InputError("a response format cannot be enforced on an answer that is already begun")
    grammar = reply_grammar(
        tokenizer,
        thinking=thinking,
        response_format=response_format,
        tools=offered,
        must_call=forced_call is not None,
        single_call=single_call or bool(forced_call),
    )
    return Prompt(tokens, markup, tools, thinking, grammar, prose)


def _begun_turn(turns: list[Message]) -> Message:
    """Takes the turn to continue off the end."""
    if len(turns) < 2 or turns[-1]["role"] != "assistant" or "tool_calls" in turns[-1]:
        raise InputError("only an assistant's reply to a message, without calls, can be continued")
    return turns.pop()


def _chosen_effort(effort: str | None, options: Mapping[str, Any]) -> str | None:
    mode = {"thinking": True, "chat": False}.get(str(options.get("thinking_mode")))
    switches = (options.get("enable_thinking"), options.get("thinking"), mode)
    enabled = next((switch for switch in switches if switch is not None), None)
    level = effort_level(enabled, options.get("reasoning_effort") or effort)
    return None if enabled and level == "none" else level


def _offered(tools: Tools, name: str) -> Tools:
    """The tools that a forced call may go to."""
    offered = [tool for tool in tools or () if name in ("", function_of(tool)["name"])]
    if not offered:
        raise InputError(f"a call to {name or 'a tool'} is required, but tools does not list one")
    return offered
