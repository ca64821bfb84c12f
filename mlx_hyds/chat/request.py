"""A request for the assistant's next turn, as `Conversation` and each API of the server make it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mlx_hyds.chat.messages import Message, function_of
from mlx_hyds.errors import InputError

Tool = dict[str, Any]  # a function's `name`, `description` and `parameters`, in OpenAI's wrapper
ANY_OBJECT = {"type": "json_object"}  # a response format without a schema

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


def effort_level(
    effort: str | None, *, thinking: bool | None = None, default: str | None = None
) -> str | None:
    """`none`, `low`, `high` or `max`; None for the checkpoint's own level, which is to think.

    `effort` is any name in `EFFORTS`, and `thinking` a switch. `default` fills in what they leave
    open.
    """
    if thinking not in (None, True, False):
        raise InputError(f"enable_thinking must be true or false, not {thinking!r:.80}")
    if effort not in (None, *EFFORTS):
        names = ", ".join(EFFORTS)
        raise InputError(f"the reasoning effort must be one of {names}, not {effort!r:.80}")
    if thinking is not None and not thinking:
        return "none"
    if effort is not None:
        return EFFORTS[effort]
    level = default and effort_level(default)
    return None if thinking and level == "none" else level


def at_most(level: str | None, highest: str | None) -> str | None:
    """The lower of two `effort_level`s. No checkpoint's own level is above `high`."""
    order = ["none", "low", None, "high", "max"]
    return level if highest is None else min(level, highest, key=order.index)


def smallest_budget(*budgets: int | None) -> int | None:
    """The thinking budget that binds. None stands for no limit."""
    return min((budget for budget in budgets if budget is not None), default=None)


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] | None = None  # the tools to choose among; None for all

    @property
    def names_one(self) -> bool:
        """Whether it asks for one call to one tool."""
        return self.mode == "required" and len(self.names or ()) == 1


@dataclass(frozen=True)
class ChatRequest:
    """What `chat_prompt` turns into tokens and a grammar."""

    messages: Sequence[Message]  # in any spelling that `normalized` knows
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    parallel_calls: bool = True
    response_format: Any = None  # a JSON schema, or `ANY_OBJECT`
    effort: str | None = None  # an `effort_level`
    continue_final: bool = False  # the reply goes on from the last message, the assistant's
    template_options: Mapping[str, Any] = field(default_factory=dict)
    thinking_budget: int | None = None  # the most tokens of reasoning

    def all_tools(self) -> list[Tool]:
        """The request's tools, and those that a system message declares, which the prompt shows."""
        tools = list(self.tools)
        for message in self.messages:
            match message:
                case {"role": "system" | "developer", "tools": [*declared]}:
                    tools += declared
        return tools

    def callable_tools(self) -> list[Tool]:
        """The tools that `tool_choice` lets the model call."""
        mode, names = self.tool_choice
        known = self.all_tools()
        listed = [function_of(tool)["name"] for tool in known]
        if unknown := set(names or ()).difference(listed):
            raise InputError(f"tool_choice names {min(unknown):.80}, which is not in tools")
        chosen = set(listed if names is None else names)
        tools = [tool for tool, name in zip(known, listed, strict=True) if name in chosen]
        if mode == "required" and not tools:
            raise InputError("tool_choice requires a call, but there are no tools")
        return [] if mode == "none" else tools
