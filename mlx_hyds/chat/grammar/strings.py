"""Terminals for sets of strings, written raw or as the inside of a JSON string."""

from collections.abc import Iterable
from functools import lru_cache

import regex

from mlx_hyds.chat.grammar.keywords import Unenforceable
from mlx_hyds.chat.grammar.lark import EMPTY, Lark, TooComplex, either, quoted, repeated
from mlx_hyds.chat.grammar.patterns import (
    ANY_CHARACTER,
    Anchor,
    Chars,
    Choice,
    Lookahead,
    Node,
    Repeat,
    Unsupported,
    parse,
)
from mlx_hyds.chat.messages import to_json

_ESCAPED = [*map(chr, range(32)), '"', "\\"]
_parsed = lru_cache(maxsize=256)(parse)


class Strings:
    """In JSON each character has one spelling, `to_json`'s, so that sets can be subtracted."""

    def __init__(self, lark: Lark, *, in_json: bool) -> None:
        self._lark, self._in_json = lark, in_json
        self._character = self._chars(ANY_CHARACTER)
        self.any = self.of_length(0)

    def of_length(self, *bounds: int) -> str:
        return self._lark.terminal(repeated(self._character, *bounds))

    def words(self, words: Iterable[str]) -> str | None:
        return self._either(quoted(self._spelled(word)) for word in words)

    def holds(self, terminal: str | None, word: str) -> bool:
        return terminal is not None and self._lark.matches(terminal, self._spelled(word))

    def common(
        self, within: Iterable[str | None], outside: Iterable[str | None] = ()
    ) -> str | None:
        """The strings that are in all of the first sets and none of the others."""
        sets = [each for each in dict.fromkeys(within) if each != self.any] or [self.any]
        if None in sets:
            return None
        sets += [f"~{each}" for each in outside if each]
        if len(sets) == 1:
            return sets[0]
        return self._lark.unless_empty(self._lark.terminal(" & ".join(filter(None, sets))))

    def matching(self, pattern: str) -> str | None:
        """The strings in which the pattern is found."""
        try:
            tree = _parsed(pattern)
            first, later = (self._then([tree], self.any, at_start) for at_start in (True, False))
            found = self._either([first, later and f"{self.of_length(1)} {later}"])
            return found and self._lark.unless_empty(found)
        except Unsupported as part:
            raise Unenforceable(f"`pattern` {pattern!r:.80} has {part}") from None
        except TooComplex:
            raise Unenforceable(f"`pattern` {pattern!r:.80} is too complex") from None

    def _then(self, nodes: list[Node], rest: str | None, at_start: bool | None) -> str | None:
        """The nodes and then `rest`, which runs to the string's end.

        A lookahead is an intersection with all that follows it, so this works from right to left.
        `at_start` is None where it depends on the text.
        """
        leading = next((i for i, node in enumerate(nodes) if not _is_assertion(node)), len(nodes))
        run: list[str] = []
        for i, node in reversed(list(enumerate(nodes))):
            if rest is None:
                return None
            if _asserts(node):
                here = at_start if i <= leading or at_start is False else None
                rest, run = self._asserting(node, self._joined(run, rest), here), []
            else:
                run.append(self._regular(node))
        return rest and self._joined(run, rest)

    def _joined(self, backwards: list[str], rest: str) -> str:
        return self._lark.terminal(" ".join([*backwards[::-1], rest])) if backwards else rest

    def _asserting(self, node: Node, rest: str, at_start: bool | None) -> str | None:
        match node:
            case Anchor(at_end=True):
                return self._lark.terminal(f"{rest} & {EMPTY}")
            case Anchor() if at_start is not None:
                return rest if at_start else None
            case Lookahead(inside, positive):
                ahead = self._then([inside], self.any, at_start)
                if ahead is None:
                    return None if positive else rest
                return self._lark.terminal(f"{rest} & {'' if positive else '~'}{ahead}")
            case Choice(branches):
                return self._either(self._then(branch, rest, at_start) for branch in branches)
            case Repeat(inside, 0, 1):
                return self._either([rest, self._then([inside], rest, at_start)])
        raise Unsupported("a ^ in its middle, or an anchor or lookahead that repeats")

    def _regular(self, node: Node) -> str:
        match node:
            case Repeat(inside, least, most):
                return self._lark.terminal(repeated(self._regular(inside), least, most))
            case Choice(branches):
                bodies = (" ".join(map(self._regular, branch)) or EMPTY for branch in branches)
                return self._lark.terminal(" | ".join(bodies))
        assert isinstance(node, Chars)
        return self._chars(node)

    def _chars(self, chars: Chars) -> str:
        return self._lark.terminal(_in_json(chars) if self._in_json else f"/{chars.source}/")

    def _either(self, options: Iterable[str | None]) -> str | None:
        body = either(options)
        return body and self._lark.terminal(body)

    def _spelled(self, word: str) -> str:
        return to_json(word)[1:-1] if self._in_json else word


@lru_cache(maxsize=1024)
def _in_json(chars: Chars) -> str:
    escaped = list(filter(regex.compile(chars.source, regex.V1).match, _ESCAPED))
    if not escaped:
        return f"/{chars.source}/"
    bare = rf"/{chars.flags}[[{chars.members}]&&[^\x00-\x1F\x22\x5C]]/"
    return " | ".join([bare, *(quoted(to_json(each)[1:-1]) for each in escaped)])


def _is_assertion(node: Node) -> bool:
    return isinstance(node, Anchor | Lookahead)


def _asserts(node: Node) -> bool:
    """Whether it is or holds an anchor or a lookahead."""
    match node:
        case Repeat(inside):
            return _asserts(inside)
        case Choice(branches):
            return any(_asserts(each) for branch in branches for each in branch)
    return _is_assertion(node)
