"""Writes a grammar in llguidance's dialect of Lark.

An expression is a string, and None stands for one that nothing matches. No such part may stay in a
grammar, since a reply that entered it could not go on.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mlx_hyds.chat.encoding import valid
from mlx_hyds.chat.messages import to_json

EMPTY = '""'
ANY_TEXT = "/(?s:.*)/"
ENDLESS = 2**30  # no reply reaches this count, and llguidance cannot count much further
# llguidance 1.9 panics if it has to force a control token after a terminal with `&` or `~`.
_OPTIONS = '%llguidance {"no_forcing": true}'
_RULE_NAME = re.compile(r'"(?:[^"\\]|\\.)*+"|((?:rule|RULE)\d+)')  # outside strings


class TooComplex(Exception):
    """llguidance cannot compile an expression within its default limits."""


class Lark:
    """Collects rules. Each method returns an expression to use in a later rule."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._splitter = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        self._names: dict[tuple[str, bool], str] = {}  # of the rules, by their bodies
        self._lines: dict[str, str] = {}  # by their names
        self._matchers: dict[str, LLMatcher | None] = {}

    def grammar(self, start: str) -> str:
        """The rules that `start` needs."""
        lines, pending = {"start": f"start: {start}"}, [start]
        while pending:
            for name in filter(None, _RULE_NAME.findall(pending.pop())):
                if name not in lines:
                    lines[name] = self._lines[name]
                    pending.append(lines[name])
        return valid("\n".join([_OPTIONS, *lines.values()]))

    def declare(self, prefix: str = "rule") -> str:
        """The name of a rule that is defined later, so that it can refer to itself."""
        name = f"{prefix}{len(self._lines)}"
        self._lines[name] = ""
        return name

    def define(self, name: str, body: str, *, parametric: bool = False) -> None:
        self._lines[name] = f"{name}{'::_' if parametric else ''}: {body}"

    def rule(self, body: str, *, terminal: bool = False) -> str:
        if (body, terminal) not in self._names:
            self._names[body, terminal] = self.declare("RULE" if terminal else "rule")
            self.define(self._names[body, terminal], body)
        return self._names[body, terminal]

    def terminal(self, body: str) -> str:
        return self.rule(body, terminal=True)

    def json(self, schema: Mapping[str, Any]) -> str:
        options = {"whitespace_flexible": False}
        return self.rule(f"%json {to_json({**schema, 'x-guidance': options})}")

    def literal(self, text: str) -> str:
        """The text, with its control tokens as such."""
        pieces = filter(None, self._splitter.split(text))
        return " ".join(
            f"<[{self._controls[piece]}]>" if piece in self._controls else quoted(piece)
            for piece in pieces
        )

    def between(self, before: str, pattern: str, after: str) -> str:
        """A pattern between two tags. The lexer is greedy, so their text joins its terminal."""
        head, tail = self._splitter.split(before)[-1], self._splitter.split(after)[0]
        terminal = self.terminal(f"{quoted(head)} ({pattern}) {quoted(tail)}")
        rest = before.removesuffix(head), after.removeprefix(tail)
        return f"{self.literal(rest[0])} {terminal} {self.literal(rest[1])}"

    def text_before(self, tag: str, pattern: str = ANY_TEXT) -> str:
        return self.between("", pattern, tag)

    def unless_empty(self, expression: str) -> str | None:
        """The expression, if any text matches it. Raises `TooComplex`."""
        return expression if self._matcher(expression) else None

    def matches(self, expression: str, text: str) -> bool:
        matcher = self._matcher(expression)
        tokens = [*valid(text).encode(), _bytes().eos_token]
        return matcher is not None and matcher.validate_tokens(tokens) == len(tokens)

    def _matcher(self, expression: str) -> LLMatcher | None:
        if expression not in self._matchers:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(_bytes(), self.grammar(expression), log_level=0, limits=limits)
            matcher.compute_bitmask()
            error = matcher.get_error().partition("\n")[0]
            if error and not re.search("NoExtension|Unsatisfiable", error):
                raise TooComplex(error)
            self._matchers[expression] = None if error else matcher
        return self._matchers[expression]


def quoted(text: str) -> str:
    return to_json(text).replace("\x7f", "\\u007f")


def either(options: Iterable[str | None]) -> str | None:
    possible = dict.fromkeys(filter(None, options))
    return f"({' | '.join(possible)})" if possible else None


def repeated(expression: str, least: int, most: int = ENDLESS) -> str:
    if most == 0:
        return EMPTY
    return f"({expression}){{{least},{most if most < ENDLESS else ''}}}"


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
