"""The grammar of the JSON values that fit a schema."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from mlx_hyds.chat.grammar.keywords import KEYWORDS, Own, Unenforceable
from mlx_hyds.chat.grammar.lark import EMPTY, ENDLESS, Lark, TooComplex, either, quoted, repeated
from mlx_hyds.chat.grammar.members import MAX_UNORDERED, Member, members_rule, separated
from mlx_hyds.chat.grammar.numbers import numbers
from mlx_hyds.chat.grammar.shapes import Shape, Shapes
from mlx_hyds.chat.grammar.strings import Strings
from mlx_hyds.chat.messages import to_json
from mlx_hyds.chat.schemas import Schema

_UNSUPPORTED = ("contains", "unevaluatedItems", "unevaluatedProperties")


class Style(NamedTuple):
    ordered: bool  # properties come in the schema's order
    inside: str  # the white space within brackets, and before a comma or colon
    after: str  # a comma or colon


ARGUMENT = Style(ordered=False, inside="", after=" ?")  # as the templates write it
# With room to indent, but not to ramble. People order an answer's fields so that it reasons first.
ANSWER = Style(ordered=True, inside=r"[ \t\n]{0,64}", after=r"[ \t\n]{0,64}")


class Spelling(NamedTuple):
    """How an object's members are written."""

    names: Strings
    # From a member's name (None for any other), the terminal for that, and its value's schemas.
    member: Callable[[str | None, str, list[Any]], str | None]
    separator: str
    other_names: str | None  # those that need not be listed


