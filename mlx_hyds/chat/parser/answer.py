"""Reads what follows the reasoning: prose, blocks of tool calls, and tags that strayed."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from mlx_hyds.chat.markup import CLOSERS, Kind, Lexeme, Markup, spelled
from mlx_hyds.chat.parser.calls import CallReader, OnlyNamed, Unreadable
from mlx_hyds.chat.parser.events import Content, Event

_STRAYS = (*CLOSERS, Kind.THINK_END)


class AnswerReader:
    """Emits the content and the calls of an answer.

    Tags that make a call are markup, and closers that close nothing are dropped. All else is
    content, letter for letter: a tag that the prose names, a block with no call in it, and a call
    that cannot be read. Nothing tells where the values of such a call end, so all that follows it
    is content too. Quoted tags must come as text.
    """

    def __init__(
        self,
        markup: Markup,
        parameters: Mapping[str, Any],
        emit: Callable[[Event], None],
        ends_at: tuple[Kind, ...] = (),
    ) -> None:
        self._ends_at = ends_at
        self._markup, self._parameters, self._emit = markup, parameters, emit
        self._call: CallReader | None = None
        self._lead = ""  # the markup before the open call
        self._gap: list[Lexeme] = []  # white space and stray closers since the last prose
        self._block: list[Lexeme] = []  # a block's opener and what follows, until a call comes
        self._in_block = False  # of the open call, or of the one before
        self._after_call = False  # with no prose since
        self._verbatim = False  # inside markup that is being passed on as content
        self._all_content = False  # from here on
        self._rereading = False  # what a call held, and found not to be its own
        self._first = self._last = ""  # characters of the content
        self._full_stop = False  # it ends with a sentence
        self._think_named = False

    def feed(self, lexeme: Lexeme) -> None:
        if self._all_content:
            self._write(lexeme.text)
        elif self._call is not None:
            self._continue_call(self._call, partial(self._call.feed, lexeme))
        elif lexeme.kind is Kind.CALL and lexeme.name:
            self._begin_call(lexeme)
        elif self._block:
            self._continue_block(lexeme)
        elif lexeme.kind is Kind.BLOCK:
            self._block = [lexeme]
        elif lexeme.kind is Kind.TEXT:
            self._read_text(lexeme.text)
        elif lexeme.kind in _STRAYS and not self._is_meant(lexeme):
            self._gap.append(lexeme)
        else:
            self._all_content = lexeme.kind is Kind.PARAMETER and not self._mid_sentence()
            self._say(lexeme.text)
            self._think_named |= lexeme.kind is Kind.THINK
            if lexeme.kind in (Kind.PARAMETER, Kind.MALFORMED, Kind.BLOCK_END):
                self._verbatim = lexeme.kind is not Kind.BLOCK_END

    def pause(self) -> bool:
        """Ends the calls so far, and says whether more reasoning can begin here."""
        if self._call is not None and self._call.block_closed:
            self._end_calls(cut_off=False)
        busy = self._call or self._block or self._all_content
        return not (busy or self._in_json() or (self._mid_sentence() and not self._full_stop))

    def finish(self, *, cut_off: bool) -> None:
        self._end_calls(cut_off)
        if self._block:
            self._give_up_block()
        if not self._after_call and all(each.blank for each in self._gap):
            self._write(spelled(self._gap))

    def _read_text(self, text: str) -> None:
        """Writes prose, and holds the white space around it, which may lead up to a call."""
        prose = text.strip() if self._parameters else text
        before, _, after = text.partition(prose) if prose else (text, "", "")
        self._gap += [Lexeme(Kind.TEXT, before)] if before else []
        if prose:
            self._say(prose)
        self._gap += [Lexeme(Kind.TEXT, after)] if after else []

    def _is_meant(self, closer: Lexeme) -> bool:
        """Whether a closer is something that the content talks about."""
        if closer.kind is Kind.THINK_END:
            return self._think_named or self._in_json() or self._mid_sentence()
        return self._verbatim

    def _in_json(self) -> bool:
        return self._first in tuple('{["')

    def _mid_sentence(self) -> bool:
        before = self._gap[-1].text[-1:] if self._gap else self._last
        return bool(self._last) and not self._after_call and before in tuple(" '\"(")

    def _say(self, text: str) -> None:
        """Writes prose, after the gap that led to it."""
        gap, self._gap = self._gap, []
        in_sentence = self._last and not self._after_call and spelled(gap[:1]).startswith(" ")
        if not (in_sentence and "\n" not in spelled(gap)):
            gap = [each for each in gap if each.blank]
        self._write(spelled(gap) + text)
        self._after_call = self._in_block = False

    def _write(self, text: str) -> None:
        if text:
            self._emit(Content(text))
            self._first, self._last = self._first or text.lstrip()[:1], text[-1]
            if not text.isspace():
                self._full_stop = text.rstrip()[-1] in ".!?"

    def _continue_block(self, lexeme: Lexeme) -> None:
        prose = lexeme.kind is Kind.TEXT and not lexeme.blank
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
        self._in_block |= bool(block)
        self._call = CallReader(
            self._markup,
            opener,
            self._parameters.get(opener.name),
            self._emit,
            in_block=self._in_block,
            wary=not self._rereading,
            ends_at=self._ends_at,
        )

    def _end_calls(self, cut_off: bool) -> None:
        self._rereading = True
        while self._call is not None:
            self._continue_call(self._call, partial(self._call.finish, cut_off=cut_off))
        self._rereading = False

    def _continue_call(self, call: CallReader, step: Callable[[], list[Lexeme] | None]) -> None:
        try:
            rest = step()
            if rest is None:
                return
            self._after_call = True
        except Unreadable as error:
            self._all_content = not isinstance(error, OnlyNamed)
            end = len(call.lexemes) if self._all_content else 1
            self._write(self._lead + spelled(call.lexemes[:end]))
            self._after_call, self._verbatim, rest = False, True, call.lexemes[end:]
        self._call = None
        for each in rest:
            self.feed(each)
