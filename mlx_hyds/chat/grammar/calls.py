"""The grammar of a call to one tool, in a model's own markup.

A string is written raw between its tags, so its schema has to become a pattern. Where that cannot
be done, DSML takes the string as JSON. Failing that too, all the arguments are one JSON object in
the body of the call, which the parser also reads.
"""

from collections.abc import Iterator
from typing import Any

from mlx_hyds.chat import schemas
from mlx_hyds.chat.encoding import valid
from mlx_hyds.chat.grammar.lark import ANY_TEXT, Lark, quoted
from mlx_hyds.chat.markup import Lexer, Markup
from mlx_hyds.chat.schemas import Schema
from mlx_hyds.errors import InputError

MAX_PARAMETERS = 64  # the bits of a rule's parameter
MAX_UNION_DEPTH, MAX_ALTERNATIVES = 4, 64
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


class Inexpressible(Exception):
    """The tags cannot hold exactly what the schema allows."""


class CallGrammar:
    """Adds the rules for calls in one markup to a `Lark`."""

    def __init__(self, lark: Lark, markup: Markup) -> None:
        self._lark, self._markup = lark, markup
        self._tags_tell_types = "{string}" in markup.parameter_tags[0]

    def call(self, function: dict[str, Any]) -> str:
        """The expression for one call to this function.

        A strict tool's schema is enforced whole, or refused. For any other tool, a parameter whose
        schema cannot be enforced takes any value.
        """
        name, strict = function["name"], function.get("strict") is True
        schema = function.get("parameters") or {}
        opener, closer = self._markup.call_tags
        opener, gap = opener.format(name=name), self._markup.between_tags
        if not self._reads_back(opener + gap + closer, name) or not isinstance(schema, dict):
            raise InputError(f"the tool {name!r:.80} needs a simpler name, or a schema")
        try:
            body = self._parameters(schema, strict)
        except Inexpressible:
            body = self._lark.json(schema | {"type": "object"})
            if error := self._lark.error(body):
                if strict:
                    raise InputError(
                        f"the schema of {name} cannot be compiled: {error:.300}"
                    ) from None
                body = self._lark.json({"type": "object"})
            closer = gap + closer
        return f"{self._lark.literal(opener + gap)} {body} {self._lark.literal(closer + gap)}"

    def _parameters(self, root: Schema, strict: bool) -> str:
        """The expression for the parameters as tags, in any order. Raises `Inexpressible`."""
        properties, required = root.get("properties", {}), root.get("required", [])
        fits_tags = (
            isinstance(properties, dict)
            and isinstance(required, list)
            and len(properties) <= MAX_PARAMETERS
            and all(isinstance(name, str) and name in properties for name in required)
            and _constraints(root).keys() <= _OF_OBJECTS
            and (properties or not root.get("additionalProperties"))
        )
        if not fits_tags:
            raise Inexpressible
        if not properties:  # DSML writes an empty line
            gap = self._markup.between_tags
            return f"{quoted(gap)}?" if gap else ""
        rules = {name: self._parameter(name, root, strict) for name in properties}
        return self._lark.each_once(
            [rule for name, rule in rules.items() if name in required],
            [rule for name, rule in rules.items() if name not in required],
        )

    def _parameter(self, name: str, root: Schema, strict: bool) -> str:
        if not self._reads_back(self._markup.parameter_tags[0].format(name=name, string=""), name):
            raise Inexpressible
        types = schemas.parameter_types(root, name) or set()
        try:
            branches = _alternatives(root["properties"][name], root, MAX_UNION_DEPTH)
            rule = " | ".join(w for each in branches for w in self._ways(name, each, root, types))
            if not rule or self._lark.error(rule):
                raise Inexpressible
        except Inexpressible:
            if strict:
                raise
            return " | ".join(self._ways(name, {}, root, types))
        return rule

    def _ways(self, name: str, schema: Schema, root: Schema, types: set[str]) -> Iterator[str]:
        """The ways to write a parameter whose value fits one alternative of its schema."""
        opener, closer = self._markup.parameter_tags
        closer += self._markup.between_tags
        lark, is_string = self._lark, self._tags_tell_types or None

        def raw(pattern: str) -> str:
            tag = lark.literal(opener.format(name=name, string="true"))
            return f"{tag} {lark.text_before(closer, pattern)}"

        def as_json() -> str:
            tag = lark.literal(opener.format(name=name, string="false"))
            return f"{tag} {lark.json(_standing_alone(schema, root))} {lark.literal(closer)}"

        match schema:
            case {} if not schema:
                yield from [raw(ANY_TEXT), as_json()] if is_string else [raw(ANY_TEXT)]
            case {"type": "string", "enum": [*words], **rest} if not rest and all(
                isinstance(word, str) and schemas.read_value(word, types, is_string) == word
                for word in words
            ):
                yield raw(f"({' | '.join(map(quoted, words))})")
            case {"type": "string", **rest} if rest.keys() <= {"minLength", "maxLength"} and (
                is_string or types <= {"string", "null"}
            ):
                least, most = rest.get("minLength", 0), rest.get("maxLength")
                if type(least) is not int or type(most) not in (int, type(None)):
                    raise Inexpressible
                yield raw(
                    f"/(?s:.{{{least},{'' if most is None else most}}})/" if rest else ANY_TEXT
                )
            case _ if is_string or schema.get("type", "string") != "string":
                yield as_json()
            case _:
                raise Inexpressible

    def _reads_back(self, tag: str, name: str) -> bool:
        """Whether the parser would find `name` in a tag that was written with it."""
        lexemes = Lexer(self._markup, calls=True).feed(valid(tag), last=True)
        spells_token = any(token in name for token in self._markup.call_tokens)
        return lexemes[0].name == valid(name) and not spells_token