class Values:
    """Adds the rules for the schemas within one root to a `Lark`."""

    def __init__(self, lark: Lark, root: Schema, style: Style) -> None:
        self._lark, self._style, self._strings = lark, style, Strings(lark, in_json=True)
        self.shapes = Shapes(root, self._strings)
        self._comma, self._colon = (f"/{style.inside}{mark}{style.after}/" for mark in ",:")
        self._rules: dict[str, str | None] = {}  # by their schemas
        self._possible: set[str] = set()  # the schemas that are known to have a value
        self._doubted: set[str] = set()  # those that were taken to have none
        self._conflict = Unenforceable("no value fits it")
        self._path: list[str] = []

    def settled(self, build: Callable[[], str | None]) -> str:
        """What `build` makes with the other methods. Raises `Unenforceable`.

        A schema that refers to itself is taken to have no value until one is found, and then the
        rules are built again. So none can lead into a recursion without an end.
        """
        while True:
            self._rules, self._doubted = {}, set()
            try:
                expression = build()
            except RecursionError:
                raise Unenforceable("it is nested too deeply, or a `$ref` is circular") from None
            if self._doubted.isdisjoint(self._possible):
                break
        if expression is None:
            raise self._conflict
        return expression

    def json(self, all_of: Sequence[Any]) -> str | None:
        """A value that fits all these schemas."""
        distinct = {repr(schema): schema for schema in all_of if schema is not True}
        key = ",".join(distinct)
        if key not in self._rules:
            name = self._lark.declare()
            self._rules[key] = name if key in self._possible else None
            shapes = self.alternatives(list(distinct.values()))
            if body := either(map(self.json_of, shapes)):
                self._lark.define(name, body)
                self._rules[key] = name
                self._possible.add(key)
        elif self._rules[key] is None:
            self._doubted.add(key)
            self._no_value(distinct.values())
        return self._rules[key]

    def alternatives(self, all_of: Sequence[Any]) -> list[Shape]:
        if not (shapes := self.shapes.of(all_of)):
            self._no_value(all_of)
        return shapes

    def json_of(self, shape: Shape) -> str | None:
        match shape.kind:
            case "string":
                inside = self.string(shape, self._strings)
                return inside and self._in_quotes(inside)
            case "array":
                return self._bracketed("[", self._items(shape), "]")
            case "object":
                spelling = Spelling(self._strings, self._member, self._comma, self._strings.any)
                return self._bracketed("{", self.members(shape, spelling), "}")
        with self._naming(shape):
            if (scalars := shape.scalars) is None:
                expression = numbers(self._lark, shape)
            else:
                whole = [v for v in scalars if type(v) is int and not shape.integer]
                words = either(map(quoted, [*map(to_json, scalars), *(f"{v}.0" for v in whole)]))
                expression = words and self._lark.terminal(words)
        return expression or self._no_value(shape.parts)

    def string(self, shape: Shape, strings: Strings) -> str | None:
        """The terminal for a shape's strings."""
        least, most = shape.counts("Length")
        with self._naming(shape):
            within = [strings.of_length(least, most) if least <= most else None]
            within += map(strings.matching, shape.all("pattern"))
            within += [] if (words := shape.scalars) is None else [strings.words(words)]
            outside = [*map(strings.matching, shape.all(Own.NOT_PATTERN))]
            outside += map(strings.words, shape.all(Own.NOT_WORDS))
            return strings.common(within, outside) or self._no_value(shape.parts)

    def members(self, shape: Shape, spelling: Spelling) -> str | None:
        """An object's members, without its braces."""
        names, required, named = spelling.names, shape.names("required"), []
        listed = list(dict.fromkeys([*shape.names("properties"), *required]))
        with self._naming(shape):
            texts = (s for s in self.shapes.of(shape.all("propertyNames")) if s.kind == "string")
            union = either(self.string(each, names) for each in texts)
            allowed = union and self._lark.terminal(union)
            for name in listed:
                fits = not shape.all("propertyNames") or names.holds(allowed, name)
                with self._at(name):
                    all_of = self.shapes.member(shape, name) if fits else [False]
                    member = spelling.member(name, names.words([name]) or EMPTY, all_of)
                if member:
                    named.append(Member(self._lark.rule(member), name in required))
                elif name in required:
                    return None
            within = [spelling.other_names, *([allowed] if shape.all("propertyNames") else [])]
            other = either(self._other_members(shape, spelling, within, listed))
        return members_rule(
            self._lark,
            named,
            other and self._lark.rule(other),
            separator=spelling.separator,
            counts=shape.counts("Properties"),
            ordered=self._style.ordered,
        ) or self._no_value(shape.parts)

    def _other_members(
        self, shape: Shape, spelling: Spelling, within: list[str | None], listed: list[str]
    ) -> Iterator[str | None]:
        """The members that are not listed, one for each set of `patternProperties` they match."""
        names, patterns = spelling.names, shape.names("patternProperties")
        if not patterns and False in shape.member(None, []):
            return
        groups: list[tuple[str | None, list[str]]] = [
            (names.common(within, [names.words(listed)]), [])
        ]
        for pattern in patterns:
            matching = names.matching(pattern)
            inside = [(names.common([each, matching]), [*hit, pattern]) for each, hit in groups]
            outside = [(names.common([each], [matching]), hit) for each, hit in groups]
            groups = [group for group in inside + outside if group[0]]
            if len(groups) > MAX_UNORDERED:
                raise Unenforceable("`patternProperties` overlap in too many ways")
        for terminal, matched in groups:
            with self._at("*"):
                yield terminal and spelling.member(None, terminal, shape.member(None, matched))

    def _member(self, _: str | None, name: str, all_of: list[Any]) -> str | None:
        value = self.json(all_of)
        return value and f"{self._in_quotes(name)} {self._colon} {value}"

    def _items(self, shape: Shape) -> str | None:
        least, most = shape.counts("Items")
        fixed = max(map(len, shape.all("prefixItems")), default=0)
        items: list[str] = []  # the last stands for all from there on
        with self._naming(shape), self._at("*"):
            while len(items) < min(fixed + 1, most):
                if item := self.json(shape.item(len(items))):
                    items.append(item)
                elif len(items) < least:
                    return None
                else:
                    most = len(items)
        if least > most:
            return self._no_value(shape.parts)
        if any(shape.all("uniqueItems")) and most > 1:
            return self._unique_items(shape, fixed)
        if not items:
            return EMPTY
        *head, last = items
        left = most if most == ENDLESS else most - len(head)
        rest = separated(last, self._comma, max(least - len(head), 1), left)
        for place, item in reversed(list(enumerate(head, 1))):
            rest = self._lark.rule(
                f"{item} {repeated(f'{self._comma} {rest}', int(place < least), 1)}"
            )
        return repeated(rest, min(least, 1), 1)

    def _unique_items(self, shape: Shape, fixed: int) -> str | None:
        """A grammar can remember only which of a few listed values it has seen."""
        items = self.shapes.of(shape.item(0))
        values = {to_json(v): v for item in items for v in item.scalars or ()}
        if fixed or any(item.scalars is None for item in items) or len(values) > MAX_UNORDERED:
            raise Unenforceable(f"`uniqueItems` needs an `enum` of up to {MAX_UNORDERED} items")
        rules = (self.json([*shape.item(0), {"const": value}]) for value in values.values())
        named = [Member(rule, required=False) for rule in rules if rule]
        counts = shape.counts("Items")
        rule = members_rule(self._lark, named, None, separator=self._comma, counts=counts)
        return rule or self._no_value(shape.parts)

    def _in_quotes(self, terminal: str) -> str:
        return self._lark.terminal(rf'"\"" {terminal} "\""')

    def _bracketed(self, opener: str, inside: str | None, closer: str) -> str | None:
        gap = self._style.inside
        return inside and self._lark.rule(rf"/\{opener}{gap}/ {inside} /{gap}\{closer}/")

    def _no_value(self, all_of: Any) -> Any:
        """Returns None, and notes why in case that leaves the root without a value."""
        known = {name for group in KEYWORDS.values() for name in group}
        used = (key for each in all_of if isinstance(each, dict) for key in each if key in known)
        keywords = ", ".join(f"`{key}`" for key in dict.fromkeys(used))
        self._conflict = Unenforceable(f"no value fits {keywords or 'a `required` property'}")
        self._conflict.path = self._path.copy()

    @contextmanager
    def _naming(self, shape: Shape) -> Iterator[None]:
        """Refuses a shape by its keywords, where they or llguidance's limits call for it."""
        keywords = dict.fromkeys(key for key in shape.keywords if isinstance(key, str))
        for keyword in _UNSUPPORTED:
            values = shape.all(keyword) if keyword in keywords else []
            if any(keyword == "contains" or value not in (True, {}) for value in values):
                raise Unenforceable(f"`{keyword}` is not supported")
        try:
            yield
        except TooComplex:
            named = ", ".join(f"`{key}`" for key in keywords or ["enum"])
            raise Unenforceable(f"it is too complex in {named}") from None

    @contextmanager
    def _at(self, step: str) -> Iterator[None]:
        self._path.append(step)
        try:
            yield
        except Unenforceable as error:
            error.path = error.path or self._path.copy()
            raise
        finally:
            self._path.pop()
