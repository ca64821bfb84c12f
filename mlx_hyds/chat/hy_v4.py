"""Hy4's chat format: the checkpoint's own Jinja template writes it, and this reads the replies."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from mlx_hyds.chat.markup import Call, Markup, Tools, enclosed
from mlx_hyds.chat.messages import (
    Message,
    effort_level,
    from_json,
    function_of,
    normalized,
    to_json,
    with_system,
)

_THINK = re.compile(r"<think(:\w+)?>")
_SCHEMA_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


@dataclass(frozen=True)
class Template:
    """Called like `apply_chat_template`. Translates what the Jinja would reject or ignore."""

    jinja: Callable[..., str]

    def __call__(
        self,
        messages: Iterable[Message],
        *,
        response_format: Any = None,
        enable_thinking: bool | None = True,
        reasoning_effort: str | None = None,
        **options: Any,
    ) -> str:
        turns = normalized(messages)
        for turn in turns:
            if turn["role"] == "developer":
                turn["role"] = "system"
        if response_format:  # the format has no place of its own for this
            turns = with_system(turns)
            request = f"Reply only with JSON in this format: {to_json(response_format)}"
            turns[0]["content"] = "\n\n".join(filter(None, [turns[0]["content"], request]))
        thinking = effort_level(enable_thinking, reasoning_effort) != "none"
        return self.jinja(turns, reasoning_effort="high" if thinking else "no_think", **options)


def markup(vocabulary: Iterable[str]) -> Markup | None:
    """Every tag ends in a suffix, such as `:opensource`, that differs between checkpoints."""
    suffixes = [match[1] or "" for match in map(_THINK.fullmatch, vocabulary) if match]
    if not suffixes:
        return None
    suffix = max(suffixes)  # a bare <think> beside a suffixed one is not the template's
    return Markup(
        *_tags("think", suffix),
        *_tags("tool_calls", suffix),
        parse_calls=partial(_parse_calls, suffix),
        begin_call=lambda name: f"<tool_call{suffix}>{name}",
    )


def _tags(name: str, suffix: str) -> tuple[str, str]:
    return f"<{name}{suffix}>", f"</{name}{suffix}>"


def _parse_calls(suffix: str, text: str, tools: Tools = None) -> list[Call]:
    key_start, key_end = _tags("arg_key", suffix)
    value_start, value_end = _tags("arg_value", suffix)
    functions = {function["name"]: function for function in map(function_of, tools or ())}
    calls = []
    for call in enclosed(text, *_tags("tool_call", suffix)):
        name = call.partition(key_start)[0].strip()
        schemas = (functions.get(name, {}).get("parameters") or {}).get("properties") or {}
        arguments = {}
        for argument in enclosed(call, key_start, value_end):
            key, _, rest = argument.partition(key_end)
            if value_start in rest:
                arguments[key] = _parse_value(rest.partition(value_start)[2], schemas.get(key))
        if len(arguments) < call.count(key_start):
            raise ValueError(f"the call to {name} has an unclosed or repeated argument")
        calls.append({"name": name, "arguments": arguments})
    if not calls:
        raise ValueError("there is no whole tool call")
    return calls


def _parse_value(text: str, schema: Any) -> Any:
    """Strings are written raw and the rest as JSON, so only the schema tells "7" from 7."""
    try:
        value = from_json(text)
    except ValueError:
        return text
    if isinstance(value, str):  # the quotes are part of it
        return text
    allowed = _allowed_types(schema)
    return text if "string" in allowed and not allowed & _SCHEMA_TYPES[type(value)] else value


def _allowed_types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type") or []
    allowed = {named} if isinstance(named, str) else set(named)
    if any(isinstance(choice, str) for choice in [*schema.get("enum", ()), schema.get("const")]):
        allowed.add("string")
    return allowed.union(*map(_allowed_types, [*schema.get("anyOf", ()), *schema.get("oneOf", ())]))
