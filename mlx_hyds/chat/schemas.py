"""The type of a tool's argument, from its JSON schema: only that tells "7" from 7."""

from collections.abc import Iterator
from typing import Any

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
    """What a `$ref` such as `#/$defs/Name` points at, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for key in reference.split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, dict) else None
    return root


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
                pending += _listed(schema.get(key))


def types_of(schema: Any, root: Any) -> set[str]:
    """The types that a schema names. Empty if it names none."""
    types: set[str] = set()
    for branch in branches(schema, root):
        types.update(name for name in _listed(branch.get("type")) if isinstance(name, str))
        constants = [branch["const"]] if "const" in branch else _listed(branch.get("enum"))
        types.update(*(_TYPES.get(type(constant), ()) for constant in constants))
    return types


def parameter_types(parameters: Any, name: str) -> set[str] | None:
    """The types that a tool's schema names for one parameter. None if it does not declare it."""
    everywhere = list(branches(parameters, parameters))
    listed = [branch.get("properties") for branch in everywhere]
    schemas = [each[name] for each in listed if isinstance(each, dict) and name in each]
    others = [branch.get("additionalProperties") for branch in everywhere]
    schemas = schemas or [other for other in others if isinstance(other, dict)]
    return types_of({"anyOf": schemas}, parameters) if schemas else None


def is_required(parameters: Any, name: str) -> bool:
    return any(name in _listed(each.get("required")) for each in branches(parameters, parameters))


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


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
