"""A request in no API's terms. Each wire format makes these, and `Service` runs them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mlx_hyds.chat.messages import Message, effort_level
from mlx_hyds.engine.options import Penalties
from mlx_hyds.errors import InputError

Tool = dict[str, Any]  # `name`, `description` and `parameters`, and `strict` if it is
ANY_OBJECT = {"type": "json_object"}  # a response format without a schema


def make_tool(name: str, description: str, parameters: dict[str, Any], strict: bool) -> Tool:
    tool = {"name": name, "description": description, "parameters": parameters}
    return {**tool, "strict": True} if strict else tool


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] | None = None  # the tools to choose among; None for all


class Thinking(NamedTuple):
    """What a request says about thinking. None where it says nothing."""

    enabled: bool | None = None
    effort: str | None = None
    otherwise: str | None = None  # the API's own default effort, if the server has none

    def level(self, default: str | None) -> str | None:
        """The effort to use. The server's `default` fills in only what the request left open."""
        default = default or self.otherwise
        if self.enabled and effort_level(None, default) == "none":
            default = None
        return effort_level(self.enabled, self.effort or default)


@dataclass(frozen=True)
class Chat:
    messages: list[Message]  # in the shape of OpenAI's chat completions
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    parallel_calls: bool = True
    response_format: dict[str, Any] | None = None  # a JSON schema, or `ANY_OBJECT`
    thinking: Thinking = field(default_factory=Thinking)
    continue_final: bool = False  # the reply goes on from the last message
    template_options: dict[str, Any] = field(default_factory=dict)

    def offered_tools(self) -> tuple[list[Tool], str | None]:
        """The tools to show the model, and the one that it must call: "" for any, None for none."""
        mode, names = self.tool_choice
        if not set(names or ()) <= {tool["name"] for tool in self.tools}:
            raise InputError("tool_choice names a tool that is not in tools")
        if mode == "required" and names and len(names) == 1:
            return list(self.tools), names[0]  # showing them all keeps the prefix cache
        tools = [tool for tool in self.tools if names is None or tool["name"] in names]
        if mode == "required" and not tools:
            raise InputError("tool_choice requires a call, but there are no tools")
        return [] if mode == "none" else tools, "" if mode == "required" else None


Input = Chat | str | list[int]  # text and token ids are taken as they are


@dataclass(frozen=True)
class Job:
    """One reply to generate. What is None is left to the server's defaults."""

    input: Input
    sampling: Mapping[str, Any] = field(default_factory=dict)  # changes to `Sampling`
    penalties: Penalties = field(default_factory=Penalties)
    max_tokens: int | None = None
    seed: int | None = None
    stops: Sequence[str] = ()
    top_logprobs: int | None = None  # None for no logprobs
    echo: bool = False  # the reply begins with the prompt
