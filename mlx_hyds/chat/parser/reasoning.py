"""Tells a reply's reasoning from its answer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mlx_hyds.chat.markup import Kind, Lexeme, Markup, spelled
from mlx_hyds.chat.parser.answer import AnswerReader
from mlx_hyds.chat.parser.events import CallEnd, Event, Reasoning
from mlx_hyds.chat.parser.markdown import Markdown
from mlx_hyds.chat.parser.quotes import QuoteFilter

_AFTER_A_WORD = ("", *" ,.:;)*")  # what follows a tag that a sentence names


class ReplyReader:
    """Emits the reasoning, and hands the rest to an `AnswerReader`, each through a `QuoteFilter`.

    The model sometimes calls a tool without closing its reasoning, and sometimes only muses about
    a call. So calls in the reasoning count only if the model ends its reply with them. It may also
    think again in the middle of its answer.
    """

    def __init__(
        self,
        markup: Markup,
        parameters: Mapping[str, Any],
        emit: Callable[[Event], None],
        *,
        thinking: bool,
        begun: str,
        ends_at: tuple[Kind, ...],
    ) -> None:
        self._markup, self._parameters, self._emit = markup, parameters, emit
        self._answer = AnswerReader(markup, parameters, emit, ends_at)
        self._thinking = thinking
        self._quotes = QuoteFilter(Markdown(last_only=thinking))
        self._quotes.markdown.prose(begun)
        self._at_start = thinking  # where the model may repeat the prompt's opening tag
        self._switch: list[Lexeme] = []  # a think tag, until what follows shows what it means
        self._breaks = ""  # at the end of the reasoning so far; they may lead up to a block

    def feed(self, lexeme: Lexeme) -> None:
        at_start, self._at_start = self._at_start, False
        if self._switch and lexeme.blank and self._thinking and self._quotes.holds:
            self._switch.append(lexeme)
        elif self._switch:
            self._read_switch([lexeme])
        elif lexeme.forced and self._thinking:
            self._begin_answer(tangled=False)
        elif lexeme.kind is (Kind.THINK_END if self._thinking else Kind.THINK):
            self._switch = [lexeme]
        elif not (at_start and lexeme.kind is Kind.THINK):
            self._pass_on(self._quotes.feed(lexeme))

    def finish(self, *, cut_off: bool) -> None:
        if self._switch and not (self._thinking and self._quotes.holds):
            self._read_switch([])
        held = self._quotes.finish(cut_off=cut_off)
        if not self._thinking:
            self._pass_on(held)
        elif calls := self._as_calls(held):
            self._breaks = self._breaks.removesuffix(self._markup.before_calls)
            self._switch = []
            self._end_reasoning()
            for event in calls:
                self._emit(event)
        else:
            self._pass_on(held)
            self._end_reasoning()
        for space in self._switch[1:]:
            self._answer.feed(space)
        self._answer.finish(cut_off=cut_off)

    def _read_switch(self, more: list[Lexeme]) -> None:
        (tag, *after), self._switch = self._switch + more, []
        following = spelled(after)[:1]
        if self._thinking:
            self._read_think_end(tag, following)
        else:
            self._read_think(tag, following)
        for lexeme in after:
            self.feed(lexeme)

    def _read_think_end(self, tag: Lexeme, following: str) -> None:
        quotes = self._quotes
        if following == "`" and quotes.markdown.opens_span():
            self._pass_on(quotes.feed(Lexeme(Kind.MALFORMED, tag.text)))
            return
        # A tag inside a fence or a value may be quoted too, and with it the answer's calls.
        self._begin_answer(tangled=quotes.in_value or quotes.markdown.in_fence())

    def _begin_answer(self, *, tangled: bool) -> None:
        self._pass_on(self._quotes.finish(cut_off=True))
        self._end_reasoning()
        self._thinking, self._quotes = False, QuoteFilter(Markdown(tangled=tangled))

    def _read_think(self, tag: Lexeme, following: str) -> None:
        released = self._quotes.feed(tag)
        if self._quotes.holds or self._quotes.in_value or released[-1].kind is Kind.TEXT:
            self._pass_on(released)
            return
        self._pass_on(released[:-1])
        if following not in _AFTER_A_WORD and self._answer.pause():
            self._thinking, self._quotes = True, QuoteFilter(Markdown(last_only=True))
        else:
            self._quotes.markdown.tangled = True  # calls may yet be musings
            self._answer.feed(tag)

    def _as_calls(self, lexemes: list[Lexeme]) -> list[Event]:
        """The events of what ended the reasoning, if there is a whole call among them."""
        events: list[Event] = []
        reader = AnswerReader(self._markup, self._parameters, events.append)
        for lexeme in lexemes:
            reader.feed(lexeme)
        reader.finish(cut_off=False)
        return events if any(isinstance(event, CallEnd) for event in events) else []

    def _pass_on(self, lexemes: Iterable[Lexeme]) -> None:
        if not self._thinking:
            for lexeme in lexemes:
                self._answer.feed(lexeme)
            return
        text = self._breaks + spelled(lexemes)
        sure = max(len(text.rstrip("\n")), len(text) - len(self._markup.before_calls))
        self._breaks = text[sure:]
        if sure:
            self._emit(Reasoning(text[:sure]))

    def _end_reasoning(self) -> None:
        if self._breaks:
            self._emit(Reasoning(self._breaks))
        self._breaks = ""
