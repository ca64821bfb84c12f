"""A request in no API's terms. Each wire format makes these, and `Service` runs them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mlx_hyds.chat.messages import Message, effort_level
from mlx_hyds.engine.options import Penalties
from mlx_hyds.errors import InputError


class Tool(NamedTuple):
    function: dict[str, Any]  # `name`, `description` and `parameters`, as the model is shown them
    strict: bool = False


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required"] = "auto"
    names: Collection[str] | None = None  # the tools to choose among; None for all


class ResponseFormat(NamedTuple):
    schema: dict[str, Any] | None = None  # None for any JSON object
    strict: bool = False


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
    response_format: ResponseFormat | None = None
    thinking: Thinking = field(default_factory=Thinking)
    continue_final: bool = False  # the reply goes on from the last message
    template_options: dict[str, Any] = field(default_factory=dict)

    def offered_tools(self) -> list[Tool]:
        """The tools that the choice leaves to the model."""
        mode, names = self.tool_choice
        if mode == "none":
            return []
        tools = [tool for tool in self.tools if names is None or tool.function["name"] in names]
        if len({tool.function["name"] for tool in tools}) < len(set(names or ())):
            raise InputError("tool_choice names a tool that is not in tools")
        if mode == "required" and not tools:
            raise InputError("tool_choice requires a call, but there are no tools")
        return tools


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
