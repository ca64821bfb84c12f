"""The turns and tools of a Messages request, as chat messages and functions."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue, field_validator

from mlx_hyds.chat.deferred import reference
from mlx_hyds.chat.messages import MEDIA, Message
from mlx_hyds.chat.request import Tool
from mlx_hyds.server.fields import unsupported
from mlx_hyds.server.wire import (
    Fields,
    Json,
    JsonObject,
    List,
    NoChatMessage,
    ResponseFormat,
    Settings,
    Unsupported,
    as_parts,
    function_tool,
    known,
)

_FAILED = {"type": "text", "text": "[the tool failed]"}  # neither model has markup for that


_TYPES = """
    text image document container_upload search_result compaction thinking redacted_thinking
    tool_use tool_result tool_reference tool_addition tool_removal
"""


class ToolDefinition(Fields):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: JsonObject
    input_examples: List[JsonValue] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: List[str] = Field(default_factory=lambda: ["direct"])

    @field_validator("type")
    @classmethod
    def _not_built_in(cls, kind: str) -> str:
        if kind not in ("custom", "function"):
            raise unsupported(f"{kind:.80}, like all of Anthropic's built-in tools,")
        return kind

    def tool(self) -> Tool:
        if "direct" not in self.allowed_callers:
            raise unsupported("allowed_callers without direct")
        examples: Json = {"examples": self.input_examples} if self.input_examples else {}
        flags = {"strict": self.strict, "defer_loading": self.defer_loading}
        return function_tool(self.name, self.description, self.input_schema | examples, **flags)


class ChangedTool(Fields):
    """The tool that a system message adds or removes."""

    type: Annotated[str, known("tool_reference", "tool_definition")] = "tool_reference"
    name: str = ""
    definition: ToolDefinition | None = None

    @property
    def tool_name(self) -> str:
        return self.definition.name if self.definition else self.name


class Citations(Fields):
    enabled: Unsupported = None


class OutputConfig(Settings):
    effort: str | None = None
    format: ResponseFormat | None = None
    task_budget: Unsupported = None


class TurnConfig(OutputConfig):
    """A message may set the effort, but only the request has a format."""

    format: Unsupported = None


class ContentBlock(Fields):
    """The fields that we read, of every type of block."""

    type: Annotated[str, known(*_TYPES.split())]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: JsonValue = None
    tool_use_id: str = ""
    is_error: bool = False
    tool_name: str = ""
    content: Annotated[List["ContentBlock"], BeforeValidator(as_parts)] = Field(
        default_factory=list
    )
    source: JsonObject | str = ""
    title: str = ""
    context: str = ""
    # A document asks for citations, and the text of an earlier reply may list some.
    citations: Annotated[Citations, BeforeValidator(lambda x: {} if isinstance(x, list) else x)] = (
        Field(default_factory=Citations)
    )
    tool: ChangedTool = Field(default_factory=ChangedTool)
    tool_changes: Unsupported = None

    def parts(self) -> Iterator[Json]:
        """The block as parts of a chat message. The prompt has a note for a picture or a file."""
        about = (self.title, self.source if isinstance(self.source, str) else "", self.context)
        yield from as_parts(list(filter(None, about)))
        match self.type, self.source:
            case "text", _:
                yield {"type": "text", "text": self.text}
            case "document", {"type": "text", "data": str(text)}:
                yield {"type": "text", "text": text}
            case "document", {"type": "content", "content": content}:
                yield from as_parts(content if isinstance(content, str | list) else [])
            case "search_result" | "compaction", _:
                yield from _parts(self.content)
            case "tool_reference", _:
                yield reference(self.tool_name)
            case "tool_addition", _:
                yield reference(self.tool.tool_name)
            case "tool_removal", _:
                yield {"type": "text", "text": f"The tool {self.tool.tool_name} is gone."}
            case _ if MEDIA.search(self.type):
                yield {"type": self.type}
            case _:
                raise unsupported(f"a {self.type} block in this place")


Content = Annotated[List[ContentBlock], BeforeValidator(as_parts)]


def _parts(blocks: Sequence[ContentBlock]) -> list[Json]:
    return [part for block in blocks for part in block.parts()]


class Turn(NoChatMessage):
    role: Literal["user", "assistant", "system"]
    content: Content = Field(default_factory=list)
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: TurnConfig = Field(default_factory=TurnConfig)

    def messages(self) -> Iterator[Message]:
        """The turn as chat messages, among which each tool result is one of its own."""
        message: Message = {"role": self.role, "content": []}
        for block in self.content:
            match self.role, block.type:
                case "user", "tool_result":
                    content = [*([_FAILED] if block.is_error else []), *_parts(block.content)]
                    yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
                case "assistant", "tool_use":
                    function = {"name": block.name, "arguments": block.input}
                    message.setdefault("tool_calls", []).append(
                        {"id": block.id, "function": function}
                    )
                case "assistant", "thinking" | "redacted_thinking":
                    message.setdefault("reasoning", []).append(
                        {"type": "text", "text": block.thinking}
                    )
                case _:
                    message["content"] += block.parts()
        if (
            message["content"]
            or self.role == "assistant"
            or (self.role == "user" and not self.content)
        ):
            yield message
