"""Pydantic classes in the place of JSON schemas."""

from typing import Any, get_origin

from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from mlx_hyds.chat.markup import Tools
from mlx_hyds.errors import InputError

# By pydantic's type. JSON's keys are strings, so its own schema lets any text be one.
_KEYS = {"int": r"^-?\d+$", "float": r"^-?\d+(\.\d+)?$", "bool": "^(true|false)$"}


class _AsPydanticReads(GenerateJsonSchema):
    """Schemas that a grammar can enforce, and whose values the class takes."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """A number. Pydantic's own schema allows any string too."""
        return super().decimal_schema(schema)["anyOf"][0]

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        pattern = _KEYS.get(schema.get("keys_schema", {}).get("type"))
        keys = {"propertyNames": {"pattern": pattern}} if pattern else {}
        return super().dict_schema(schema) | keys

    def set_schema(self, schema: Any) -> dict[str, Any]:
        """A grammar cannot keep items unique, and pydantic drops the repeats as it reads a set."""
        return self.list_schema(schema)

    def frozenset_schema(self, schema: Any) -> dict[str, Any]:
        return self.list_schema(schema)


def as_schema(schema: Any) -> Any:
    """The JSON schema of a class, or of a type such as `list[Class]`. Anything else is kept."""
    if not (isinstance(schema, type) or get_origin(schema)):
        return schema
    try:
        return TypeAdapter(schema).json_schema(schema_generator=_AsPydanticReads)
    except PydanticUserError as error:
        name = getattr(schema, "__name__", schema)  # a union has none
        raise InputError(f"{name} has no JSON schema: {error.message:.300}") from None


def with_schemas(tools: Tools) -> Tools:
    """The tools, with a schema wherever a class stood for the `parameters`."""
    return tools and [_with_schema(tool) for tool in tools]


def _with_schema(tool: Any) -> Any:
    match tool:
        case {"function": function}:
            return tool | {"function": _with_schema(function)}
        case {"parameters": parameters}:
            return tool | {"parameters": as_schema(parameters)}
    return tool
