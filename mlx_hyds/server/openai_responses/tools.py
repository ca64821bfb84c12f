"""The tools of a Responses request, as the functions that the models know."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from mlx_hyds.chat.messages import to_json
from mlx_hyds.chat.request import Tool
from mlx_hyds.errors import InputError
from mlx_hyds.server.fields import log_unread, unsupported
from mlx_hyds.server.wire import (
    Fields,
    Json,
    JsonObject,
    List,
    function_tool,
    known,
)

TOOL_SEARCH = "tool_search"
FREE_TEXT = "input"  # the one parameter of a custom tool, which takes text in place of JSON
# Hosted, and so left out. It cannot be refused, since Codex offers it in every request.
WEB_SEARCH = "web_search"


def shown_name(name: str, namespace: str) -> str:
    """The name that the model sees: its tools have no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def with_shown_names(choice: Any) -> Any:
    """A `tool_choice`, with each tool that it names by its namespace as the model sees it."""
    match choice:
        case {"name": str(name), "namespace": str(namespace)}:
            return choice | {"name": shown_name(name, namespace)}
        case {"tools": list(tools)}:
            return choice | {"tools": list(map(with_shown_names, tools))}
    return choice


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


class ToolDefinition(Fields):
    """The fields that we read, of every type of tool."""

    type: Annotated[str, known("function", "custom", "namespace", TOOL_SEARCH, WEB_SEARCH)] = (
        "function"
    )
    name: str = ""
    description: str = ""
    parameters: JsonObject = Field(default_factory=dict)
    strict: bool = False
    defer_loading: bool = False
    format: JsonObject = Field(default_factory=dict)
    output_schema: JsonObject | None = None
    allowed_callers: List[str] = Field(default_factory=lambda: ["direct"])
    execution: str = "server"
    tools: List["ToolDefinition"] = Field(default_factory=list)

    def declared(self, namespace: str = "") -> Iterator["Declared"]:
        """The tools that the client runs."""
        if "direct" not in self.allowed_callers:
            raise unsupported("allowed_callers without direct")
        if self.type == "namespace":
            for member in self.tools[:1]:  # the model reads what they are for once
                yield from member.led_by(self.description).declared(self.name)
            for member in self.tools[1:]:
                yield from member.declared(self.name)
        elif self.type == WEB_SEARCH:
            log_unread(f"the hosted tool {WEB_SEARCH}")
        elif self.type == TOOL_SEARCH:
            if self.execution == "client":  # in place of a hosted search, all tools are listed
                yield Declared(self, TOOL_SEARCH, "")
        elif self.name:
            yield Declared(self, self.name, namespace)
        else:
            raise InputError(f"a {self.type} tool needs a name")

    def led_by(self, text: str) -> "ToolDefinition":
        return self.model_copy(update={"description": _paragraphs(text, self.description)})


class Declared(NamedTuple):
    definition: ToolDefinition
    name: str
    namespace: str

    def tool(self, deferred: bool) -> Tool:
        """The tool as a function, which is the only kind that the models know."""
        definition, parameters = self.definition, self.definition.parameters
        if definition.type == "custom":
            text: Json = {"type": "string"}
            if grammar := definition.format.get("definition"):
                text["description"] = f"Raw text that follows this grammar:\n{grammar}"
            parameters = {
                "type": "object",
                "properties": {FREE_TEXT: text},
                "required": [FREE_TEXT],
            }
        name = shown_name(self.name, self.namespace)
        flags = {"strict": definition.strict, "defer_loading": deferred}
        returns = (
            f"Returns: {to_json(definition.output_schema)}" if definition.output_schema else ""
        )
        return function_tool(
            name, _paragraphs(definition.description, returns), parameters, **flags
        )


def by_name(definitions: Sequence[ToolDefinition]) -> dict[str, Declared]:
    """Tools by the names that the model sees."""
    tools = (one for definition in definitions for one in definition.declared())
    return {shown_name(one.name, one.namespace): one for one in tools}
