"""Tools that are shown where a message refers to them, and not with the system text.

An agent with many tools marks most with `defer_loading`, and lets the model search for them. Listed
at the start, each one that is found would change the prompt there, and lose the whole cache.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

from mlx_hyds.chat.markup import Tools
from mlx_hyds.chat.messages import Message, bounded_depth, function_of, to_json


def reference(name: str) -> dict[str, str]:
    """A part of a message's content that shows the tool of this name."""
    return {"type": "tool_reference", "name": name}


def place_tools(
    messages: Iterable[Message], tools: Tools, needed: Collection[str] = ()
) -> tuple[list[Message], list[Any]]:
    """The messages with a definition for each `reference`, and the tools to list at the start.

    A deferred tool is listed if it is `needed` and nothing refers to it, or if all are deferred,
    which leaves none to search with.
    """
    named = [(function_of(tool)["name"], tool) for tool in tools or ()]
    definitions = {name: function_of(undeferred(tool)) for name, tool in named}
    unseen = set(needed)

    def defined(parts: list[Any]) -> Iterator[Any]:
        for refers, run in groupby(parts, lambda part: _referred_to(part) in definitions):
            if refers:
                names = [part["name"] for part in run]
                unseen.difference_update(names)
                lines = "".join(f"{to_json(definitions[name])}\n" for name in names)
                yield f"<tools>\n{lines}</tools>"  # as Hy4's template has it
            else:
                yield from run

    def shown(message: Any) -> Any:
        match message:
            case {"content": list(parts)}:
                return message | {"content": list(defined(parts))}
        return message

    with bounded_depth():
        placed = list(map(shown, messages))
    if not all(is_deferred(tool) for _, tool in named):
        named = [(name, tool) for name, tool in named if name in unseen or not is_deferred(tool)]
    return placed, [undeferred(tool) for _, tool in named]


def undeferred(tool: Any) -> dict[str, Any]:
    """The tool without its `defer_loading`, for which a template would hide it."""
    function = {key: value for key, value in function_of(tool).items() if key != "defer_loading"}
    return tool | {"function": function} if "function" in tool else function


def is_deferred(tool: Any) -> bool:
    return function_of(tool).get("defer_loading") is True


def _referred_to(part: Any) -> str | None:
    match part:
        case {"type": "tool_reference", "name": str(name)}:
            return name
    return None
