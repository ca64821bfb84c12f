"""Follows the Markdown of streamed prose, far enough to tell whether it quotes some markup.

A Markdown library would need the whole text, and takes a slip at its word: one stray backtick
would invert every later span. Here a slip only puts the markup in doubt, until what follows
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
# The first run of backticks, unless it clearly opens a span.
_CLOSER = re.compile(r"[^`]*+(?!(?<![^\s(])`++\w)(?P<run>`++)")
_LATE_FENCE = re.compile(r"(?:```|~~~)[\w+-]*$")  # it opens in mid-line
# Languages in which a call would be shown. Their lines do not count as code, nor do comments.
_FOR_MARKUP = re.compile(r"\s*(?:xml|html|dsml|text|txt|plain\w*|md|markdown)\b", re.IGNORECASE)
_MARKDOWN = re.compile(r"\s*(?:md|markdown)\b", re.IGNORECASE)
_COMMENT = re.compile(r"[\s>]*(?:<!--|#|//|/\*)")
# Prose that ends in an opening quotation mark, bracket, emphasis or HTML tag.
_BRACKETS = "(\\[“\u2018„«「『\uff08\uff40"
_OPENING = re.compile(
    rf"""(?:(?<![\w.!?)`"'*$])["'*$]++|[{_BRACKETS}]|<!--|<\w[^<>]*+>)\s*+\Z""", re.ASCII
)
_MID_SENTENCE = re.compile(r"(?:[^\s.!?。\uff01\uff1f]|^\s*+\d++\.)[ \t]++\Z")


@dataclass
class Passage:
    """A run of markup with no prose in it."""

    quoted: bool | None = None  # None while that is in doubt


@dataclass
class _Fence:
    margin: str  # as its closer must have it
    run: str
    info: str
    holds_code: bool = False
    shows_markup: bool = False  # some came before any code


class Markdown:
    """Takes prose and tags as they come, and decides each `Passage` as early as it can.

    | The passage stands | It is quoted |
    |---|---|
    | in a fence before any code, or right after a span's opener | always |
    | on an indented or block-quoted line | always |
    | after code in a fence, or after fences that may not pair | unless the reply ends with it |
    | in mid-sentence, or after an opening quotation mark or HTML tag | likewise |
    | after a loose backtick in its paragraph | if another follows in that paragraph |

    With `last_only`, or once it is `tangled`, the third rule holds everywhere.
    """

    def __init__(self, *, last_only: bool = False, tangled: bool = False) -> None:
        self._last_only = last_only
        self.tangled = tangled  # what is open can no longer be told
        self._line: list[str] = []  # since the last line break or tag
        self._lead = ""  # the last line that was not blank, unless a tag came since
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
        in_fence, line = self._fence is not None, self._read_line()
        self.tangled |= in_fence and self._fence is None  # a closer must stand alone on its line
        margin = line if self._whole_line and not line.strip(FILLER) else ""
        if fence := self._fence:
            fence.shows_markup |= not (fence.holds_code or self.tangled)
        if opens_call and ">" in margin:
            self._passage = Passage(quoted=True)
        elif self._passage is None or apart:
            shown = len(margin.expandtabs(4)) >= 4 or (fence and fence.shows_markup)
            in_span = self._hanging and line.endswith("`") and line.rstrip("`").endswith(" ")
            judged = self._judge(introduced=opens_call and self._introduces(line))
            self._passage = Passage(quoted=True) if opens_call and (shown or in_span) else judged
        self._whole_line, self._after_blank_line, self._lead = False, False, ""
        return self._passage

    def in_fence(self) -> bool:
        """Whether a tag that came now would stand in a fence."""
        self._read_line()
        return self._fence is not None

    def opens_span(self) -> bool:
        """Whether a tag that came now would stand right after a loose backtick."""
        return self._read_line().endswith("`") and self._hanging

    def finish(self, *, cut_off: bool) -> None:
        """Decides what is in doubt. A reply that was cut off might have closed its quote later."""
        self._read_line()
        _decide(self._unless_last, quoted=cut_off)
        _decide(self._if_closed, quoted=cut_off)

    def _introduces(self, line: str) -> bool:
        """Whether the prose leads up to a quote without backticks. No format writes a call so."""
        in_block_quote = self._lead.lstrip().startswith(">") and not self._after_blank_line
        return in_block_quote or bool(_MID_SENTENCE.search(line) or _OPENING.search(self._lead))

    def _judge(self, *, introduced: bool) -> Passage:
        if self._after_blank_line and not self._hanging:  # DSML has a blank line before a block
            self._end_spans()
        passage = Passage()
        if self._fence or self.tangled or self._last_only:
            self._unless_last.append(passage)
        elif self._loose:
            self._if_closed.append(passage)
            self._around_markup = True
        elif introduced:
            self._unless_last.append(passage)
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
            margin = re.sub(r"[^\s>]", " ", fence["margin"])
            self._fence = _Fence(margin, fence["run"], fence["info"])
        else:
            self._read_spans(line.strip() if self._whole_line else _WORD + line.rstrip())
        self._after_blank_line, self._lead = False, line
        return line

    def _read_code(self, opener: _Fence, line: str, fence: re.Match[str] | None) -> None:
        if opener.run in line:
            closes = fence and fence["margin"] == opener.margin and not fence["info"].strip()
            self._fence = None
            self.tangled |= not closes or bool(_MARKDOWN.match(opener.info))  # fences may nest
        elif not (_FOR_MARKUP.match(opener.info) or _COMMENT.match(line)):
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
        self.tangled |= bool(_LATE_FENCE.search(rest))

    def _end_spans(self) -> None:
        _decide(self._if_closed, quoted=False)
        self._loose, self._hanging, self._around_markup = [], False, False


def _decide(passages: list[Passage], *, quoted: bool) -> None:
    while passages:
        passages.pop().quoted = quoted
