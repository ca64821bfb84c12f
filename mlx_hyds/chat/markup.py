"""A model's tags for reasoning and tool calls, and a lexer that finds them in streamed text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Self

import regex

from mlx_hyds.chat.encoding import MASKS, masked, unmasked

Call = dict[str, Any]  # `name` and `arguments`
Tools = Sequence[dict[str, Any]] | None

ANGLE = "<" + MASKS["<"]  # in a control token, and in an ordinary one
_TAG_START = regex.compile(f"[{ANGLE}]")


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


CALL_OPENERS = (Kind.BLOCK, Kind.CALL)
CLOSERS = (Kind.PARAMETER_END, Kind.CALL_END, Kind.BLOCK_END)


class Lexeme(NamedTuple):
    """A tag, or the text between two."""

    kind: Kind
    text: str
    name: str = ""  # of the tool or the parameter
    is_string: bool | None = None  # what a parameter's tag says of its value, if anything
    forced: bool = False  # a thinking budget put it there, so it is neither quoted nor a slip

    @property
    def blank(self) -> bool:
        return self.kind is Kind.TEXT and self.text.isspace()


def spelled(lexemes: Iterable[Lexeme]) -> str:
    return "".join(lexeme.text for lexeme in lexemes)


@dataclass(frozen=True)
class Markup:
    """How one model writes its reasoning and its calls, and the slips that it is known for."""

    think_start: str
    think_end: str
    calls_start: str
    calls_end: str
    call_tokens: tuple[str, ...]  # the control tokens in the tags of calls
    # Patterns for the tags of calls, with the model's known slips; the first to match wins. Each
    # starts with an `ANGLE`, is of bounded length, and may have the groups `name`, `string` and
    # `empty`. They match masked text.
    patterns: tuple[tuple[Kind, str], ...]
    call_tags: tuple[str, str]  # the opener is a format string with `name`
    parameter_tags: tuple[str, str]  # with `name`, and `string` if the tag tells the type
    call_start: str  # the part of a call's opener that is always the same
    before_calls: str = ""  # white space that belongs to the markup
    between_tags: str = ""
    misspelled_blocks: tuple[tuple[str, str], ...] = ()  # for readers that take no patterns
    controls: Mapping[int, str] = field(default_factory=dict, compare=False)  # by token id

    def with_controls(self, added: Mapping[str, int]) -> Self:
        """A copy that knows its control tokens' ids, if all are among the `added` tokens.

        Without them a tag is known by its text alone.
        """
        tokens = (self.think_start, self.think_end, *self.call_tokens)
        if not all(token in added for token in tokens):
            return self
        return replace(self, controls={added[token]: token for token in tokens})

    def masked(self, text: str, token: int | None) -> str:
        """The text that came with `token`, all masked but for that token if it is a control."""
        if not self.controls:
            return text
        control = "" if token is None else self.controls.get(token, "")
        before = text.removesuffix(control)  # what the detokenizer had held back of other tokens
        return masked(before) + text[len(before) :]


class Lexer:
    """Splits text into tags and what lies between. The tags are the same however it arrives."""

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
        for start in _TAG_START.finditer(text):
            at = start.start()
            if at >= done and (found := self._match(text, at, partial=not last)):
                kind, match = found
                if match.partial:
                    end = at
                    break
                lexemes += _text(text[done:at]) + _tag(kind, match)
                done = match.end()
        self._held = text[end:]
        return lexemes + _text(text[done:end])

    def _match(self, text: str, at: int, partial: bool) -> tuple[Kind, Any] | None:
        for kind, pattern in self._patterns:
            if match := pattern.match(text, at, partial=partial):
                return kind, match
        return None


def _text(text: str) -> list[Lexeme]:
    return [Lexeme(Kind.TEXT, unmasked(text))] if text else []


def _tag(kind: Kind, match: Any) -> list[Lexeme]:
    groups = match.groupdict()
    is_string = {"true": True, "false": False}.get(groups.get("string"))
    tag = Lexeme(kind, unmasked(match[0]), unmasked(groups.get("name") or ""), is_string)
    if groups.get("empty"):  # it closes itself
        return [tag, Lexeme(Kind.CALL_END if kind is Kind.CALL else Kind.PARAMETER_END, "")]
    return [tag]
