"""Finds what a checkpoint's Jinja template would leave out of a prompt without a word."""

import re
from collections.abc import Callable
from typing import Any

from mlx_hyds.chat.messages import Message, function_of

Jinja = Callable[..., str]  # called like `apply_chat_template`; raises `InputError`


def left_out(jinja: Jinja, turns: list[Message], options: dict[str, Any]) -> str | None:
    """Renders the request with a numbered marker for each text, and names one that is missing."""
    marked: list[str] = []

    def marker(what: str) -> str:
        marked.append(what)
        return f"marker{len(marked) - 1}."

    def tool(entry: Any) -> dict[str, Any]:
        function = function_of(entry) | {"name": marker("tools")}
        return entry | {"function": function} if "function" in entry else function

    def call(entry: Message) -> Message:
        arguments = {key: marker("tool calls") for key in entry["function"]["arguments"]}
        return entry | {"function": {"name": marker("tool calls"), "arguments": arguments}}

    def declarations(holder: dict[str, Any]) -> dict[str, Any]:
        copy = dict(holder)
        if holder.get("tools"):
            copy["tools"] = list(map(tool, holder["tools"]))
        if holder.get("response_format"):
            copy["response_format"] = {"title": marker("the response format")}
        return copy

    probes = list(map(declarations, turns))
    for probe in probes:
        if probe["content"]:
            probe["content"] = marker(f"{probe['role']} messages")
        if "tool_calls" in probe:
            probe["tool_calls"] = list(map(call, probe["tool_calls"]))
    shown = set(re.findall(r"marker(\d+)\.", jinja(probes, **declarations(options))))
    return next((what for n, what in enumerate(marked) if str(n) not in shown), None)
