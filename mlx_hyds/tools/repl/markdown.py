"""Markdown that arrives a few characters at a time.

A reply is shown as it was written, with styles on top. A full renderer would take `2*3*4`,
`__init__.py` or `[1]: url` for markup, and drop characters. Here only the backticks of a code span
and the stars of bold words are hidden, and a table's bars are redrawn.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

from markdown_it import MarkdownIt
from rich import box
from rich.console import Console, Group, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

# It only tells which lines are what.
_PARSER = (
    MarkdownIt(options_update={"html": False}).enable("table").disable(["inline", "reference"])
)
_FENCE = re.compile(r"(\s*)(`{3,}(?!.*`)|~{3,})(.*)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CODE_SPAN = re.compile(r"(?<![`\\])(`+)(?!`)(.+?)(?<!`)\1(?!`)")
# Not the stars of `|x|**2 + |y|**-1`, `f(**a, **b)` or `**/a/**`. So they open after a space, a
# bracket or a quotation mark, or after dashes, emoji and Chinese, which need no space.
_BOLD = re.compile(
    r'(?<![^\s(\["\u2010-\U0010ffff])(\*\*)(?![\s*/.,)])'
    r"((?:[^*]|\*(?!\*))+?)(?<![\s*/\\(])\*\*(?![\w*/({]|-\d)",
    re.ASCII,
)
_ITALIC = re.compile(r"(?<!\S)\*\w(?:[^*]*[^\s*])?\*(?![\w*])")
_ITEM = re.compile(r"\s*(?:[-*+>]|\d+[.)]) +")
_BAR = re.compile(r"(?<!\\)\|")
_JOINER = "\u200d"  # of several emoji into one
_MIN_COLUMN = 10  # cells of the screen; a table with less for each column is shown as text


def visible(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def render(text: str, console: Console, aside: bool) -> list[list[Segment]]:
    """The rows of the screen for some Markdown. An aside is dim and indented."""
    indent, style = ("  ", Style(dim=True, italic=True)) if aside else ("", Style.null())
    width = max(console.width - len(indent), 2)
    options = console.options.update(width=width, overflow="fold")
    if _JOINER in text:  # rich crops what it mismeasures, so the terminal must do the wrapping
        width, options = 0, options.update(overflow="ignore")
    parts = Group(*_parts(visible(text).strip("\n").rstrip(), width))
    rows = Segment.split_lines(console.render(parts, options))
    return [[Segment(indent), *Segment.apply_style(row, style)] for row in rows]


def _parts(text: str, width: int) -> Iterator[RenderableType]:
    """Something to draw for every line, whatever the parser makes of it."""
    lines, done = text.split("\n"), 0
    for token in _PARSER.parse(text):
        if token.map is None or token.map[0] < done:
            continue
        start, stop = token.map
        block: list[RenderableType]
        match token.type:
            case "fence" | "code_block":
                block = [_code(lines[start:stop], token.info)]
            case "heading_open":
                block = [_inline(line, "bold") for line in lines[start:stop]]
            case "table_open" if token.level == 0 and (table := _table(lines[start:stop], width)):
                block = [table]
            case _:
                continue
        yield from (_prose(line, width) for line in lines[done:start])
        yield from block
        done = stop
    yield from (_prose(line, width) for line in lines[done:])


def _code(lines: list[str], info: str) -> Text:
    source, language = "\n".join(lines).expandtabs(4), next(iter(info.split()), "text")
    opener, _, body = source.partition("\n")
    colored = Syntax("", language, theme="ansi_dark").highlight(body)
    text = Text(source)
    if colored.plain.startswith(body):  # a lexer may lose characters
        text.spans = [span.move(len(opener) + 1) for span in colored[: len(body)].spans]
    text.highlight_regex(r"(?m)^ *(```|~~~).*", "dim")
    return text


def _prose(line: str, width: int) -> RenderableType:
    """A line of text. If it is an item of a list, it wraps under its first word."""
    item = _ITEM.match(line := line.expandtabs(4))
    if item is None or not item.end() < min(len(line), width - _MIN_COLUMN):
        return _inline(line)
    grid = Table.grid()
    grid.add_column(width=item.end())
    grid.add_column(overflow="fold")
    grid.add_row(Text(item[0], "bold"), _inline(line[item.end() :]))
    return grid


def _inline(line: str, style: str = "") -> Text:
    text, masked, hidden = Text(line, style), _without_code(line), []
    for pattern, source, look in ((_CODE_SPAN, line, "cyan"), (_BOLD, masked, "bold")):
        for match in pattern.finditer(source):
            text.stylize(look, *match.span())
            hidden += [match.start(), *match.span(2), match.end()]
    for match in _ITALIC.finditer(masked):
        text.stylize("italic", *match.span())
    return Text().join(list(text.divide(sorted(hidden)))[::2])


def _without_code(line: str) -> str:
    """A line of the same length, in which nothing of a code span looks like markup."""
    return _CODE_SPAN.sub(lambda match: "`" * len(match[0]), line)


def _table(lines: list[str], width: int) -> Table | None:
    """A table with a column for every cell of its longest row, if the screen has room."""
    header, rule, *body = map(_cells, lines)
    columns = max(map(len, [header, *body]))
    if columns * _MIN_COLUMN > width:
        return None
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for n in range(columns):
        right = n < len(rule) and rule[n].endswith("-:") and not rule[n].startswith(":")
        title = _inline(header[n] if n < len(header) else "")
        table.add_column(title, justify="right" if right else "left", overflow="fold")
    for row in body:
        table.add_row(*map(_inline, row))
    return table


def _cells(line: str) -> list[str]:
    line = line.expandtabs(4).strip()
    bars = [-1, *(bar.start() for bar in _BAR.finditer(_without_code(line))), len(line)]
    cells = [line[start + 1 : stop] for start, stop in pairwise(bars)]
    return [cell.strip() for cell in cells[not cells[0] : len(cells) - (not cells[-1])]]


class Blocks:
    """Cuts a stream into finished blocks, which are printed once, and an open one to redraw."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._partial = ""
        self._fence: re.Match[str] | None = None

    def feed(self, text: str) -> list[str]:
        finished = []
        *whole, self._partial = (self._partial + text).split("\n")
        for line in whole:
            if self._starts_block(line):
                finished.append("\n".join(self._lines))
                self._lines = []
            self._lines.append(line)
            self._track_fence(line)
        return finished

    def close(self) -> list[str]:
        return [*self.feed("\n"), "\n".join(self._lines)]

    def _starts_block(self, line: str) -> bool:
        after_blank = bool(self._lines) and not self._lines[-1].strip()
        return after_blank and not self._fence and bool(line[:1].strip())

    def _track_fence(self, line: str) -> None:
        fence = _FENCE.match(line)
        if not self._fence:
            self._fence = fence
        elif fence and fence[2].startswith(self._fence[2]) and not fence[3].strip():
            deeper = len(fence[1].expandtabs(4)) - len(self._fence[1].expandtabs(4))
            self._fence = self._fence if deeper >= 4 else None  # then it is part of the code

    def tail(self, height: int, width: int) -> str:
        """No more of the open block than a screen holds, so that redrawing it never slows."""
        lines = [*self._lines[-height:], self._partial[-height * width :]]
        if self._fence and len(self._lines) > height:
            lines.insert(0, self._fence[0])
        return "\n".join(lines)
