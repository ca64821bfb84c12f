"""The grammar of a call to one tool, in a model's own markup.

A string is written raw between its tags, and any other value as JSON. Only if a parameter's name
cannot stand in a tag are all the arguments one JSON object, which the parser also reads.
"""

from functools import partial
from typing import Any

from mlx_hyds.chat import schemas
from mlx_hyds.chat.encoding import valid
from mlx_hyds.chat.grammar.keywords import Unenforceable
from mlx_hyds.chat.grammar.lark import EMPTY, Lark, either, quoted
from mlx_hyds.chat.grammar.shapes import Shape
from mlx_hyds.chat.grammar.strings import Strings
from mlx_hyds.chat.grammar.values import ARGUMENT, Spelling, Values
from mlx_hyds.chat.markup import Lexer, Markup
from mlx_hyds.chat.schemas import Schema
from mlx_hyds.errors import InputError

OBJECT = {"type": "object"}
OTHER_NAMES = r'^[^"<\n]{1,256}$'  # that both markups can hold
_GAP = r"[ \t\r\n]*"
# For each type an example, and the raw texts that the parser may take for such a value. An array or
# an object is known by its start, where the lexer has to choose between it and a string.
_LOOKALIKES = {
    "null": ("null", f"^{_GAP}null{_GAP}$"),
    "boolean": ("true", f"^{_GAP}(true|false){_GAP}$"),
    "integer": ("1", rf"^{_GAP}-?(0|[1-9]\d*){_GAP}$"),
    "number": ("1.5", rf"^{_GAP}-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?{_GAP}$"),
    "array": ("[]", rf'^{_GAP}\[[ \t\r\n"\[\]{{tfn\d-]'),
    "object": ("{}", rf'^{_GAP}\{{[ \t\r\n"}}]'),
    "Python's": ("None", r"^[\s\x1c-\x1f\x85]*(True|False|None)[\s\x1c-\x1f\x85]*$"),
}


class CallGrammar:
    """Adds the rules for calls in one markup to a `Lark`."""

    def __init__(self, lark: Lark, markup: Markup) -> None:
        self._lark, self._markup, self._raw = lark, markup, Strings(lark, in_json=False)
        self._tags_tell_types = "{string}" in markup.parameter_tags[0]

    def call(self, function: dict[str, Any]) -> str:
        """The expression for one call to this function.

        A strict tool's schema is enforced whole, or refused. For any other tool, a parameter whose
        schema cannot be enforced takes any value.
        """
        name, schema = function["name"], function.get("parameters") or {"properties": {}}
        opener, closer = self._markup.call_tags
        opener, gap = opener.format(name=name), self._markup.between_tags
        if not self._reads_back(opener + gap + closer, name) or not isinstance(schema, dict):
            raise InputError(f"the tool {name!r:.80} needs a simpler name, or a schema")
        try:
            body = self._arguments(schema, schema)
        except Unenforceable as error:
            if function.get("strict") is True:
                raise InputError(f"the schema of {name} cannot be compiled: {error}") from None
            body = self._arguments(self._loosened(schema), schema)
        return f"{self._lark.literal(opener + gap)} {body} {self._lark.literal(closer + gap)}"

    def _arguments(self, schema: Schema, root: Schema) -> str:
        values = Values(self._lark, root, ARGUMENT)

        def build() -> str | None:
            shapes = values.alternatives([schema, OBJECT])
            return either(self._body(shape, values, root) for shape in shapes)

        return values.settled(build)

    def _loosened(self, root: Schema) -> Schema:
        """The root's own parameters, each with its schema if that can be enforced."""
        properties = root.get("properties")
        if not isinstance(properties, dict):
            return {}
        kept = {}
        for name, schema in properties.items():
            try:
                self._arguments({"properties": {name: schema}, "required": [name]}, root)
                kept[name] = schema
            except Unenforceable:
                kept[name] = True
        required = [name for name in kept if name in schemas.listed(root.get("required"))]
        is_open = bool(root.get("additionalProperties") or root.get("patternProperties"))
        return {"properties": kept, "required": required, "additionalProperties": is_open}

    def _body(self, shape: Shape, values: Values, root: Schema) -> str | None:
        tag, gap = self._markup.parameter_tags[0], self._markup.between_tags
        listed = shape.names("properties") + shape.names("required")
        if not all(self._reads_back(tag.format(name=name, string=""), name) for name in listed):
            whole = values.json_of(shape)
            return whole and f"{whole} {quoted(gap)}"
        # A tool that lists its parameters gets no others, unless it speaks of them.
        speaks = {"additionalProperties", "patternProperties", "propertyNames", "minProperties"}
        others = None
        if speaks.intersection(shape.keywords) or not shape.all("properties"):
            declared = self._raw.words([*schemas.parameter_names(root), "arguments"])
            others = self._raw.common([self._raw.matching(OTHER_NAMES)], [declared])
        spelling = Spelling(self._raw, partial(self._parameter, values, root), EMPTY, others)
        tags = values.members(shape, spelling)
        if tags and gap and not shape.names("required") and shape.counts("Properties")[0] == 0:
            return f"{tags} | {quoted(gap)}"  # DSML writes an empty line for no parameters
        return tags

    def _parameter(
        self, values: Values, root: Schema, name: str | None, names: str, all_of: list[Any]
    ) -> str | None:
        """One parameter with its tags, in the ways that the parser reads as a fitting value."""
        lark, (opener, closer) = self._lark, self._markup.parameter_tags
        closer += self._markup.between_tags
        types = schemas.parameter_types(root, name) or set()
        shapes = values.alternatives(all_of)
        as_raw, as_json = (True, False) if self._tags_tell_types else (None, None)

        def tag(string: str) -> str:
            before, after = opener.replace("{string}", string).split("{name}")
            return lark.between(before, names, after)

        def is_read_as_json(type_: str, is_string: bool | None) -> bool:
            return not isinstance(schemas.read_value(_LOOKALIKES[type_][0], types, is_string), str)

        # Raw text may look like another value only where any string and any such value fit.
        free = {_type_of(shape) for shape in shapes if not shape.keywords}
        free |= {"integer"} if "number" in free else set()
        free |= {"Python's"} if {"boolean", "null"} <= free else set()
        lookalikes = [
            self._raw.matching(pattern)
            for type_, (_, pattern) in _LOOKALIKES.items()
            if not {"string", type_} <= free and is_read_as_json(type_, as_raw)
        ]
        text = either(
            self._raw.common([values.string(shape, self._raw)], lookalikes)
            for shape in shapes
            if shape.kind == "string"
        )
        value = either(
            values.json_of(shape)
            for shape in shapes
            if shape.kind != "string" and is_read_as_json(_type_of(shape), as_json)
        )
        raw = text and f"{tag('true')} {lark.text_before(closer, text)}"
        return either([raw, value and f"{tag('false')} {value} {lark.literal(closer)}"])

    def _reads_back(self, tag: str, name: str) -> bool:
        """Whether the parser would find `name` in a tag that was written with it."""
        lexemes = Lexer(self._markup, calls=True).feed(valid(tag), last=True)
        spells_token = any(token in name for token in self._markup.call_tokens)
        return lexemes[0].name == valid(name) and not spells_token


def _type_of(shape: Shape) -> str:
    return "integer" if shape.integer else shape.kind
