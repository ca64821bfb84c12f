"""A chat request or raw text as tokens. Any number of threads may call this at once."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from mlx_hyds.chat.encoding import PromptText, encode, masked
from mlx_hyds.chat.grammar import reply_grammar
from mlx_hyds.chat.markup import Markup, Tools
from mlx_hyds.chat.messages import Message, developer_as_system, joined
from mlx_hyds.chat.parser import ReplyParser
from mlx_hyds.chat.request import ChatRequest
from mlx_hyds.errors import InputError


@dataclass(frozen=True)
class Prompt:
    """Tokens to continue, and what it takes to read the reply."""

    tokens: list[int]
    markup: Markup | None = None
    tools: Tools = None
    thinking: bool = False  # whether the reply starts inside the reasoning
    grammar: str | None = None  # that the reply must follow, for a `grammar.Matcher`
    begun: str = ""  # the prose that the reply goes on from, which may have opened a quote
    single_call: bool = False  # the reply ends with its first call
    thinking_budget: int | None = None  # only if it is `thinking`

    def parser(self, *, stop: Iterable[str] = (), streamed: bool = False) -> ReplyParser:
        return ReplyParser(
            self.markup,
            thinking=self.thinking,
            tools=self.tools,
            stop=stop,
            begun=self.begun,
            streamed=streamed,
            single_call=self.single_call,
            thinking_budget=self.thinking_budget,
        )


def text_prompt(tokenizer: Any, text: str, *, limit: int) -> Prompt:
    """A raw prompt, in which control tokens are real. Raises `ContextOverflow` past `limit`."""
    return Prompt(encode(tokenizer, text, limit))


def chat_prompt(tokenizer: Any, request: ChatRequest, *, limit: int) -> Prompt:
    """The prompt for the assistant's next turn. Raises `ContextOverflow` past `limit` tokens.

    Its grammar enforces a required call, strict tools and the response format.
    """
    markup = getattr(tokenizer, "markup", None)
    if markup is None:
        raise InputError("this model has no chat format, so it can only continue raw text")
    choice, callable_tools = request.tool_choice, request.callable_tools()
    must_call = choice.mode == "required"
    # When one tool is named, showing them all keeps the prefix cache.
    tools = list(request.tools) if choice.names_one else callable_tools
    messages = developer_as_system(tokenizer.chat_format.read(request.messages))
    begun = _take_begun_turn(messages) if request.continue_final else None

    text = tokenizer.chat_format.render(
        messages,
        add_generation_prompt=True,
        tools=tools or None,
        response_format=request.response_format,
        reasoning_effort=request.effort,
        **request.template_options,
    ).masked
    thinking = text.rstrip().endswith(markup.think_start)
    prose = ""
    if begun:
        text += masked(begun["reasoning_content"]) if thinking else ""
        if begun["content"]:
            text += (markup.think_end if thinking else "") + masked(begun["content"])
            thinking = False
        if not must_call:  # a required call is real wherever it stands
            prose = begun["reasoning_content" if thinking else "content"]
    tokens = encode(tokenizer, PromptText(text), limit)
    if begun and begun["content"] and request.response_format:
        raise InputError("a response format cannot be enforced on an answer that is already begun")
    grammar = reply_grammar(
        tokenizer,
        thinking=thinking,
        response_format=request.response_format,
        tools=callable_tools,
        must_call=must_call,
        single_call=choice.names_one or not request.parallel_calls,
    )
    return Prompt(
        tokens,
        markup,
        tools,
        thinking,
        grammar,
        begun=prose,
        single_call=not request.parallel_calls,
        thinking_budget=request.thinking_budget if thinking else None,
    )


def _take_begun_turn(messages: list[Message]) -> Message:
    """Removes the assistant's messages from the end, and returns them as one turn."""
    run = list(takewhile(lambda message: message["role"] == "assistant", reversed(messages)))
    if not 0 < len(run) < len(messages) or any("tool_calls" in message for message in run):
        raise InputError("only an assistant's reply to a message, without calls, can be continued")
    del messages[-len(run) :]
    return joined(run[::-1])
