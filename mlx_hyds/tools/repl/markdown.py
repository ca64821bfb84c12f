"""Markdown that arrives a few characters at a time."""

import re

from markdown_it import MarkdownIt
from rich.console import Console
from rich.markdown import Markdown
from rich.segment import Segment
from rich.style import Style

# With HTML on, rich would drop the <int> of vector<int>.
_PARSER = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"])
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})(.*)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Spells out the characters that a terminal would obey."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def render(text: str, console: Console, aside: bool) -> list[list[Segment]]:
    """The rows of the screen for some Markdown. An aside is dim and indented."""
    markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = _PARSER.parse(text)
    for token in (child for parent in markdown.parsed for child in parent.children or ()):
        token.content = visible(token.content)  # a link's %1B has just been decoded
        if token.type == "softbreak":  # in a chat, a new line is meant
            token.type = "hardbreak"
    indent, style = ("  ", Style(dim=True, italic=True)) if aside else ("", Style.null())
    options = console.options.update(width=max(console.width - len(indent), 1))
    rows = console.render_lines(markdown, options, pad=False)
    # rich puts blank rows around lists, tables and code, and blocks are spaced already.
    filled = [i for i, row in enumerate(rows) if any(part.text.strip() for part in row)]
    rows = rows[filled[0] : filled[-1] + 1] if filled else []
    return [[Segment(indent), *Segment.apply_style(row, style)] for row in rows]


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
        elif fence and fence[1].startswith(self._fence[1]) and not fence[2].strip():
            self._fence = None

    def tail(self, height: int, width: int) -> str:
        """No more of the open block than a screen holds, so that redrawing it never slows."""
        lines = [*self._lines[-height:], self._partial[-height * width :]]
        if self._fence and len(self._lines) > height:
            lines.insert(0, self._fence[0])
        return "\n".join(lines)
