"""The keywords of JSON Schema that constrain a value, and the schemas that say their opposite."""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import pairwise
from math import isfinite
from typing import Any

from mlx_hyds.chat.grammar.string_formats import FORMATS
from mlx_hyds.chat.schemas import Schema, listed

KINDS = ("string", "number", "boolean", "null", "array", "object")  # an integer is a number
_TYPES: tuple[type, ...] = (str, float, bool, type(None), list, dict)
_KIND_OF = dict(zip(_TYPES, KINDS, strict=True))


class Own(Enum):
    """Keywords of the schemas that we derive. No user's schema can spell them."""

    SCALARS = auto()  # an `enum` without arrays and objects
    NOT_WORDS = auto()
    NOT_PATTERN = auto()


class Unenforceable(Exception):
    """Says which keyword no grammar can follow. Its `path` leads there from the root."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.path: list[str] = []

    def __str__(self) -> str:
        return f"{self.args[0]}, at {'.'.join(self.path)!r:.120}" if self.path else self.args[0]


_SCHEMA, _NUMBER = (dict, bool), (int, float)
# By the kind of value that each constrains, with the types that its own value may have.
KEYWORDS: dict[str, dict[str, tuple[type, ...]]] = {
    "string": {"minLength": (int,), "maxLength": (int,), "pattern": (str,), "format": (str,)},
    "number": {
        **dict.fromkeys(("minimum", "maximum", "multipleOf"), _NUMBER),
        **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (*_NUMBER, bool)),
    },
    "array": {
        **dict.fromkeys(("additionalItems", "contains", "unevaluatedItems"), _SCHEMA),
        **dict.fromkeys(("minItems", "maxItems"), (int,)),
        "items": (*_SCHEMA, list),
        "prefixItems": (list,),
        "uniqueItems": (bool,),
    },
    "object": {
        **dict.fromkeys(("properties", "patternProperties"), (dict,)),
        **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), (dict,)),
        **dict.fromkeys(("additionalProperties", "unevaluatedProperties"), _SCHEMA),
        **dict.fromkeys(("minProperties", "maxProperties"), (int,)),
        "propertyNames": _SCHEMA,
        "required": (list,),
    },
    "any": {
        **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum"), (list,)),
        **dict.fromkeys(("not", "if", "then", "else"), _SCHEMA),
        "type": (str, list),
        "$ref": (str,),
        "const": (int, *_TYPES),
    },
}
_VALUE_TYPES = {name: types for group in KEYWORDS.values() for name, types in group.items()}
_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in _OPPOSITE_BOUNDS.items()}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}


def kind_of(value: Any) -> str:
    return _KIND_OF.get(type(value), "number")


def constraints(schema: Any) -> Schema:
    """A schema's own keywords, checked and in today's spelling, without its annotations."""
    if not isinstance(schema, dict):
        raise Unenforceable(f"{schema!r:.80} is no schema")
    if dynamic := schema.keys() & {"$dynamicRef", "$recursiveRef"}:
        raise Unenforceable(f"`{min(dynamic)}` is not supported")
    kept = {k: v for k, v in schema.items() if k in _VALUE_TYPES or isinstance(k, Own)}
    for name, value in kept.items():
        if _VALUE_TYPES.get(name) == (int,) and isinstance(value, float) and value.is_integer():
            kept[name] = int(value)
        elif name in _VALUE_TYPES and not _is_valid(name, value):
            raise Unenforceable(f"`{name}` cannot be {value!r:.80}")
    for bound in ("minimum", "maximum"):  # draft 4
        exclusive = f"exclusive{bound.title()}"
        if isinstance(kept.get(exclusive), bool) and kept.pop(exclusive) and bound in kept:
            kept[exclusive] = kept.pop(bound)
    if isinstance(kept.get("items"), list):  # draft 7
        kept["prefixItems"], kept["items"] = kept["items"], kept.get("additionalItems", True)
    if "const" in kept:
        kept["allOf"] = [*kept.get("allOf", ()), {"enum": [kept.pop("const")]}]
    if kept.get("format") in FORMATS:
        kept["allOf"] = [*kept.get("allOf", ()), {"pattern": FORMATS[kept["format"]]}]
    return {
        name: value for name, value in kept.items() if name not in ("format", "additionalItems")
    }


def _is_valid(name: str, value: Any) -> bool:
    if type(value) not in _VALUE_TYPES[name] or (type(value) is float and not isfinite(value)):
        return False
    match name:
        case "type":
            return all(each in (*KINDS, "integer") for each in listed(value))
        case "required":
            return all(isinstance(each, str) for each in value)
        case "multipleOf":
            return value > 0
    return name[3:] not in _COUNTED or value >= 0


def exactly(value: list[Any] | dict[str, Any]) -> Schema:
    """The schema of one array or object."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "items": False}
    properties = {name: {"const": each} for name, each in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def violations(schema: Schema) -> Iterator[Any]:
    """Schemas whose values all break these `constraints`, `$ref` aside.

    Not every such value is among them: a keyword whose opposite has no schema yields nothing.
    """
    for name, value in schema.items():
        match name:
            case "type":
                kinds = {"number" if each == "integer" else each for each in listed(value)}
                yield {"type": [kind for kind in KINDS if kind not in kinds]}
            case "enum":
                yield from _other_values(value)
            case "not":
                yield value
            case "allOf":
                yield from ({"not": each} for each in value)
            case "anyOf" | "oneOf":
                yield {"allOf": [{"not": each} for each in value]}
            case "pattern":
                yield {"type": "string", Own.NOT_PATTERN: value}
            case "required":
                yield from ({"type": "object", "properties": {key: False}} for key in value)
            case "properties":
                for key, each in value.items():
                    yield {"type": "object", "required": [key], "properties": {key: {"not": each}}}
            case "prefixItems" | "items":
                prefix = schema.get("prefixItems", [])
                for i, each in enumerate(prefix) if name != "items" else [(len(prefix), value)]:
                    items = [True] * i + [{"not": each}]
                    yield {"type": "array", "prefixItems": items, "minItems": i + 1}
            case _ if name in _OPPOSITE_BOUNDS:
                yield {"type": "number", _OPPOSITE_BOUNDS[name]: value}
            case str() if name[3:] in _COUNTED:
                opposite, count = ("max", value - 1) if name[:3] == "min" else ("min", value + 1)
                yield count >= 0 and {"type": _COUNTED[name[3:]], opposite + name[3:]: count}


def _other_values(values: list[Any]) -> Iterator[dict[Any, Any]]:
    by_kind = {kind: [each for each in values if kind_of(each) == kind] for kind in KINDS}
    yield {"type": [kind for kind in KINDS if not by_kind[kind]]}
    if by_kind["string"]:
        yield {"type": "string", Own.NOT_WORDS: by_kind["string"]}
    if len(set(by_kind["boolean"])) == 1:
        yield {"const": not by_kind["boolean"][0]}
    if by_kind["number"]:
        for low, high in pairwise([None, *sorted(by_kind["number"]), None]):
            bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
            yield {"type": "number"} | {k: v for k, v in bounds.items() if v is not None}