def _constraints(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS}


def _alternatives(schema: Any, root: Schema, depth: int) -> list[Schema]:
    """Splits a union into schemas of one type each, following up to `depth` levels."""
    if not isinstance(schema, dict):
        if schema is not True:
            raise Inexpressible
        return [{}]
    schema = _constraints(schema)
    match schema:
        case _ if depth == 0:
            return [schema]
        case {"$ref": reference, **rest} if not rest:
            parts = [schemas.resolve(reference, root)]
        case {"anyOf": [*parts], **rest} if not rest:
            pass
        case {"const": constant, **rest} if "enum" not in rest:
            return _alternatives(rest | {"enum": [constant]}, root, depth)
        case {"enum": [*values], **rest} if rest.keys() <= {"type"}:
            named = schemas.types_of(rest, root)
            by_type: dict[str, list[Any]] = {}
            for value in values:
                kinds = schemas.types_of({"const": value}, root)
                if kinds and (kinds & named or not named):
                    by_type.setdefault(max(kinds), []).append(value)
            return [{"type": kind, "enum": each} for kind, each in by_type.items()]
        case {"type": [*kinds]}:
            return [schema | {"type": kind} for kind in kinds]
        case _:
            return [schema]
    union = [each for part in parts for each in _alternatives(part, root, depth - 1)]
    if len(union) > MAX_ALTERNATIVES:
        raise Inexpressible
    return union


def _standing_alone(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, with a copy of `root` for its `$ref`s."""
    referring = False

    def moved(value: Any) -> Any:
        nonlocal referring
        if isinstance(value, list):
            return list(map(moved, value))
        if not isinstance(value, dict):
            return value
        copy = {key: moved(each) for key, each in value.items()}
        if isinstance(reference := copy.get("$ref"), str) and reference.startswith("#"):
            copy["$ref"], referring = f"#/$defs/root{reference[1:]}", True
        return copy

    part = moved(schema)
    return part | {"$defs": {"root": moved(root)}} if referring else part
