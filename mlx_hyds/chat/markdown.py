"""Follows the Markdown of streamed prose, far enough to tell whether it quotes some markup.

A Markdown library would need the whole text, and takes a slip at its word: one stray backtick
turns every later span inside out. Here a slip only puts the markup in doubt, until what follows
decides.
"""

import re
from dataclasses import dataclass

FILLER = " \t\r\n>"  # what may stand between the tags of one call, be it in a block quote

_WORD = "_"  # stands for a tag or a whole code span
_MARGIN = r"(?:[ \t>]|[-+*][ \t]|\d{1,9}[.)][ \t])*+"  # of lists and block quotes
_FENCE = re.compile(rf"(?P<margin>{_MARGIN})(?P<run>`{{3,}}+(?!.*`)|~{{3,}}+)(?P<info>.*)")
# A code span that can be nothing else. A backtick after a space more likely opens the next one.
_SPAN = re.compile(r"(?<![`\\])(`++)[^`]*+(?<![\s(])\1(?!`)")
# The first run of backticks, unless it plainly opens a span.
_CLOSER = re.compile(r"[^`]*+(?!(?<![^\s(])`++\w)(?P<run>`++)")


@dataclass
class Passage:
    """A run of markup with no prose in it."""

    quoted: bool | None = None  # None while that is in doubt


@dataclass
class _Fence:
    margin: str  # as its closer must have it
    run: str
    holds_code: bool = False
    shows_markup: bool = False  # it began with some, and not with code


class Markdown:
    """Is told of prose and markup in turn, and decides each `Passage` as early as it can.

    | The passage stands | It is quoted |
    |---|---|
    | at the top of a fence, or on an indented or block-quoted line | always |
    | further down in a fence, or after fences that do not pair | unless the reply ends with it |
    | after a loose backtick in its paragraph | if another follows in that paragraph |

    With `last_only`, the second rule holds everywhere. `tangled` starts it with unpaired fences.
    """

    def __init__(self, *, last_only: bool = False, tangled: bool = False) -> None:
        self._last_only, self._tangled = last_only, tangled
        self._line: list[str] = []  # since the last line break or tag
        self._whole_line = True  # no tag stands before `_line`
        self._passage: Passage | None = None  # the latest, until prose follows
        self._fence: _Fence | None = None
        self._loose: list[str] = []  # the paragraph's runs of backticks that have no partner
        self._hanging = False  # the prose so far ends in one of those
        self._around_markup = False  # one of those may have opened a span with markup in it
        self._after_blank_line = False
        self._unless_last: list[Passage] = []
        self._if_closed: list[Passage] = []

    def prose(self, text: str) -> None:
        *lines, rest = text.split("\n")
        for line in lines:
            self._add(line)
            if not self._read_line().strip() and self._whole_line:
                self._after_blank_line = True
            self._whole_line = True
        self._add(rest)

    def markup(self, *, opens_call: bool, apart: bool) -> Passage:
        """The passage of the tag that comes now. `apart` begins one even if no prose came."""
        line = self._read_line()
        margin = line if self._whole_line and not line.strip(FILLER) else ""
        if fence := self._fence:
            fence.shows_markup |= not (fence.holds_code or self._tangled)
        if opens_call and ">" in margin:
            self._passage = Passage(quoted=True)
        elif self._passage is None or apart:
            shown = len(margin.expandtabs(4)) >= 4 or (fence and fence.shows_markup)
            self._passage = Passage(quoted=True) if opens_call and shown else self._judge()
        self._whole_line = self._after_blank_line = False
        return self._passage

    def in_fence(self) -> bool:
        """Whether a tag that came now would stand in a fence."""
        self._read_line()
        return self._fence is not None

    def opens_span(self) -> bool:
        """Whether a tag that came now would stand right after a loose backtick."""
        return self._read_line().endswith("`") and self._hanging

    def finish(self, *, cut_off: bool) -> None:
        """A reply that was cut off might have gone on to close its quote."""
        self._read_line()
        _decide(self._unless_last, quoted=cut_off)
        _decide(self._if_closed, quoted=cut_off)

    def _judge(self) -> Passage:
        if self._after_blank_line and not self._hanging:  # DSML has a blank line before a block
            self._end_spans()
        passage = Passage()
        if self._fence or self._tangled or self._last_only:
            self._unless_last.append(passage)
        elif self._loose:
            self._if_closed.append(passage)
            self._around_markup = True
        else:
            passage.quoted = False
        return passage

    def _add(self, text: str) -> None:
        if text.startswith("`") and not (self._line or self._whole_line):
            _decide(self._if_closed, quoted=True)  # no need to wait for the line's end
        if text.strip(FILLER):
            self._passage = None
            _decide(self._unless_last, quoted=True)
        if text:
            self._line.append(text)

    def _read_line(self) -> str:
        line, self._line = "".join(self._line), []
        if not line.strip():
            return line
        fence = _FENCE.match(line) if self._whole_line else None
        if self._fence is not None:
            self._read_code(self._fence, line, fence)
        elif fence:
            self._end_spans()
            self._fence = _Fence(re.sub(r"[^\s>]", " ", fence["margin"]), fence["run"])
        else:
            self._read_spans(line.strip() if self._whole_line else _WORD + line.rstrip())
        self._after_blank_line = False
        return line

    def _read_code(self, opener: _Fence, line: str, fence: re.Match[str] | None) -> None:
        if opener.run in line:
            closes = fence and fence["margin"] == opener.margin and not fence["info"].strip()
            self._fence = None
            self._tangled |= not closes  # a fence in a fence, say
        else:
            opener.holds_code = True

    def _read_spans(self, text: str) -> None:
        closer = _CLOSER.match(text) if self._around_markup else None
        if self._after_blank_line and not (closer and text.startswith("`")):
            self._end_spans()
        elif closer:
            _decide(self._if_closed, quoted=True)
            if self._loose == [closer["run"]]:
                self._end_spans()
                text = text[closer.end() :]
        rest = _SPAN.sub(_WORD, text)
        if runs := re.findall("`+", rest):
            _decide(self._if_closed, quoted=True)
        self._loose += runs
        self._hanging = rest.endswith("`")
        self._tangled |= "```" in rest or "~~~" in rest  # a fence opened in mid-line

    def _end_spans(self) -> None:
        _decide(self._if_closed, quoted=False)
        self._loose, self._hanging, self._around_markup = [], False, False


def _decide(passages: list[Passage], *, quoted: bool) -> None:
    while passages:
        passages.pop().quoted = quoted
