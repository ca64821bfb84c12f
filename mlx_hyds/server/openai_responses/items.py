"""The input items of a Responses request, as chat messages."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from mlx_hyds.chat.deferred import reference
from mlx_hyds.chat.messages import Message
from mlx_hyds.server.fields import unsupported
from mlx_hyds.server.openai_responses.tools import (
    FREE_TEXT,
    TOOL_SEARCH,
    ToolDefinition,
    by_name,
    shown_name,
)
from mlx_hyds.server.thinking import Reasoning
from mlx_hyds.server.wire import (
    Fields,
    Json,
    List,
    NoChatMessage,
    ResponseFormat,
    Settings,
    Verbosity,
    as_parts,
    known,
    spelled,
)


class Part(Fields):
    type: str
    # Codex calls a subagent's task encrypted, but only OpenAI's own server makes it so.
    text: str | None = spelled("text", "refusal", "encrypted_content")

    def part(self) -> Json:
        """As a part of a chat message. The prompt has a note for a picture or a file."""
        return {"type": self.type} if self.text is None else {"type": "text", "text": self.text}


Parts = Annotated[List[Part], BeforeValidator(as_parts), Field(default_factory=list)]


_TYPES = """
    message agent_message reasoning item_reference configuration_update additional_tools
    function_call custom_tool_call tool_search_call
    function_call_output custom_tool_call_output tool_search_output
"""
_UPDATE = "type", "id", "status", "reasoning.effort", "text.format"


def _settings(update: Json) -> Iterator[str]:
    """The names of those that a `configuration_update` gives a value."""
    for name, value in update.items():
        if name in ("reasoning", "text") and isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in _settings(value))
        elif value not in (None, [], {}):
            yield name


class Text(Settings):
    format: ResponseFormat | None = None
    verbosity: Verbosity = "medium"


class Item(NoChatMessage):
    """The fields that we read, of every type of input item."""

    type: Annotated[str, known(*_TYPES.split())] = "message"
    id: str = ""
    role: str = ""
    author: str = ""
    recipient: str = ""
    content: Parts
    summary: Parts
    output: JsonValue = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: JsonValue = ""
    input: str = ""
    tools: List[ToolDefinition] = Field(default_factory=list)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: Text = Field(default_factory=Text)

    @model_validator(mode="before")
    @classmethod
    def _updates_only_what_we_follow(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") == "configuration_update":
            for name in _settings(data):
                if name not in _UPDATE:
                    raise unsupported(f"a configuration_update of {name}")
        return data

    @property
    def is_reference(self) -> bool:
        """Its `type` may be left out."""
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    @property
    def opens_chat(self) -> bool:
        """Whether it may come before the first reply."""
        return self.type in ("message", "additional_tools") and self.role != "assistant"

    def messages(self, listed: Collection[str]) -> Iterator[Message]:
        """The prompt joins the messages of one reply's reasoning, text and calls into one turn.

        `listed` names the tools that the prompt shows at its start.
        """
        match self.type:
            case "message":
                yield {"role": self.role, "content": [part.part() for part in self.content]}
            case "agent_message":
                head = f"Message from the agent {self.author} to {self.recipient}:"
                yield {"role": "user", "content": [head, *(part.part() for part in self.content)]}
            case "reasoning":
                if parts := self.content or self.summary:
                    yield {"role": "assistant", "reasoning": [part.part() for part in parts]}
            case "function_call":
                yield self._call(self.name, self.arguments)
            case "custom_tool_call":
                yield self._call(self.name, {FREE_TEXT: self.input})
            case "tool_search_call":
                yield self._call(TOOL_SEARCH, self.arguments)
            case "function_call_output" | "custom_tool_call_output":
                yield self._result(self.output)
            case "tool_search_output":
                yield self._result(list(map(reference, by_name(self.tools))))
            case "additional_tools":
                added = by_name(self.tools).items()
                shown = (name for name, one in added if not one.definition.defer_loading)
                if names := [name for name in shown if name not in listed]:
                    yield {"role": "system", "content": list(map(reference, names))}

    def _call(self, name: str, arguments: Any) -> Message:
        function = {"name": shown_name(name, self.namespace), "arguments": arguments}
        return {"role": "assistant", "tool_calls": [{"id": self.call_id, "function": function}]}

    def _result(self, content: Any) -> Message:
        return {"role": "tool", "tool_call_id": self.call_id, "content": content}
