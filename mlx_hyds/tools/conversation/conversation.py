"""A chat from Python. The REPL is built on it too."""

import queue
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from mlx_hyds.chat.markup import Tools
from mlx_hyds.chat.messages import Message
from mlx_hyds.chat.parser import Delta, ParsedReply, ReplyAssembler
from mlx_hyds.chat.prompt import Prompt, chat_prompt
from mlx_hyds.chat.request import ChatRequest, ToolChoice, effort_level
from mlx_hyds.engine.engine import Engine, Ticket
from mlx_hyds.engine.events import Done, Event, Failed, Progress, Request, Statistics, Token
from mlx_hyds.engine.options import Sampling
from mlx_hyds.errors import GarbageError, InputError
from mlx_hyds.paths import user_path
from mlx_hyds.tools.conversation import storage
from mlx_hyds.tools.conversation.classes import as_schema, with_schemas


class Piece(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


@dataclass
class Reply(ParsedReply):
    """The `reasoning`, `content` and `tool_calls` of one reply, with its counts and speeds."""

    statistics: Statistics = field(default_factory=Statistics)

    def to_message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call["id"], "function": {key: call[key] for key in ("name", "arguments")}}
                for call in self.tool_calls
            ]
        return message


class Conversation:
    """A chat with DeepSeek-V4 or Hy4.

    `messages` and the settings are ordinary attributes, to be changed at will: the engine runs
    only the part of a prompt that it has not seen. Each reply's seed comes from `mx.random`.
    """

    def __init__(
        self,
        model: str | Path | Engine,
        *,
        system: str = "",
        tools: Tools = None,
        tool_choice: str = "auto",
        response_format: Any = None,
        effort: str | None = None,
        thinking_budget: int | None = None,
        max_tokens: int | None = None,
        **sampling: Any,
    ) -> None:
        self.engine = model if isinstance(model, Engine) else Engine(model)
        if not self.engine.tokenizer.has_chat_template:
            raise InputError(f"{self.engine.folder} has no chat format: use mlx_lm.generate")
        self.system = system
        self.tools = tools
        self.tool_choice = tool_choice  # or "none", "required", or the name of the tool to call
        self.response_format = response_format  # the answer's JSON schema, or a pydantic class
        self.effort = effort  # None is the checkpoint's default, and "none" is no thinking
        self.thinking_budget = thinking_budget  # the most tokens of reasoning in one reply
        self.max_tokens = max_tokens
        self.sampling = Sampling.of_checkpoint(self.engine.folder).changed(**sampling)
        self.messages: list[Message] = []
        self.last_reply = Reply()
        self._running: Ticket | None = None
        self._stop_asked = False  # which may come while the prompt is still being tokenized

    def send(self, text: str | None = None) -> Reply:
        """Adds a user message, if there is one, and returns the reply."""
        for _ in self.stream(text):
            pass
        return self.last_reply

    def stream(
        self, text: str | None = None, on_progress: Callable[[int, int], object] | None = None
    ) -> Generator[Piece, None, None]:
        """As `send`, piece by piece. If it is left early, what was said so far is kept.

        A reply that ends in a `GarbageError` is not, and `send()` tries the message again.
        """
        self._stop_asked = False
        asked = [] if text is None else [{"role": "user", "content": text}]
        if not (text.strip() if text is not None else self._awaits_reply()):
            raise InputError("there is nothing to reply to")
        prompt, seed = self._prompt(*asked), int(mx.random.randint(0, 2**31 - 1))
        request = Request(
            prompt.tokens,
            self.sampling,
            max_tokens=self.max_tokens or None,
            seed=seed,
            grammar=prompt.grammar,
            branches=prompt.branches,
            thinking_budget=prompt.thinking_budget,
        )
        inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._running = ticket = self.engine.submit(request, inbox.put)
        if self._stop_asked:
            ticket.cancel()
        self.messages += asked  # only now, so that a refused message is not kept
        self.last_reply, statistics = Reply(), Statistics()
        assembler, garbage = ReplyAssembler(prompt.parser()), False
        try:
            while not isinstance(event := inbox.get(), Done | Failed):
                if isinstance(event, Progress) and on_progress is not None:
                    on_progress(event.done, event.total)
                elif isinstance(event, Token):
                    yield from _pieces(assembler.feed(event.text, event.id))
        except BaseException:
            ticket.cancel()
            raise
        else:
            if isinstance(event, Failed):
                garbage = isinstance(event.error, GarbageError)
                raise event.error
            statistics = event.statistics
        finally:
            held_back = _pieces(assembler.finish(cut_off=statistics.finish_reason != "stop"))
            statistics.prompt_tokens, statistics.reply_tokens = len(prompt.tokens), assembler.tokens
            self.last_reply = Reply(**vars(assembler.parsed()), statistics=statistics)
            if assembler.tokens and not garbage:
                self.messages.append(self.last_reply.to_message())
        yield from held_back

    def stop(self) -> None:
        """Ends the running reply at the next token or layer. Safe from a signal handler."""
        self._stop_asked = True
        if self._running is not None:
            self._running.cancel()

    def prompt(self, *further: Message) -> list[int]:
        """The tokens that the next reply would continue, after any `further` messages."""
        return self._prompt(*further).tokens

    def _prompt(self, *further: Message, limit: int | None = None) -> Prompt:
        system = [{"role": "system", "content": self.system}] if self.system else []
        request = ChatRequest(
            [*system, *self.messages, *further],
            with_schemas(self.tools) or (),
            _tool_choice(self.tool_choice),
            response_format=as_schema(self.response_format),
            effort=effort_level(self.effort),
            thinking_budget=self.thinking_budget,
        )
        return chat_prompt(
            self.engine.tokenizer, request, limit=limit or self.engine.memory.context
        )

    def add_tool_result(self, call_id: str, result: str) -> None:
        """Answer each of a reply's `tool_calls` with this, then call `send()`."""
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": result})

    def retract_reply(self) -> None:
        """Removes the last reply, so that `send()` gives another."""
        if self.messages and not self._awaits_reply():
            self.messages.pop()

    def undo(self) -> str:
        """Removes the last user message and all that followed it, and returns its text."""
        for i in reversed(range(len(self.messages))):
            if self.messages[i]["role"] == "user":
                text = self.messages[i]["content"]
                del self.messages[i:]
                return text
        raise InputError("there is nothing to undo")

    def save(self, path: str | Path, *, with_cache: bool = True) -> None:
        """Writes the conversation as JSON, and its cache beside it. A class becomes its schema."""
        fields = {name: getattr(self, name) for name in storage.FIELDS}
        fields.update(
            tools=with_schemas(self.tools), response_format=as_schema(self.response_format)
        )
        saved = storage.Saved(**fields)
        tokens = []
        if with_cache and self.messages:  # a full context must not stand in the way of saving
            tokens = self._prompt(limit=2 * self.engine.config.max_position_embeddings).tokens
        storage.save(user_path(path), saved, self.engine, tokens)

    def resume(self, path: str | Path) -> str | None:
        """Takes up a saved conversation. If its cache cannot be used, returns the reason."""
        path = user_path(path)
        saved = storage.read(path)
        for name in storage.FIELDS:
            setattr(self, name, getattr(saved, name))
        return storage.offer_cache(path, self.engine)

    def _awaits_reply(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] != "assistant"


def _tool_choice(choice: str) -> ToolChoice:
    match choice:
        case "auto" | "none" | "required":
            return ToolChoice(choice)
    return ToolChoice("required", [choice])


def _pieces(changes: Iterable[object]) -> list[Piece]:
    """The new reasoning and content among a `ReplyAssembler`'s changes."""
    deltas = (change for change in changes if isinstance(change, Delta))
    return [Piece(part.kind, text) for part, text in deltas if part.kind != "call"]
