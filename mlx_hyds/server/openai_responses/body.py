"""The body of a Responses request."""

import itertools
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from mlx_hyds.chat.messages import Message, without_reasoning
from mlx_hyds.chat.request import ChatRequest
from mlx_hyds.errors import InputError
from mlx_hyds.server.fields import unsupported
from mlx_hyds.server.item_store import ItemStore
from mlx_hyds.server.openai_responses.items import Item, Text
from mlx_hyds.server.openai_responses.tools import (
    TOOL_SEARCH,
    Declared,
    ToolDefinition,
    by_name,
    with_shown_names,
)
from mlx_hyds.server.service import Job, Service
from mlx_hyds.server.thinking import ThinkingBody
from mlx_hyds.server.wire import (
    Fields,
    JsonObject,
    List,
    Messages,
    openai_tool_choice,
    schema_of,
    verbosity_messages,
)


def _as_items(items: Any) -> Any:
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


class PromptCacheOptions(Fields):
    prewarm: bool = False  # asks for the prompt to be read, and for no reply


class ResponsesBody(ThinkingBody):
    input: Annotated[Messages[Item], BeforeValidator(_as_items)]
    instructions: str | None = None
    tools: List[ToolDefinition] = Field(default_factory=list)
    tool_choice: JsonValue = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: Literal[1] | None = None
    text: Text = Field(default_factory=Text)
    include: List[str] = Field(default_factory=list)  # most are about hosted tools
    store: bool = True
    metadata: JsonObject = Field(default_factory=dict)
    prompt_cache_key: str | None = None
    prompt_cache_options: PromptCacheOptions = Field(default_factory=PromptCacheOptions)
    safety_identifier: str | None = None
    previous_response_id: JsonValue = None
    conversation: JsonValue = None
    prompt: JsonValue = None
    background: bool = False

    @model_validator(mode="after")
    def _as_updated(self) -> Self:
        """Each setting is that of the last `configuration_update` that has it."""
        for item in self.input:
            if item.type == "configuration_update":
                self.reasoning.effort = item.reasoning.effort or self.reasoning.effort
                self.text.format = item.text.format or self.text.format
        return self

    def declared(self) -> dict[str, Declared]:
        """All the tools: the request's own, and those that its input items add."""
        return self._with_added(self.input) | self._listed()

    def _listed(self) -> dict[str, Declared]:
        """The tools that a chat starts with. The others are shown where they are found or added."""
        tools = self._with_added(itertools.takewhile(lambda item: item.opens_chat, self.input))
        if TOOL_SEARCH not in tools:  # a hosted search, which we lack, would find them
            return tools
        return {name: one for name, one in tools.items() if not one.definition.defer_loading}

    def _with_added(self, items: Iterable[Item]) -> dict[str, Declared]:
        adding = (item for item in items if item.type in ("additional_tools", "tool_search_output"))
        return by_name([*self.tools, *(tool for item in adding for tool in item.tools)])

    def jobs(self, service: Service) -> list[Job]:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if getattr(self, name):
                raise InputError(f"{name} needs a server that stores: send the whole input instead")
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include: message.output_text.logprobs")
        if self.reasoning.exclude:
            raise unsupported("reasoning.exclude")
        if self.prompt_cache_options.prewarm:
            self.max_tokens = 0
        listed = self._listed()
        chat = ChatRequest(
            self._messages(service.items, listed),
            [one.tool(deferred=name not in listed) for name, one in self.declared().items()],
            openai_tool_choice(with_shown_names(self.tool_choice)),
            parallel_calls=self.parallel_tool_calls and self.max_tool_calls is None,
            response_format=schema_of(self.text.format),
            effort=self.effort(service.effort),
            template_options=self.template_options(),
            thinking_budget=self.budget(),
        )
        return [self.job(chat)]

    def _messages(self, store: ItemStore, listed: Collection[str]) -> list[Message]:
        found = iter(store.find(item.id for item in self.input if item.is_reference))
        items = [Item.model_validate(next(found)) if x.is_reference else x for x in self.input]
        messages = [message for item in items for message in item.messages(listed)]
        if self.reasoning.context == "current_turn":  # which DeepSeek's format ignores with tools
            turn = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=0)
            messages[:turn] = without_reasoning(messages[:turn])
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [*verbosity_messages(self.text.verbosity), *system, *messages]
