"""Sorts generated text into reasoning, content and tool calls.

Joined up, the events are the same however the text was split, and the work is linear in it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mlx_hyds.chat.answer import AnswerReader
from mlx_hyds.chat.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning
from mlx_hyds.chat.markup import Call, Kind, Lexeme, Lexer, Markup, Tools, spelled
from mlx_hyds.chat.messages import function_of
from mlx_hyds.chat.stops import Stops

Emit = Callable[[Event], None]


class ReplyParser:
    """Turns the pieces of one reply into events.

    `thinking` says that the prompt opened the reasoning. Without `markup` all text is content, and
    without `tools` the markup of calls is. Stop strings apply to the content alone.
    """

    def __init__(
        self,
        markup: Markup | None,
        *,
        thinking: bool,
        tools: Tools = None,
        stop: Iterable[str] = (),
    ) -> None:
        self._stops = Stops(stop)
        self._events: list[Event] = []
        self._in_call = False
        self._lexer = Lexer(markup, calls=bool(tools)) if markup else None
        if markup:
            parameters = {f["name"]: f.get("parameters") for f in map(function_of, tools or ())}
            answer = partial(AnswerReader, markup, parameters)
            self._reader: _ThinkingReader | AnswerReader = (
                _ThinkingReader(markup, answer, self._emit) if thinking else answer(self._emit)
            )

    @property
    def stopped(self) -> str | None:
        """The stop string that ended the reply. No event comes after it."""
        return self._stops.matched

    def feed(self, text: str) -> list[Event]:
        if self._lexer is None:
            self._emit(Content(text))
        else:
            for lexeme in self._lexer.feed(text):
                self._reader.feed(lexeme)
        return self._take()

    def finish(self) -> list[Event]:
        """The events of all that was held back."""
        if self._lexer is not None:
            for lexeme in self._lexer.feed("", last=True):
                self._reader.feed(lexeme)
            self._reader.finish()
        self._add_content(self._stops.flush())
        return self._take()

    def _emit(self, event: Event) -> None:
        if self.stopped is not None:
            return
        if isinstance(event, Content) and not self._in_call:
            self._add_content(self._stops.feed(event.text))
        else:
            self._add_content(self._stops.flush())
            self._events.append(event)
            self._in_call = isinstance(event, CallStart | CallArguments)

    def _add_content(self, text: str) -> None:
        if text:
            self._events.append(Content(text))

    def _take(self) -> list[Event]:
        events, self._events = self._events, []
        return events


class _ThinkingReader:
    """Reads the reasoning, and hands the rest to an `AnswerReader`.

    The model sometimes calls a tool without closing its reasoning, and sometimes only muses about
    a call. So calls in the reasoning are held, and count only if the reply ends with them.
    """

    def __init__(self, markup: Markup, answer: Callable[[Emit], AnswerReader], emit: Emit) -> None:
        self._markup, self._new_answer, self._emit = markup, answer, emit
        self._answer: AnswerReader | None = None
        self._begun = False
        self._breaks = ""  # at the end of the reasoning so far; they may lead up to a block
        self._trial: AnswerReader | None = None  # reads the held lexemes as if they were calls
        self._held: list[Lexeme] = []
        self._trial_events: list[Event] = []
        self._closed_at: int | None = None  # the place of the reasoning's end among the held

    def feed(self, lexeme: Lexeme) -> None:
        if self._answer is not None:
            self._answer.feed(lexeme)
        elif self._trial is not None:
            self._try(self._trial, lexeme)
        elif lexeme.kind in (Kind.BLOCK, Kind.CALL):
            self._trial = self._new_answer(self._trial_events.append)
            self._try(self._trial, lexeme)
        elif lexeme.kind is Kind.THINK_END:
            self._reason("")
            self._answer = self._new_answer(self._emit)
        elif self._begun or lexeme.kind is not Kind.THINK:
            text = self._breaks + lexeme.text
            sure = max(len(text.rstrip("\n")), len(text) - len(self._markup.before_calls))
            self._breaks = ""
            self._reason(text[:sure])
            self._breaks = text[sure:]
        self._begun = True

    def finish(self) -> None:
        if self._trial is not None:
            self._trial.finish()
            events = self._trial_events
            if any(isinstance(event, CallEnd) for event in events) and not self._trial.has_prose:
                self._breaks = self._breaks.removesuffix(self._markup.before_calls)
                self._reason("")
                for event in events:
                    self._emit(event)
            else:
                self._end_trial()
        if self._answer is not None:
            self._answer.finish()
        self._reason("")

    def _try(self, trial: AnswerReader, lexeme: Lexeme) -> None:
        if self._closed_at is not None and not lexeme.blank:
            self._end_trial()
            self.feed(lexeme)
            return
        if lexeme.kind is Kind.THINK_END:
            self._closed_at = len(self._held)
        self._held.append(lexeme)
        trial.feed(lexeme)
        if trial.has_prose:
            self._end_trial()

    def _end_trial(self) -> None:
        """What was held is reasoning after all."""
        held, end = self._held, self._closed_at or len(self._held)
        self._trial, self._held, self._trial_events, self._closed_at = None, [], [], None
        self._reason(spelled(held[:end]))
        for lexeme in held[end:]:
            self.feed(lexeme)

    def _reason(self, text: str) -> None:
        text, self._breaks = self._breaks + text, ""
        if text:
            self._emit(Reasoning(text))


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
    tokenizer: Any, text: str, tools: Tools = None, *, thinking: bool = True
) -> ParsedReply:
    """The reasoning, content and tool calls in the text that `mlx_lm.generate` returned."""
    return parse(getattr(tokenizer, "markup", None), text, tools, thinking=thinking)


def parse(markup: Markup | None, text: str, tools: Tools, *, thinking: bool) -> ParsedReply:
    parser, reply = ReplyParser(markup, thinking=thinking, tools=tools), ParsedReply()
    reply.add(parser.feed(text) + parser.finish())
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
