"""A chat request or raw text as tokens. Any number of threads may call this at once."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from mlx_hyds.chat.deferred import place_tools
from mlx_hyds.chat.encoding import PromptText, encode, masked
from mlx_hyds.chat.grammar import reply_grammar
from mlx_hyds.chat.markup import Markup, Tools
from mlx_hyds.chat.messages import Message, developer_as_system, joined
from mlx_hyds.chat.outline import Outline
from mlx_hyds.chat.parser import ReplyParser
from mlx_hyds.chat.request import ChatRequest
from mlx_hyds.errors import InputError

# Two questions may begin alike, and a token may span the start of one.
QUESTION_MARGIN = 8
# The start of the definition of a tool that starts or manages subagents, up to its name's end.
_SUBAGENT_TOOL = re.compile(r'"name": "(?:[\w.-]*agent|task")', re.IGNORECASE)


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
    branches: Sequence[int] = ()  # the positions at which other chats are likely to part from it
    outline: Outline | None = None  # of a chat
    thinking_budget: int | None = None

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

    Its grammar enforces the tool choice, strict tools and the response format. The tool choice
    changes no token, so it keeps the prefix cache.
    """
    markup = getattr(tokenizer, "markup", None)
    if markup is None:
        raise InputError("this model has no chat format, so it can only continue raw text")
    choice, callable_tools = request.tool_choice, request.callable_tools()
    must_call = choice.mode == "required"
    messages, listed = place_tools(request.messages, request.tools, choice.names or ())
    messages = developer_as_system(tokenizer.chat_format.read(messages))
    begun = _take_begun_turn(messages) if request.continue_final else None

    text = tokenizer.chat_format.render(
        messages,
        add_generation_prompt=True,
        tools=listed or None,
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
        withheld=len(callable_tools) < len(request.all_tools()),
        must_call=must_call,
        single_call=choice.names_one or not request.parallel_calls,
    )
    return Prompt(
        tokens,
        markup,
        callable_tools,
        thinking,
        grammar,
        begun=prose,
        single_call=not request.parallel_calls,
        thinking_budget=request.thinking_budget,
        branches=_branches(tokenizer, request.messages, text, tokens),
        outline=Outline.of(request, messages, listed),
    )


def _branches(
    tokenizer: Any, messages: Sequence[Message], text: str, tokens: list[int]
) -> list[int]:
    """Where the system text and tools end and, in a new chat, where its question begins.

    Agents put notes between the two, which are the same in each chat too. And a subagent's prompt
    is often its parent's, up to the first tool for subagents, which it lacks.
    """
    system_end = tokenizer.convert_tokens_to_ids(tokenizer.chat_format.system_end)
    branches = [tokens.index(system_end) + 1] if system_end in tokens else []
    if at := _question_start(messages, text, tokenizer.chat_format.system_end):
        from_there = encode(tokenizer, PromptText(text[at:]))
        branches.append(len(tokens) - len(from_there) + QUESTION_MARGIN)
        if tool := _SUBAGENT_TOOL.search(text, 0, text.find(tokenizer.chat_format.system_end)):
            branches.insert(0, len(encode(tokenizer, PromptText(text[: tool.end()]))))
    return branches


def _question_start(messages: Sequence[Message], text: str, system_end: str) -> int:
    """Where the last piece of the user's text is, or 0 if that has been answered.

    It is sought piece by piece, since a short one may also occur in the notes around it.
    """
    pieces: list[Any] = []
    for message in messages:
        match message:
            case {"role": "assistant"}:
                return 0
            case {"role": "user", "content": content}:
                pieces += content if isinstance(content, list) else [content]
    start, end = 0, max(text.find(system_end), 0)
    for piece in pieces:
        match piece:
            case str(words) | {"text": str(words)}:
                if (start := text.find(masked(words.strip()), end)) < 0:
                    return 0
                end = start + len(words.strip())
    return start


def _take_begun_turn(messages: list[Message]) -> Message:
    """Removes the assistant's messages from the end, and returns them as one turn."""
    run = list(takewhile(lambda message: message["role"] == "assistant", reversed(messages)))
    if not 0 < len(run) < len(messages) or any("tool_calls" in message for message in run):
        raise InputError("only an assistant's reply to a message, without calls, can be continued")
    del messages[-len(run) :]
    return joined(run[::-1])
