"""Reads the regular expressions of JSON schemas, which are ECMA-262's, into trees.

The spellings that Python's and Rust's add are taken too, since pydantic passes them on.
"""

from typing import NamedTuple

import regex

from mlx_hyds.chat.grammar.lark import ENDLESS


class Chars(NamedTuple):
    """One character of a set, in a syntax that Rust's `regex` and Python's read alike."""

    members: str  # what stands between the brackets
    flags: str = ""

    @property
    def source(self) -> str:
        return f"{self.flags}[{self.members}]"


class Choice(NamedTuple):
    branches: list[list["Node"]]


class Repeat(NamedTuple):
    node: "Node"
    least: int
    most: int


class Lookahead(NamedTuple):
    node: Choice
    positive: bool


class Anchor(NamedTuple):
    at_end: bool


Node = Chars | Choice | Repeat | Lookahead | Anchor


class Unsupported(Exception):
    """Names what a pattern has that no terminal can follow."""


def _code(character: str) -> str:
    return f"\\U{ord(character):08X}"


def _span(first: str, last: str) -> str:
    return f"{_code(first)}-{_code(last)}"


ANY_CHARACTER = Chars(_span("\0", "\U0010ffff"))
_LINE_ENDS = "\n\r\u2028\u2029"
_SPACES = f"{_LINE_ENDS} \t\v\f\xa0\u1680\u202f\u205f\u3000\ufeff"
_CLASSES = {
    "d": "0-9",
    "w": "0-9A-Za-z_",
    "s": "".join(map(_code, _SPACES)) + _span("\u2000", "\u200a"),
}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_COUNTS = {"*": (0, ENDLESS), "+": (1, ENDLESS), "?": (0, 1)}


def parse(pattern: str) -> Choice:
    """Raises `Unsupported`."""
    reader = _Reader(pattern)
    tree = reader.choice()
    if not reader.take(r"\Z"):
        raise Unsupported("an unopened )")
    return tree


class _Reader:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._at = pattern, 0
        leading = self.take(r"\(\?([isu]+)\)")
        self._flags = leading[1] if leading else ""

    def take(self, expected: str) -> regex.Match[str] | None:
        if match := regex.compile(expected).match(self._pattern, self._at):
            self._at = match.end()
        return match

    def choice(self) -> Choice:
        branches: list[list[Node]] = [[]]
        while not self.take(r"(?=\)|\Z)"):
            if self.take(r"\|"):
                branches.append([])
            else:
                branches[-1].append(self._counted(self._atom()))
        return Choice(branches)

    def _counted(self, node: Node) -> Node:
        count = self.take(r"(?:([*+?])|\{([0-9]{1,9})(,?)([0-9]{0,9})\})\??")
        if count is None:
            return node
        sign, least, comma, most = count.groups()
        if sign:
            return Repeat(node, *_COUNTS[sign])
        if most and int(most) < int(least):
            raise Unsupported(f"the count {count[0]}")
        return Repeat(node, int(least), int(most or (ENDLESS if comma else least)))

    def _atom(self) -> Node:
        if group := self.take(r"\((?:\?(?::|([=!])|P?<\w+>)|(?!\?))"):
            inside = self.choice()
            if not self.take(r"\)"):
                raise Unsupported("an unclosed (")
            return Lookahead(inside, group[1] == "=") if group[1] else inside
        if anchor := self.take(r"\^|\\A|(\$|\\[Zz])"):
            return Anchor(at_end=bool(anchor[1]))
        if other := self.take(r"\(\?<?.?|\\[bB]|[*+?]|\{,[0-9]+\}"):
            raise Unsupported(other[0])
        if self.take(r"\[\^\]") or ("s" in self._flags and self.take(r"\.")):
            return ANY_CHARACTER
        if self.take(r"\."):
            return Chars("^" + "".join(map(_code, _LINE_ENDS)))
        if opener := self.take(r"\[(\^?)"):
            members = opener[1] + self._class()
        else:
            members = self._named_set() or _code(self._character())
        return Chars(members, "(?i)" if "i" in self._flags else "")

    def _class(self) -> str:
        members = ""
        while not (members and self.take(r"\]")):
            if other := self.take(r"\[:\w+:\]|&&\["):
                raise Unsupported(other[0])
            if named := self._named_set():
                members += named
                continue
            first = last = self._character()
            if self.take(r"-(?!\]|\\[dwspDWSP])") and (last := self._character()) < first:
                raise Unsupported(f"the range {first}-{last}")
            members += _span(first, last)
        return members

    def _named_set(self) -> str | None:
        if letter := self.take(r"\\([dwsDWS])"):
            members = _CLASSES[letter[1].lower()]
            return members if letter[1].islower() else f"[^{members}]"
        if named := self.take(r"\\[pP](?:\{[A-Za-z_=]+\}|[A-Z])"):
            try:
                regex.compile(named[0])
            except regex.error:
                raise Unsupported(named[0]) from None
            return named[0]
        return None

    def _character(self) -> str:
        digit = "[0-9A-Fa-f]"
        if code := self.take(rf"\\(?|x({digit}{{2}})|u({digit}{{4}})|[ux]\{{({digit}{{1,5}})\}})"):
            character = chr(int(code[1], 16))
            if "\ud800" <= character <= "\udfff":
                raise Unsupported(f"the surrogate {code[0]}")
            return character
        if control := self.take(r"\\([nrtfvb0])"):
            return _CONTROLS[control[1]]
        if itself := self.take(r"(?|\\([^0-9A-Za-z])|([^\\]))"):
            return itself[1]
        raise Unsupported(self._pattern[self._at :][:2] or "an unclosed [")
