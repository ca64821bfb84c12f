"""Sorts generated text into reasoning, content and tool calls.

    pieces -> Lexer -> ReplyReader -> QuoteFilter -> AnswerReader -> CallReader -> Stops -> events

Joined up, the events are the same however the text was split, and the work is linear in it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mlx_hyds.chat.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning
from mlx_hyds.chat.markup import CALL_OPENERS, Call, Kind, Lexeme, Lexer, Markup, Tools
from mlx_hyds.chat.messages import function_of
from mlx_hyds.chat.reasoning import ReplyReader
from mlx_hyds.chat.stops import Stops


class AmbiguousCalls(RuntimeError):
    """A reply's end showed that calls which were already streamed may be part of an argument."""


class ReplyParser:
    """Turns the pieces of one reply into events.

    `thinking` says that the prompt opened the reasoning, and `begun` is the prose at its end.
    Without `markup` all text is content, and without `tools` the markup of calls is. Stop strings
    apply to the content alone.

    Calls after the first wait for the reply's end, which may show that they were part of an
    argument. If they are `streamed` they do not wait, and in that case `finish` raises
    `AmbiguousCalls`. With `single_call` the first ends where a second begins.
    """

    def __init__(
        self,
        markup: Markup | None,
        *,
        thinking: bool,
        tools: Tools = None,
        stop: Iterable[str] = (),
        begun: str = "",
        streamed: bool = False,
        single_call: bool = False,
    ) -> None:
        self._markup = markup
        self._stops = Stops(stop)
        self._events: list[Event] = []
        self._in_call = False
        self._lexer = Lexer(markup, calls=bool(tools)) if markup else None
        self._calls: list[Call] = []
        self._streamed: list[Lexeme] | None = [] if streamed and not single_call else None
        if markup:
            parameters = {f["name"]: f.get("parameters") for f in map(function_of, tools or ())}
            ends_at = CALL_OPENERS if single_call else (Kind.CALL,) if streamed else ()
            self._new_reader = partial(
                ReplyReader, markup, parameters, thinking=thinking, begun=begun
            )
            self._reader = self._new_reader(self._emit, ends_at=ends_at)

    @property
    def stopped(self) -> str | None:
        """The stop string that ended the reply. No event comes after it."""
        return self._stops.matched

    def feed(self, text: str, token: int | None = None) -> list[Event]:
        """With the `token` that brought each piece, a tag needs its control token to be one."""
        if self._markup is not None and token is not None:
            text = self._markup.masked(text, token)
        if self._lexer is None:
            self._emit(Content(text))
        else:
            self._read(self._lexer.feed(text))
        return self._take()

    def finish(self, *, cut_off: bool = False) -> list[Event]:
        """The events of all that was held back. `cut_off` says that the model had not ended."""
        if self._lexer is not None:
            self._read(self._lexer.feed("", last=True))
            ended_early = bool(self._calls)
            self._reader.finish(cut_off=cut_off)
            if ended_early and self._streamed and self.stopped is None:
                self._confirm_calls(self._streamed, cut_off)
        self._add_content(self._stops.flush())
        return self._take()

    def _read(self, lexemes: list[Lexeme]) -> None:
        if self._streamed is not None:
            self._streamed += lexemes
        for lexeme in lexemes:
            self._reader.feed(lexeme)

    def _confirm_calls(self, lexemes: list[Lexeme], cut_off: bool) -> None:
        """Reads the reply again as if it were not streamed, and compares the calls."""
        events: list[Event] = []
        reader = self._new_reader(events.append, ends_at=())
        for lexeme in lexemes:
            reader.feed(lexeme)
        reader.finish(cut_off=cut_off)
        whole = [each.call["arguments"] for each in events if isinstance(each, CallEnd)]
        if whole != [call["arguments"] for call in self._calls]:
            raise AmbiguousCalls("the model's tool calls can be read in two ways: ask again")

    def _emit(self, event: Event) -> None:
        if self.stopped is not None:
            return
        if isinstance(event, Content) and not self._in_call:
            self._add_content(self._stops.feed(event.text))
        else:
            self._add_content(self._stops.flush())
            self._events.append(event)
            self._calls += [event.call] if isinstance(event, CallEnd) else []
            self._in_call = isinstance(event, CallStart | CallArguments)

    def _add_content(self, text: str) -> None:
        if text:
            self._events.append(Content(text))

    def _take(self) -> list[Event]:
        events, self._events = self._events, []
        return events


@dataclass
class ParsedReply:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[Call] = field(default_factory=list)  # each: id, name, arguments

    def add(self, events: Iterable[Event]) -> None:
        events = list(events)
        self.reasoning += "".join(each.text for each in events if isinstance(each, Reasoning))
        self.content += "".join(each.text for each in events if isinstance(each, Content))
        self.tool_calls += [each.call for each in events if isinstance(each, CallEnd)]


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
    parser, reply = ReplyParser(markup, thinking=thinking, tools=tools), ParsedReply()
    reply.add(parser.feed(text) + parser.finish(cut_off=cut_off))
    return reply


def parse_block(markup: Markup, text: str, tools: Tools) -> list[Call]:
    """mlx-lm's tool parser. Its server has taken off the opener: the block's, or a call's."""
    tools = tools or [{"name": ""}]  # this text can no longer become content
    readings = (
        parse(markup, opener + text, tools, thinking=False).tool_calls
        for opener in (markup.calls_start, markup.call_start)
    )
    if calls := max(readings, key=len):
        return [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
    raise ValueError("there is no whole tool call")
