"""Passes on as text the markup that a reply only quotes."""

from collections import deque
from enum import Enum, auto

from mlx_hyds.chat.markup import CALL_OPENERS, Kind, Lexeme
from mlx_hyds.chat.parser.markdown import FILLER, Markdown, Passage

_PROSE = Passage(quoted=False)


class _Place(Enum):
    """Where the text stands in a call, be that real or quoted."""

    OUTSIDE = auto()
    AFTER_OPENER = auto()
    AFTER_VALUE = auto()
    INSIDE = auto()  # in JSON arguments, or in a value that went on after a closer


class QuoteFilter:
    """Passes lexemes on in their order, holding back all from the first passage in doubt.

    Only prose is read as Markdown. The backticks in a call's values open and close nothing.
    """

    def __init__(self, markdown: Markdown) -> None:
        self.markdown = markdown
        self._queue: deque[tuple[Lexeme, Passage]] = deque()
        self._passage, self._last_tag = _PROSE, Kind.TEXT
        self._place, self._open_values = _Place.OUTSIDE, 0

    @property
    def holds(self) -> bool:
        return bool(self._queue)

    @property
    def in_value(self) -> bool:
        return self._open_values > 0 or self._place is _Place.INSIDE

    def feed(self, lexeme: Lexeme) -> list[Lexeme]:
        if lexeme.kind is Kind.TEXT:
            self._read_text(lexeme.text)
        else:
            self._read_tag(lexeme)
        self._queue.append((lexeme, _PROSE if lexeme.kind is Kind.TEXT else self._passage))
        return self._release()

    def finish(self, *, cut_off: bool) -> list[Lexeme]:
        self.markdown.finish(cut_off=cut_off)
        return self._release()

    def _read_text(self, text: str) -> None:
        first = text.lstrip(FILLER)[:1]
        if first and not self.in_value:
            if self._place is _Place.AFTER_VALUE:  # a quote may show a call's beginning alone
                inside = self._passage.quoted is False or first not in "`~"
            else:
                inside = self._place is _Place.AFTER_OPENER and first == "{"
            self._place = _Place.INSIDE if inside else _Place.OUTSIDE
        if not self.in_value:
            self.markdown.prose(text)

    def _read_tag(self, tag: Lexeme) -> None:
        kind, opens_call = tag.kind, tag.kind in CALL_OPENERS and not self.in_value
        apart = opens_call and (kind is Kind.BLOCK or self._last_tag is Kind.BLOCK_END)
        self._passage = self.markdown.markup(opens_call=opens_call, apart=apart)
        self._last_tag = kind
        if kind is Kind.PARAMETER and self._place is not _Place.OUTSIDE:
            self._open_values += 1
        elif self._open_values:
            self._open_values -= kind is Kind.PARAMETER_END
            self._place = _Place.AFTER_VALUE
        elif kind in (Kind.CALL_END, Kind.BLOCK_END):
            self._place = _Place.OUTSIDE
        elif kind is Kind.CALL and opens_call:
            self._place = _Place.AFTER_OPENER
        elif kind is Kind.THINK_END and not self.in_value:  # the calls before it were musings
            self.markdown.prose(tag.text)

    def _release(self) -> list[Lexeme]:
        released = []
        while self._queue and self._queue[0][1].quoted is not None:
            lexeme, passage = self._queue.popleft()
            if not passage.quoted:
                released.append(lexeme)
            elif lexeme.text:
                released.append(Lexeme(Kind.TEXT, lexeme.text))
        return released
