"""Gathers a parser's events into the parts of a reply, for a stream or for the whole."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mlx_hyds.chat.markup import Call, Markup, Tools
from mlx_hyds.chat.parser.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning
from mlx_hyds.chat.parser.parser import ReplyParser

PartKind = Literal["reasoning", "content", "call"]
Ending = Literal["stop", "stop_string", "tool_calls", "length", "interrupted"]


@dataclass
class ReplyPart:
    """A run of reasoning or of content, or a tool call, whose text is its arguments as JSON."""

    kind: PartKind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    arguments: dict[str, Any] | None = None  # once a call is complete

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def broken(self) -> bool:
        """Whether this is a call that was cut off or unreadable. Its raw text is the next part."""
        return self.kind == "call" and self.arguments is None


class Opened(NamedTuple):
    part: ReplyPart


class Delta(NamedTuple):
    part: ReplyPart
    text: str


class Closed(NamedTuple):
    part: ReplyPart


Change = Opened | Delta | Closed


@dataclass
class ParsedReply:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[Call] = field(default_factory=list)  # each: id, name, arguments


class ReplyAssembler:
    """One reply so far. Each method that adds to it returns the changes, for a stream to send."""

    def __init__(self, parser: ReplyParser) -> None:
        self.parser = parser
        self.parts: list[ReplyPart] = []
        self.ending: Ending = "interrupted"  # until `finish`
        self.tokens = self.reasoning_tokens = 0
        self._thinking = parser.starts_thinking
        self._open: ReplyPart | None = None

    def feed(self, text: str, token: int | None = None) -> list[Change]:
        """Takes the text of one token. Generation may stop once the parser has `ended`."""
        changes = list(self._apply(self.parser.feed(text, token)))
        self.tokens += 1
        self.reasoning_tokens += self._thinking
        return changes

    def echo(self, text: str) -> list[Change]:
        """Adds content that the model did not write."""
        return list(self._extend("content", text))

    def finish(self, *, cut_off: bool) -> list[Change]:
        """Ends the reply. `cut_off` says that the model had not ended it."""
        changes = [*self._apply(self.parser.finish(cut_off=cut_off)), *self._switch_to(None)]
        if cut_off and not self.parser.ended:
            self.ending = "length"
        elif self.calls():
            self.ending = "tool_calls"
        else:
            self.ending = "stop" if self.parser.stopped is None else "stop_string"
        return changes

    def text(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def calls(self) -> list[ReplyPart]:
        """The complete calls."""
        return [part for part in self.parts if part.arguments is not None]

    def whole_parts(self) -> list[ReplyPart]:
        """The parts without the broken calls, which only a stream cannot take back."""
        return [part for part in self.parts if not part.broken]

    def parsed(self) -> ParsedReply:
        calls = [{"id": c.call_id, "name": c.name, "arguments": c.arguments} for c in self.calls()]
        return ParsedReply(self.text("reasoning"), self.text("content"), calls)

    def _apply(self, events: Iterable[Event]) -> Iterator[Change]:
        for event in events:
            self._thinking = isinstance(event, Reasoning)
            match event:
                case Reasoning(text):
                    yield from self._extend("reasoning", text)
                case Content(text):
                    yield from self._extend("content", text)
                case CallStart(call_id, name):
                    yield from self._switch_to(ReplyPart("call", call_id, name))
                case CallArguments(text):
                    yield from self._extend("call", text)
                case CallEnd(call):
                    self.parts[-1].arguments = call["arguments"]
                    yield from self._switch_to(None)

    def _extend(self, kind: PartKind, text: str) -> Iterator[Change]:
        if self._open is None or self._open.kind != kind:
            yield from self._switch_to(ReplyPart(kind))
        self.parts[-1].pieces.append(text)
        yield Delta(self.parts[-1], text)

    def _switch_to(self, part: ReplyPart | None) -> Iterator[Change]:
        if self._open is not None:
            yield Closed(self._open)
        self._open = part
        if part is not None:
            self.parts.append(part)
            yield Opened(part)


def parse_reply(
    tokenizer: Any, text: str, tools: Tools = None, *, thinking: bool = True, cut_off: bool = False
) -> ParsedReply:
    """The reasoning, content and tool calls in the text that `mlx_lm.generate` returned.

    `cut_off` says that the reply reached its token limit.
    """
    markup = getattr(tokenizer, "markup", None)
    return parse(markup, text, tools, thinking=thinking, cut_off=cut_off)


def parse(
    markup: Markup | None, text: str, tools: Tools, *, thinking: bool, cut_off: bool = False
) -> ParsedReply:
    reply = ReplyAssembler(ReplyParser(markup, thinking=thinking, tools=tools))
    reply.feed(text)
    reply.finish(cut_off=cut_off)
    return reply.parsed()
