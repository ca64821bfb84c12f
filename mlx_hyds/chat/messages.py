"""Brings the many ways that clients spell a conversation to one."""

import contextlib
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import filterfalse, groupby
from typing import Any

from mlx_hyds.chat.encoding import valid
from mlx_hyds.errors import InputError

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "latest_reminder")
MAX_JSON_DEPTH = 100  # templates and encoders recurse
MEDIA = re.compile("image|audio|video|file|document|pdf|screenshot|resource|container_upload")
# Reasoning as chat apps and data sets keep it, at the head of the answer. It may have been cut off.
_THINK_BLOCK = re.compile(r"(?s)\s*+<(think(?::\w+)?)>(?:(.*?)</\1>\n*|([\w\n].*))")


@contextlib.contextmanager
def bounded_depth() -> Iterator[None]:
    """Refuses a request that is nested more deeply than the block can recurse."""
    try:
        yield
    except RecursionError:
        raise InputError("a message, tool or schema is nested too deeply") from None


def normalized(messages: Iterable[Message]) -> list[Message]:
    """Copies with text for `content` and `reasoning_content`, and dicts for calls' arguments."""
    with bounded_depth():
        copies = [_message(message) for message in messages]
    if not copies:
        raise InputError("there are no messages")
    return copies


def as_turns(messages: list[Message]) -> list[Message]:
    """Normalized messages in a shape that every format can write.

    System text comes once, at the start: later system messages are the user's, so that they keep
    their place and the prefix cache holds. Adjacent messages of the assistant are one turn.
    """
    turns: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        if role == "system" and turns:
            # Only a developer's turn can declare tools or a format.
            turns += [m | {"role": "developer" if _declares(m) else "user"} for m in group]
        elif role in ("system", "assistant"):
            turns.append(joined(list(group)))
        else:
            turns += group
    return turns


def developer_as_system(messages: list[Message]) -> list[Message]:
    """Reads `developer` as OpenAI means it. DeepSeek's format drops earlier turns of that role."""
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]


def with_system(messages: list[Message]) -> list[Message]:
    """The conversation, led by a system message even if that is empty."""
    if messages[0]["role"] == "system":
        return messages
    return [_message({"role": "system"}), *messages]


def without_reasoning(messages: Iterable[Message]) -> list[Message]:
    return [{key: value for key, value in m.items() if key != "reasoning"} for m in messages]


def in_call_order(results: Iterable[Message], calls: Iterable[Message]) -> list[Message]:
    """Tools' results in the order of their calls, since the models see no ids."""
    order = {call["id"]: i for i, call in enumerate(calls) if call["id"]}
    return sorted(results, key=lambda result: order.get(str(result.get("tool_call_id")), 0))


