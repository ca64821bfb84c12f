"""How a request asks for thinking. Clients mix the APIs' spellings, so every API takes them all."""

from typing import Annotated, Any, Literal

from pydantic import Field

from mlx_hyds.chat.request import effort_level, smallest_budget
from mlx_hyds.server.fields import BUDGETS
from mlx_hyds.server.wire import (
    NONE_FOR_MINUS_ONE,
    Body,
    Fields,
    Json,
    Settings,
    Unsupported,
    spelled,
)

Budget = Annotated[int, Field(ge=-1), NONE_FOR_MINUS_ONE] | None


class Thinking(Settings):
    """As Anthropic's API and DeepSeek's have it.

    `display: omitted`, which Claude Code sends, is not followed: it hangs up on a long silence.
    """

    type: Literal["enabled", "adaptive", "auto", "between_tools", "disabled"] = "enabled"
    budget_tokens: Budget = None


class Reasoning(Settings):
    """As the Responses API and OpenRouter have it."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Budget = None
    exclude: bool = False
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"
    experimental: Unsupported = None


class Switches(Fields):
    """What may stand in the request itself, or among its template options."""

    thinking: Thinking | bool | None = None
    enable_thinking: bool | None = spelled("enable_thinking", "think")
    reasoning_effort: str | None = None
    thinking_budget: Budget = spelled(*BUDGETS)

    def switch(self) -> bool | None:
        if isinstance(self.thinking, Thinking):
            return self.thinking.type != "disabled"
        return _first(self.thinking, self.enable_thinking)

    def budget(self) -> int | None:
        nested = self.thinking.budget_tokens if isinstance(self.thinking, Thinking) else None
        return smallest_budget(nested, self.thinking_budget)


class TemplateOptions(Switches, Settings):
    """A client's `chat_template_kwargs`. Neither model's template reads any others."""

    thinking_mode: Literal["thinking", "chat"] | None = None
    drop_thinking: bool | None = spelled("drop_thinking", "clear_thinking")
    preserved_thinking: bool | None = spelled("preserved_thinking", "preserve_thinking")
    add_generation_prompt: Literal[True] = True
    chat_template: Unsupported = None
    continue_final_message: Unsupported = None
    fallback_strategy: Unsupported = None
    raw_last_assistant: Unsupported = None
    response_format: Unsupported = None
    tools: Unsupported = None

    def switch(self) -> bool | None:
        return _first(super().switch(), self.thinking_mode and self.thinking_mode == "thinking")


class ThinkingBody(Switches, Body):
    """A request for the assistant's next turn."""

    reasoning: Reasoning = Field(default_factory=Reasoning)
    chat_template_kwargs: TemplateOptions = Field(default_factory=TemplateOptions)

    def effort(self, default: str | None) -> str | None:
        """The request's own fields overrule the default, and its template options those."""
        thinking = _first(self.switch(), self.reasoning.enabled, True if self.budget() else None)
        effort = self.reasoning_effort or self.reasoning.effort or None
        default = effort_level(effort, thinking=thinking, default=default)
        options = self.chat_template_kwargs
        effort = options.reasoning_effort or None
        return effort_level(effort, thinking=options.switch(), default=default)

    def budget(self) -> int | None:
        others = self.reasoning.max_tokens, self.chat_template_kwargs.budget()
        return smallest_budget(super().budget(), *others)

    def template_options(self, keep_reasoning: bool | None = None) -> Json:
        """Whether earlier turns keep their reasoning, by each model's name for that."""
        options = self.chat_template_kwargs
        keep = _first(
            options.preserved_thinking,
            None if options.drop_thinking is None else not options.drop_thinking,
            {"all_turns": True, "current_turn": False}.get(self.reasoning.context),
            keep_reasoning,
        )
        return {} if keep is None else {"drop_thinking": not keep, "preserved_thinking": keep}


def _first(*switches: Any) -> Any:
    return next((switch for switch in switches if switch is not None), None)
