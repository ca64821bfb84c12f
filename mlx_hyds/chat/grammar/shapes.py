"""Unfolds a schema's references and logic into shapes: its alternatives, of one kind each."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from operator import ge, gt, le, lt
from typing import Any, NamedTuple

from mlx_hyds.chat import schemas
from mlx_hyds.chat.grammar.keywords import (
    KEYWORDS,
    KINDS,
    Own,
    Unenforceable,
    constraints,
    exactly,
    kind_of,
    violations,
)
from mlx_hyds.chat.grammar.lark import ENDLESS
from mlx_hyds.chat.grammar.strings import Strings
from mlx_hyds.chat.schemas import Schema, listed

MAX_COMBINATIONS = 256  # of the alternatives of unions that hold at once
MAX_STEPS = 200_000  # for one schema
TAG_DEPTH = 3  # how far down two objects are searched for what tells them apart

_NUMBER_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": ge,
    "maximum": le,
    "exclusiveMinimum": gt,
    "exclusiveMaximum": lt,
    "multipleOf": lambda value, step: Fraction(str(value)) % Fraction(str(step)) == 0,
}


class Shape(NamedTuple):
    """The values of one of the `KINDS` that fit all of `parts`, whose logic is already unfolded."""

    kind: str
    parts: tuple[Schema, ...] = ()

    def all(self, keyword: Any) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def names(self, keyword: str) -> list[str]:
        """Those under `properties`, `patternProperties` or `required`."""
        return list(dict.fromkeys(name for names in self.all(keyword) for name in names))

    def counts(self, of: str) -> tuple[int, int]:
        """The least and the most `Length`, `Items` or `Properties`."""
        return max([0, *self.all(f"min{of}")]), min([ENDLESS, *self.all(f"max{of}")])

    @property
    def keywords(self) -> list[Any]:
        """Those that narrow its kind."""
        own = KEYWORDS.get(self.kind, {})
        return [key for part in self.parts for key in part if key in own or isinstance(key, Own)]

    @property
    def integer(self) -> bool:
        return self.kind == "number" and not all("number" in listed(t) for t in self.all("type"))

    @property
    def scalars(self) -> list[Any] | None:
        """Its values, if it lists them. Strings are still to be checked against the rest."""
        lists = [[v for v in each if kind_of(v) == self.kind] for each in self.all(Own.SCALARS)]
        if self.kind in ("boolean", "null"):
            lists.append([None] if self.kind == "null" else [True, False])
        if not lists:
            return None
        common = set(lists[0]).intersection(*lists[1:])
        values = [each for each in lists[0] if each in common]
        if self.kind != "number":
            return values
        values = [int(v) if v % 1 == 0 else v for v in values if v % 1 == 0 or not self.integer]
        tests = [(test, limit) for key, test in _NUMBER_TESTS.items() for limit in self.all(key)]
        return [each for each in values if all(test(each, limit) for test, limit in tests)]

    def item(self, place: int) -> list[Any]:
        """The schemas of an array's item."""
        return [
            prefix[place]
            if place < len(prefix := p.get("prefixItems", ()))
            else p.get("items", True)
            for p in self.parts
        ]

    def member(self, name: str | None, patterns: Sequence[str]) -> list[Any]:
        """The schemas of an object's member, whose name matches those `patternProperties`."""
        found = []
        for part in self.parts:
            own = [
                each for key, each in part.get("patternProperties", {}).items() if key in patterns
            ]
            own += [part["properties"][name]] if name in part.get("properties", ()) else []
            found += own or [part.get("additionalProperties", True)]
        return found


