"""Checks a user's values against types with pydantic, and words the first fault."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic_core import ErrorDetails

from mlx_hyds.errors import InputError

T = TypeVar("T")

no_other_keys = with_config(ConfigDict(extra="forbid"))  # a decorator for such a dataclass

# By pydantic's type of error, where its own words are Python's and not a file's.
_EXPECTED = {
    "bool_type": "true or false",
    "dataclass_type": "a table",
    "float_type": "a number",
    "int_type": "a whole number",
    "string_type": "text",
    "tuple_type": "a list",
}


def validated(kind: type[T], table: Any) -> T:
    """`table` as a `kind`, or an `InputError` such as "rule 2: layers must be a list, not 3"."""
    try:
        return _adapter(kind).validate_python(table)  # type: ignore[arg-type]
    except ValidationError as error:
        raise InputError(_in_words(error.errors()[0], kind)) from None


def check(name: str, kind: Any, value: Any) -> None:
    """Raises an `InputError` that names the value, unless it is a `kind` as it stands."""
    try:
        _adapter(kind).validate_python(value, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        first["loc"] = (name, *first["loc"])
        raise InputError(_in_words(first, kind)) from None


def check_fields(instance: Any) -> None:
    """Checks the `Annotated` fields of a dataclass, for its `__post_init__`."""
    for field in dataclasses.fields(instance):
        if get_origin(field.type) is Annotated:
            check(field.name, field.type, getattr(instance, field.name))


_adapter = functools.cache(TypeAdapter)


def _in_words(error: ErrorDetails, kind: Any) -> str:
    steps, places = error["loc"], [""]
    for step in steps:  # keys, and places in lists, which people count from 1
        places.append(f"{places.pop()} {step + 1}" if isinstance(step, int) else step)
    *outer, key = places
    match error["type"]:
        case "value_error":
            outer, fault = places, str(error["ctx"]["error"])
        case "missing":
            fault = f"{key} is missing"
        case "unexpected_keyword_argument":
            for step in steps[:-1]:
                kind = get_args(kind)[0] if isinstance(step, int) else get_type_hints(kind)[step]
            fault = f"a key must be {one_of(get_type_hints(kind))}, not {key!r}"
        case other:
            if steps and isinstance(steps[-1], int):
                key = f"each of {steps[-2]}"
            expected = _EXPECTED.get(other) or error["msg"].rpartition(" should be ")[2]
            if isinstance(bound := next(iter(error.get("ctx", {}).values()), None), float):
                expected = f"{expected.rpartition(' ')[0]} {bound:g}"  # pydantic spells 1e30 out
            fault = f"{key} must be {expected}, not {error['input']!r}"
    return ": ".join(filter(None, [*outer, fault]))


def one_of(choices: Iterable) -> str:
    """Such as "2, 3 or 4"."""
    return " or ".join(", ".join(map(str, choices)).rsplit(", ", 1))
