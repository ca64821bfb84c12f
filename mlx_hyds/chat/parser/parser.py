"""Reads the pieces of a reply as events, and ends it at a stop string."""

from collections.abc import Iterable
from functools import partial

from mlx_hyds.chat.markup import CALL_OPENERS, Call, Kind, Lexeme, Lexer, Markup, Tools
from mlx_hyds.chat.messages import function_of
from mlx_hyds.chat.parser.events import CallArguments, CallEnd, CallStart, Content, Event
from mlx_hyds.chat.parser.reasoning import ReplyReader


class AmbiguousCalls(RuntimeError):
    """A reply's end showed that calls which were already streamed may be part of an argument."""


class ReplyParser:
    """Takes the pieces of one reply, and returns their events.

    `thinking` says that the prompt opened the reasoning, and `begun` is the prose at its end.
    Without `markup` all text is content, and without `tools` the markup of calls is. Stop strings
    apply to the content alone.

    Calls after the first wait for the reply's end, which may show that they were part of an
    argument. If they are `streamed` they do not wait, and in that case `finish` raises
    `AmbiguousCalls`. With `single_call` the reply has `ended` where a second call begins.
    A tag that closes the reasoning after `thinking_budget` tokens does so wherever it stands.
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
        thinking_budget: int | None = None,
    ) -> None:
        self.starts_thinking = thinking
        self._markup, self._single_call = markup, single_call
        self._budget, self._tokens = thinking_budget, 0
        self._stops = Stops(stop)
        self._events: list[Event] = []
        self._in_call = False
        self._lexer = Lexer(markup, calls=bool(tools)) if markup else None
        self._calls: list[Call] = []
        self._streamed: list[Lexeme] | None = [] if streamed and tools else None
        if markup:
            parameters = {f["name"]: f.get("parameters") for f in map(function_of, tools or ())}
            ends_at = CALL_OPENERS if single_call else (Kind.CALL,) if streamed else ()
            self._new_reader = partial(
                ReplyReader, markup, parameters, thinking=thinking, begun=begun
            )
            self._reader = self._new_reader(self._emit, ends_at=ends_at)

    @property
    def stopped(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return self._stops.matched

    @property
    def ended(self) -> bool:
        """Whether a stop string or the single call has come. No event comes after that."""
        return self.stopped is not None or (self._single_call and bool(self._calls))

    def feed(self, text: str, token: int | None = None) -> list[Event]:
        """The events of one more piece. Given its `token`, only control tokens make a tag."""
        if self._markup is not None and token is not None:
            text = self._markup.masked(text, token)
        if self._lexer is None:
            self._emit(Content(text))
        else:
            self._read(self._lexer.feed(text))
        self._tokens += 1
        return self._take()

    def finish(self, *, cut_off: bool = False) -> list[Event]:
        """The events of all that was held back. `cut_off` says that the model had not ended."""
        if self._lexer is not None:
            self._read(self._lexer.feed("", last=True))
            calls_sent = bool(self._calls)
            self._reader.finish(cut_off=cut_off)
            if calls_sent and self._streamed and not self.ended:
                self._confirm_calls(self._streamed, cut_off)
        self._add_content(self._stops.flush())
        return self._take()

    def _read(self, lexemes: list[Lexeme]) -> None:
        if self._budget is not None and self._tokens >= self._budget:
            lexemes = [each._replace(forced=each.kind is Kind.THINK_END) for each in lexemes]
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
        if self.ended:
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


class Stops:
    """Passes text on up to the first stop string to be complete, holding back what may be one."""

    def __init__(self, strings: Iterable[str]) -> None:
        self.matched: str | None = None
        self._strings = [string for string in strings if string]
        self._held = ""

    def feed(self, text: str) -> str:
        text, self._held = self._held + text, ""
        found = [(at + len(stop), at) for stop in self._strings if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched = text[start:end]
            return text[:start]
        start = min((_overlap_start(text, stop) for stop in self._strings), default=len(text))
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _overlap_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that is a beginning of `stop` starts."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