class Shapes:
    """The shapes of the schemas within one root.

    A shape holds only values that fit. Under `not`, `oneOf` and `if`, some that fit may be in none.
    """

    def __init__(self, root: Schema, strings: Strings) -> None:
        self._root, self._strings = root, strings
        self._known: dict[tuple[str, bool], list[Shape]] = {}
        self._steps = 0

    def of(self, all_of: Sequence[Any], *, loosely: bool = False) -> list[Shape]:
        """The shapes of the values that fit all these schemas.

        `loosely`, they hold every value that fits and perhaps more, which can prove that none does.
        """
        shapes = [Shape(kind) for kind in KINDS]
        for schema in all_of:
            key = repr(schema), loosely
            if key not in self._known:
                self._known[key] = self._unfolded(schema, loosely)
            shapes = self._both(shapes, self._known[key], "allOf")
        return shapes

    def member(self, shape: Shape, name: str) -> list[Any]:
        strings, patterns = self._strings, shape.names("patternProperties")
        return shape.member(name, [p for p in patterns if strings.holds(strings.matching(p), name)])

    def _unfolded(self, schema: Any, loosely: bool) -> list[Shape]:
        if isinstance(schema, bool):
            return self.of([]) if schema else []
        own = constraints(schema)
        if (
            schema is not self._root
            and "$id" in schema
            and schema.keys() & {"$defs", "definitions"}
        ):
            raise Unenforceable("an inner `$id` with definitions of its own is not supported")
        types = listed(own.get("type", list(KINDS)))
        kinds = [k for k in KINDS if k in types or (k == "number" and "integer" in types)]
        shapes = [Shape(kind, (own,) if own else ()) for kind in kinds]
        for keyword, options in self._unions(own, loosely):
            union = [shape for option in options for shape in self.of([option], loosely=loosely)]
            shapes = self._both(shapes, union, keyword)
        return shapes

    def _unions(self, schema: Schema, loosely: bool) -> Iterator[tuple[str, list[Any]]]:
        """For each logical keyword, the schemas of which a value must fit one."""
        for keyword, value in schema.items():
            match keyword:
                case "$ref":
                    yield keyword, [self._target(value)]
                case "allOf":
                    yield from ((keyword, [each]) for each in value)
                case "enum":
                    nested = [each for each in value if isinstance(each, list | dict)]
                    scalars = [each for each in value if not isinstance(each, list | dict)]
                    kinds = sorted({kind_of(each) for each in scalars})
                    yield keyword, [{"type": kinds, Own.SCALARS: scalars}, *map(exactly, nested)]
                case "anyOf":
                    yield keyword, value
                case "oneOf":
                    yield keyword, value if loosely else self._exclusive(value, schema)
                case _ if loosely:
                    pass
                case "not":
                    yield keyword, self._violations(value)
                case "if":
                    then, otherwise = schema.get("then", True), schema.get("else", True)
                    yield keyword, [{"allOf": [value, then]}, {"allOf": [otherwise], "not": value}]
                case "dependencies" | "dependentRequired" | "dependentSchemas":
                    for name, then in value.items():
                        then = {"required": then} if isinstance(then, list) else then
                        present = {"type": "object", "required": [name], "allOf": [then]}
                        yield keyword, [{"properties": {name: False}}, present]

    def _both(self, first: list[Shape], second: list[Shape], keyword: str) -> list[Shape]:
        shapes = []
        for kind in KINDS:
            ones, others = ([s.parts for s in each if s.kind == kind] for each in (first, second))
            pairs = len(ones) * len(others)
            self._steps += pairs
            if pairs > max(MAX_COMBINATIONS, len(ones), len(others)) or self._steps > MAX_STEPS:
                raise Unenforceable(f"`{keyword}` makes too many combinations")
            merged = (
                one + tuple(p for p in other if p not in one) for one in ones for other in others
            )
            shapes += [Shape(kind, parts) for parts in merged]
        return [shape for shape in shapes if not _contradicts_itself(shape)]

    def _target(self, reference: str) -> Any:
        target = schemas.resolve(reference, self._root)
        if target is None:
            raise Unenforceable(f"`$ref` {reference!r:.80} points at nothing within the schema")
        return target

    def _violations(self, schema: Any) -> list[Any]:
        if isinstance(schema, bool):
            return [not schema]
        own = constraints(schema)
        return [*violations(own), *([{"not": self._target(own["$ref"])}] if "$ref" in own else [])]

    def _exclusive(self, options: list[Any], schema: Schema) -> list[Any]:
        """The options of a `oneOf`, each narrowed so that none of its values fits another."""
        siblings = {key: value for key, value in schema.items() if key != "oneOf"}
        loose = [self.of([siblings, option], loosely=True) for option in options]
        narrowed = []
        for i, (option, shapes) in enumerate(zip(options, loose, strict=True)):
            overlapping = [
                j for j, other in enumerate(loose) if j != i and self._overlap(shapes, other)
            ]
            all_of = [option]
            # A tag that has a default is not `required`, but only the tag picks the option.
            for tag in self._tags(shapes) if overlapping else ():
                tagged = self._both(shapes, self.of([{"required": [tag]}]), "oneOf")
                left = [j for j in overlapping if self._overlap(tagged, loose[j])]
                all_of += [{"required": [tag]}] if left != overlapping else []
                overlapping = left
            all_of += [self._outside(options[j], shapes) for j in overlapping]
            narrowed.append({"allOf": all_of})
        return narrowed

    def _tags(self, shapes: list[Shape]) -> Iterator[str]:
        """The properties that can have only listed strings or numbers."""
        for shape in shapes:
            for name in shape.names("properties") if shape.kind == "object" else ():
                values = self.of(self.member(shape, name), loosely=True)
                if values and all(value.all(Own.SCALARS) for value in values):
                    yield name

    def _outside(self, schema: Any, among: list[Shape]) -> Schema:
        """`not` the schema, also by having a property of `among` that the schema forbids."""
        objects = [shape for shape in self.of([schema], loosely=True) if shape.kind == "object"]
        names = dict.fromkeys(name for shape in among for name in shape.names("properties"))
        foreign = [
            {"type": "object", "required": [name]}
            for name in names
            if objects and all(False in self.member(shape, name) for shape in objects)
        ]
        return {"anyOf": [{"not": schema}, *foreign]}

    def _overlap(self, first: list[Shape], second: list[Shape], depth: int = TAG_DEPTH) -> bool:
        """False if it is sure that no value is in both."""
        pairs = ((one, other) for one in first for other in second if one.kind == other.kind)
        return any(self._may_hold(Shape(a.kind, a.parts + b.parts), depth) for a, b in pairs)

    def _may_hold(self, shape: Shape, depth: int) -> bool:
        if shape.kind != "object" or depth == 0:
            return shape.scalars != []
        members = (self.of(self.member(shape, n), loosely=True) for n in shape.names("required"))
        return all(any(self._may_hold(each, depth - 1) for each in shapes) for shapes in members)


def _contradicts_itself(shape: Shape) -> bool:
    """Finds the commonest empty shapes early, before they multiply."""
    if shape.kind != "object" or len(shape.parts) < 2:
        return False
    for name in shape.names("required"):
        member = [each[name] for each in shape.all("properties") if name in each]
        if False in member or any({"not": each} in member for each in member):
            return True
    return False
