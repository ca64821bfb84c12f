"""A model's tags for reasoning and tool calls, and a lexer that finds them in streamed text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import regex

Call = dict[str, Any]  # `name` and `arguments`
Tools = Sequence[dict[str, Any]] | None


class Kind(Enum):
    TEXT = auto()
    THINK = auto()
    THINK_END = auto()
    BLOCK = auto()  # of calls
    BLOCK_END = auto()
    CALL = auto()
    CALL_END = auto()
    PARAMETER = auto()  # all that comes before a value
    PARAMETER_END = auto()
    MALFORMED = auto()  # starts like an opening tag, but is none


CLOSERS = (Kind.PARAMETER_END, Kind.CALL_END, Kind.BLOCK_END)


class Lexeme(NamedTuple):
    kind: Kind
    text: str
    name: str = ""  # of the tool or the parameter
    is_string: bool | None = None  # what a parameter's tag says of its value, if anything

    @property
    def blank(self) -> bool:
        return self.kind is Kind.TEXT and self.text.isspace()


def spelled(lexemes: Iterable[Lexeme]) -> str:
    return "".join(lexeme.text for lexeme in lexemes)


@dataclass(frozen=True)
class Markup:
    think_start: str
    think_end: str
    calls_start: str
    calls_end: str
    # Patterns for the tags of calls, with the model's known slips; the first to match wins. Each
    # starts with "<", is of bounded length, and may have the groups `name`, `string` and `empty`.
    patterns: tuple[tuple[Kind, str], ...]
    call_tags: tuple[str, str]  # the opener is a format string with `name`
    parameter_tags: tuple[str, str]  # with `name`, and `string` if the tag tells the type
    call_start: str  # the part of a call's opener that is always the same
    before_calls: str = ""  # white space that belongs to the markup
    between_tags: str = ""
    misspelled_blocks: tuple[tuple[str, str], ...] = ()  # for readers that take no patterns


class Lexer:
    """Splits text into tags and plain text. The tags are the same however the text arrives."""

    def __init__(self, markup: Markup, *, calls: bool) -> None:
        patterns = [
            (Kind.THINK, regex.escape(markup.think_start)),
            (Kind.THINK_END, regex.escape(markup.think_end)),
            *(markup.patterns if calls else ()),
        ]
        self._patterns = [(kind, regex.compile(pattern)) for kind, pattern in patterns]
        self._held = ""  # what may yet become a tag

    def feed(self, text: str, *, last: bool = False) -> list[Lexeme]:
        text, lexemes = self._held + text, []
        done, end = 0, len(text)
        at = text.find("<")
        while at >= 0:
            if found := self._match(text, at, partial=not last):
                kind, match = found
                if match.partial:
                    end = at
                    break
                lexemes += [Lexeme(Kind.TEXT, text[done:at])] if at > done else []
                lexemes += _tag(kind, match)
                done = match.end()
            at = text.find("<", max(at + 1, done))
        self._held = text[end:]
        return [*lexemes, Lexeme(Kind.TEXT, text[done:end])] if end > done else lexemes

    def _match(self, text: str, at: int, partial: bool) -> tuple[Kind, Any] | None:
        for kind, pattern in self._patterns:
            if match := pattern.match(text, at, partial=partial):
                return kind, match
        return None


def _tag(kind: Kind, match: Any) -> list[Lexeme]:
    groups = match.groupdict()
    is_string = {"true": True, "false": False}.get(groups.get("string"))
    tag = Lexeme(kind, match[0], groups.get("name") or "", is_string)
    if groups.get("empty"):  # it closes itself
        return [tag, Lexeme(Kind.CALL_END if kind is Kind.CALL else Kind.PARAMETER_END, "")]
    return [tag]
