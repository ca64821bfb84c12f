"""The type of a tool's argument, from its JSON schema: only that tells "7" from 7."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from mlx_hyds.chat.messages import from_json

Schema = dict[str, Any]

_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def resolve(reference: Any, root: Any) -> Any:
    """What a `$ref` such as `#/$defs/Name` points at within the root, or None."""
    if not isinstance(reference, str):
        return None
    address, _, pointer = reference.partition("#")
    if pointer and not pointer.startswith("/"):
        return _with_id(f"#{pointer}", root)
    place = _with_id(address, root) if address else root
    for key in unquote(pointer).split("/")[1:]:
        if isinstance(place, list):
            place = {str(i): each for i, each in enumerate(place)}
        key = key.replace("~1", "/").replace("~0", "~")
        place = place.get(key) if isinstance(place, dict) else None
    return place


def _with_id(name: str, root: Any) -> Any:
    """The schema that calls itself so."""
    pending = [root]
    while pending:
        place = pending.pop()
        if isinstance(place, dict):
            ids = place.get("$id"), place.get("id"), f"#{place.get('$anchor')}"
            if name in ids or f"{name}#" in ids:
                return place
            pending += place.values()
        elif isinstance(place, list):
            pending += place
    return None


def branches(schema: Any, root: Any) -> Iterator[Schema]:
    """The schema, and all that it refers to or combines. Malformed parts are passed over."""
    pending, seen = [schema], set()
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending += [resolve(schema.get("$ref"), root), schema.get("then"), schema.get("else")]
            for key in ("anyOf", "oneOf", "allOf"):
                pending += listed(schema.get(key))


def types_of(schema: Any, root: Any) -> set[str]:
    """The types that a schema names. Empty if it names none."""
    types: set[str] = set()
    for branch in branches(schema, root):
        types.update(name for name in listed(branch.get("type")) if isinstance(name, str))
        constants = [branch["const"]] if "const" in branch else listed(branch.get("enum"))
        types.update(*(_TYPES.get(type(constant), ()) for constant in constants))
    return types


def parameter_names(parameters: Any) -> list[str]:
    return [name for each in _under("properties", parameters) for name in each]


def parameter_types(parameters: Any, name: str | None) -> set[str] | None:
    """The types that a tool's schema names for one parameter. None if it does not declare it."""
    schemas = [each[name] for each in _under("properties", parameters) if name in each]
    if not schemas:
        patterns = _under("patternProperties", parameters)
        schemas = _under("additionalProperties", parameters)
        schemas += [schema for each in patterns for schema in each.values()]
    return types_of({"anyOf": schemas}, parameters) if schemas else None


def _under(keyword: str, parameters: Any) -> list[Schema]:
    found = (branch.get(keyword) for branch in branches(parameters, parameters))
    return [each for each in found if isinstance(each, dict)]


def is_required(parameters: Any, name: str) -> bool:
    return any(name in listed(each.get("required")) for each in branches(parameters, parameters))


def surely_string(types: set[str], is_string: bool | None) -> bool:
    """Whether a value is its own text, whatever that turns out to be."""
    if is_string:
        return not types or "string" in types
    return is_string is None and types == {"string"}


def read_value(text: str, types: set[str], is_string: bool | None) -> Any:
    """The value of an argument. Strings are written raw, and the rest as JSON.

    The schema's `types` overrule the tag's `is_string`. Invalid JSON stays text, so that the tool
    can tell the model what is wrong.
    """
    if surely_string(types, is_string):
        return text
    respelled = types and "string" not in types and _PYTHON_WORDS.get(text.strip())
    try:
        value = from_json(respelled or text)
    except ValueError:
        return text
    if isinstance(value, str):  # unless the tag says JSON, the quotes are part of it
        return value if is_string is False else text
    fits = types & _TYPES[type(value)]
    return text if not fits and (is_string or "string" in types) else value


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
