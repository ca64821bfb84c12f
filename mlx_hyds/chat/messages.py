"""Brings the many ways that clients spell a conversation to one."""

import json
from collections.abc import Iterable
from typing import Any

from mlx_hyds.errors import InputError

Message = dict[str, Any]

# OpenAI's names, Hy4's and DeepSeek's, as the nearest of DeepSeek's three levels.
EFFORTS = {
    "none": "none",
    "no_think": "none",
    "minimal": "low",
    "low": "low",
    "medium": "low",
    "high": "high",
    "xhigh": "max",
    "max": "max",
}


def effort_level(enable_thinking: bool | None, reasoning_effort: str | None) -> str | None:
    """`none`, `low`, `high` or `max`; None for the checkpoint's default, which is to think."""
    if reasoning_effort not in (None, *EFFORTS):
        names = ", ".join(EFFORTS)
        raise InputError(f"the reasoning effort must be one of {names}, not {reasoning_effort!r}")
    if enable_thinking not in (None, True, False):
        raise InputError(f"enable_thinking must be true or false, not {enable_thinking!r}")
    if enable_thinking is not None and not enable_thinking:
        return "none"
    return EFFORTS[reasoning_effort] if reasoning_effort else None


def normalized(messages: Iterable[Message]) -> list[Message]:
    """Copies with text for `content` and `reasoning_content`, and dicts for calls' arguments."""
    copies = [_message(message) for message in messages]
    if not copies:
        raise InputError("there are no messages")
    return copies


def with_system(messages: list[Message]) -> list[Message]:
    """The conversation, led by a system message even if that is empty."""
    if messages[0]["role"] == "system":
        return messages
    return [_message({"role": "system"}), *messages]


def function_of(entry: Any) -> dict[str, Any]:
    """The inside of a tool or a call, which may or may not come in OpenAI's wrapper."""
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool or tool call needs a function name: {entry!r:.80}")
    return function


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def from_json(text: str) -> Any:
    """Strict JSON. Python's NaN and Infinity would make a call that clients cannot read."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def _message(message: Any) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"a message needs a role: {message!r:.80}")
    copy = message.copy()
    if None in copy.values():  # as OpenAI's clients spell an absent field
        copy = {key: value for key, value in copy.items() if value is not None}
    copy["content"] = _text(copy.get("content", ""))
    if copy["role"] == "assistant":
        reasoning = copy.pop("reasoning", "")
        copy["reasoning_content"] = _text(copy.get("reasoning_content") or reasoning)
    if "tool_calls" in copy:
        copy["tool_calls"] = [_call(call) for call in copy["tool_calls"]]
    return copy


def _text(content: Any) -> str:
    if isinstance(content, str):
        # A client that cuts an emoji in half sends a lone surrogate, which no tokenizer takes.
        return content if content.isascii() else content.encode(errors="replace").decode()
    match content:
        case {"type": "text", "text": str(text)}:
            return _text(text)
        case list(parts):
            return "".join(map(_text, parts))
    raise InputError(f"these models read only text, not {content!r:.80}")


def _call(call: Any) -> dict[str, Any]:
    function = function_of(call)
    name, arguments = function["name"], function.get("arguments") or {}
    try:
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise InputError(f"the arguments of the call to {name} are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise InputError(f"the arguments of the call to {name} are not a JSON object")
    function = {"name": name, "arguments": arguments}
    return {"id": call.get("id", ""), "type": "function", "function": function}