def function_of(entry: Any) -> dict[str, Any]:
    """The inside of a tool or a call, which may or may not come in OpenAI's wrapper."""
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool or tool call needs a function name: {entry!r:.80}")
    return function


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def from_json(text: str) -> Any:
    """Parses strict JSON to a value that can be written out again. Raises ValueError."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        return _checked(json.loads(text, parse_constant=refuse), MAX_JSON_DEPTH)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _checked(value: Any, depth: int) -> Any:
    match value:
        case float() if math.isinf(value):  # from a number such as 1e999
            return math.copysign(sys.float_info.max, value)
        case str():
            return valid(value)
        case list() | dict() if depth == 0:
            raise RecursionError
        case list():
            return [_checked(each, depth - 1) for each in value]
        case dict():
            return {valid(key): _checked(each, depth - 1) for key, each in value.items()}
    return value


def _message(message: Any) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"a message needs a role: {message!r:.80}")
    # OpenAI's clients spell an absent field as null.
    copy = {key: value for key, value in message.items() if value is not None}
    if copy["role"] == "function":  # OpenAI's first spelling of tools
        copy["role"] = "tool"
    if copy["role"] not in ROLES:
        raise InputError(f"there is no role called {copy['role']!r:.80}")
    if not isinstance(copy.get("tools", []), list | tuple):
        raise InputError(f"a message's tools must be a list, not {copy['tools']!r:.80}")
    content, thoughts = copy.get("content") or copy.get("refusal", ""), []
    if copy["role"] == "assistant" and isinstance(content, list):
        thoughts = list(filter(_is_thought, content))
        content = list(filterfalse(_is_thought, content))
    copy["content"] = _result(copy.get("content", "")) if copy["role"] == "tool" else _text(content)
    calls = copy.pop("tool_calls", None) or copy.pop("function_call", None) or []
    if copy["role"] == "assistant":
        reasoning = copy.pop("reasoning", "")
        reasoning = copy.get("reasoning_content") or reasoning or thoughts or _details(copy)
        copy["reasoning_content"], copy["content"] = _apart(_text(reasoning), copy["content"])
        if calls:
            copy["tool_calls"] = list(
                map(_call, calls if isinstance(calls, list | tuple) else [calls])
            )
    elif calls:
        raise InputError(f"only the assistant calls tools, not the {copy['role']}")
    return copy


def _text(content: Any) -> str:
    match content:
        case str():
            return content
        case {"text": str(text)} | {"refusal": str(text)} | {"thinking": str(text)}:
            return text
        case {"type": "tool_reference", "name": str(name)}:  # of a tool that the request lacks
            return name
        case {"type": "text" | "redacted_thinking"} if content.get("text") is None:
            return ""
        case {"type": str(kind)} if kind != "text":
            if not MEDIA.search(kind):
                raise InputError(f"content of type {kind:.80} is not supported")
            what = kind.removeprefix("input_").removesuffix("_url")
            return f"[{what:.40} left out: this model reads only text]"
        case list(parts):
            return "\n".join(filter(None, map(_text, parts)))
    raise InputError(f"a message's content must be text or a list of parts, not {content!r:.80}")


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")


def _details(message: Message) -> list[Any]:
    """The reasoning as OpenRouter, LiteLLM or ollama hand it back. Some of it may be encrypted."""
    match message:
        case {"reasoning_details": list(parts)} | {"thinking_blocks": list(parts)}:
            parts = [part for part in parts if isinstance(part, dict)]
            return [p.get("text") or p.get("summary") or p.get("thinking") or "" for p in parts]
    return [message.get("thinking", "")]


def _apart(reasoning: str, content: str) -> tuple[str, str]:
    """The reasoning and the answer. A leading think block that is not the reasoning stays text."""
    if block := _THINK_BLOCK.match(content):
        thought = (block[2] or block[3] or "").strip("\n")
        if reasoning.strip("\n") in ("", thought):
            return reasoning or thought, content[block.end() :]
    return reasoning, content


def _result(content: Any) -> str:
    """A tool's result. Programs often pass on what their function returned, which becomes JSON."""
    try:
        return _text(content)
    except InputError:
        return json.dumps(content, ensure_ascii=False, default=str)


def _call(call: Any) -> dict[str, Any]:
    """A past call in one form. A cut-off one is kept, or its conversation could never go on."""
    match call:
        case {"custom": {"name": str(name), "input": text}}:
            function = {"name": name, "arguments": {"input": text}}
        case {"function": dict(function)} if function.get("name") is None:
            function = function | {"name": ""}
        case _:
            function = function_of(call)
    arguments = written = function.get("arguments") or {}
    if isinstance(written, str):
        with contextlib.suppress(ValueError):
            arguments = from_json(written)
    if not isinstance(arguments, dict):  # cut off, say. DeepSeek's own encoder does the same
        arguments = {"arguments": written}
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _declares(message: Message) -> bool:
    return bool(message.get("tools") or message.get("response_format"))


def joined(run: list[Message]) -> Message:
    """Adjacent normalized messages of one role, as one."""
    turn = {key: value for message in run for key, value in message.items()}
    for key in ["content", "reasoning_content"] if turn["role"] == "assistant" else ["content"]:
        turn[key] = "\n\n".join(filter(None, (message.get(key) for message in run)))
    for key in turn.keys() & {"tool_calls", "tools"}:
        turn[key] = [each for message in run for each in message.get(key, ())]
    return turn
