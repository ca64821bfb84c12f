"""Reads what follows the reasoning: prose, blocks of tool calls, and tags that strayed."""

from collections.abc import Callable, Mapping
from typing import Any

from mlx_hyds.chat.calls import CallReader, Unreadable
from mlx_hyds.chat.events import Content, Event
from mlx_hyds.chat.markup import CLOSERS, Kind, Lexeme, Markup, spelled

_STRAYS = (*CLOSERS, Kind.THINK_END)


class AnswerReader:
    """Tags that make a call are markup, and closers that close nothing are dropped.

    All else is content, letter for letter: a tag that the prose names, a block with no call in
    it, and a call that cannot be read.
    """

    def __init__(
        self, markup: Markup, parameters: Mapping[str, Any], emit: Callable[[Event], None]
    ) -> None:
        self.has_prose = False  # beside its calls, be they whole or not
        self._markup, self._parameters, self._emit = markup, parameters, emit
        self._call: CallReader | None = None
        self._lead = ""  # the markup before the open call
        self._gap: list[Lexeme] = []  # white space and stray closers since the last prose
        self._block: list[Lexeme] = []  # a block's opener and what follows, until a call comes
        self._after_call = False  # with no prose since
        self._verbatim = False  # inside markup that is being passed on as content
        self._first = self._last = ""  # characters of the content
        self._in_code = self._think_named = False

    def feed(self, lexeme: Lexeme) -> None:
        if self._call is not None:
            self._continue_call(self._call, lexeme)
        elif lexeme.kind is Kind.CALL and lexeme.name and (self._block or not self._in_code):
            self._begin_call(lexeme)
        elif self._block:
            self._continue_block(lexeme)
        elif lexeme.kind is Kind.BLOCK:
            self._block = [lexeme]
        elif lexeme.kind is Kind.TEXT:
            prose = lexeme.text.rstrip() if self._parameters else lexeme.text
            if prose:
                self._say(prose)
            if space := lexeme.text[len(prose) :]:
                self._gap.append(Lexeme(Kind.TEXT, space))
        elif lexeme.kind in _STRAYS and not self._is_meant(lexeme):
            self._gap.append(lexeme)
        else:
            self._say(lexeme.text)
            self._think_named |= lexeme.kind is Kind.THINK
            if lexeme.kind in (Kind.PARAMETER, Kind.MALFORMED, Kind.BLOCK_END):
                self._verbatim = lexeme.kind is not Kind.BLOCK_END

    def finish(self) -> None:
        if self._call is not None:
            self._continue_call(self._call, None)
        if self._block:
            self._give_up_block()
        if not self._after_call and all(each.blank for each in self._gap):
            self._write(spelled(self._gap))

    def _is_meant(self, closer: Lexeme) -> bool:
        """Whether a closer is something that the content talks about."""
        if closer.kind is Kind.THINK_END:
            in_json = self._first in tuple('{["')
            return self._think_named or self._in_code or in_json or self._mid_sentence()
        return self._verbatim or self._in_code

    def _mid_sentence(self) -> bool:
        before = self._gap[-1].text[-1:] if self._gap else self._last
        return bool(self._last) and not self._after_call and before in tuple(" `'\"(")

    def _say(self, text: str) -> None:
        """Writes prose, after the gap that led to it."""
        gap, self._gap = self._gap, []
        in_sentence = self._last and not self._after_call and spelled(gap[:1]).startswith(" ")
        if not (in_sentence and "\n" not in spelled(gap)):
            gap = [each for each in gap if each.blank]
        self._write(spelled(gap) + text)
        self._after_call, self.has_prose = False, True

    def _write(self, text: str) -> None:
        if text:
            self._emit(Content(text))
            self._first, self._last = self._first or text.lstrip()[:1], text[-1]
            self._in_code ^= text.count("`") % 2 == 1

    def _continue_block(self, lexeme: Lexeme) -> None:
        prose = lexeme.kind is Kind.TEXT and not lexeme.blank
        self.has_prose |= prose
        if (prose and self._mid_sentence()) or lexeme.kind in (Kind.BLOCK_END, Kind.PARAMETER):
            self._give_up_block()
            self.feed(lexeme)
        else:
            self._block.append(lexeme)

    def _give_up_block(self) -> None:
        block, self._block = self._block, []
        self._say(spelled(block))
        self._verbatim = True

    def _begin_call(self, opener: Lexeme) -> None:
        block, self._block = self._block, []
        space = "" if self._after_call else spelled(each for each in self._gap if each.blank)
        content = space.removesuffix(self._markup.before_calls)
        self._lead, self._gap = space[len(content) :], []
        self._write(content)
        inside = (each for each in block if each.kind not in (Kind.BLOCK, *_STRAYS))
        if prose := spelled(inside).strip():
            self._write(self._lead + prose)
            self._lead = ""
        else:
            self._lead += spelled(block)
        self._verbatim = False
        self._call = CallReader(self._markup, opener, self._parameters.get(opener.name), self._emit)

    def _continue_call(self, call: CallReader, lexeme: Lexeme | None) -> None:
        try:
            rest = call.finish() if lexeme is None else call.feed(lexeme)
            if rest is None:
                return
            self._after_call, self._in_code = True, False
        except Unreadable:
            self._write(self._lead + spelled(call.lexemes))
            self._after_call, self._verbatim, self._in_code = False, True, False
            rest = [] if lexeme is None or call.lexemes[-1] is lexeme else [lexeme]
        self._call = None
        for each in rest:
            self.feed(each)
