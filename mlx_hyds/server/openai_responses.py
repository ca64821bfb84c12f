"""OpenAI's Responses API, which Codex speaks: POST /v1/responses.

Nothing is stored, so each request brings its whole conversation.
"""

import itertools
import time
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, JsonValue

from mlx_hyds.chat.deferred import reference
from mlx_hyds.chat.messages import Message
from mlx_hyds.chat.parser import Closed, Delta, Opened, ReplyPart
from mlx_hyds.chat.request import ChatRequest, Tool, effort_level
from mlx_hyds.errors import ContextOverflow, InputError
from mlx_hyds.server.errors import openai_error
from mlx_hyds.server.reply import ReplyStream
from mlx_hyds.server.service import Job
from mlx_hyds.server.wire import (
    Body,
    Fields,
    Json,
    JsonObject,
    List,
    Messages,
    ResponseFormat,
    Writer,
    as_parts,
    function_tool,
    named_event,
    new_id,
    openai_tool_choice,
    schema_of,
)

TOOL_SEARCH = "tool_search"
FREE_TEXT = "input"  # the one parameter of a custom tool, which takes text in place of JSON


def _shown_name(name: str, namespace: str) -> str:
    """The name that the model sees: its tools have no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class ToolDefinition(Fields):
    """The fields that we read, of every type of tool."""

    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: JsonObject = Field(default_factory=dict)
    strict: bool = False
    defer_loading: bool = False
    format: JsonObject = Field(default_factory=dict)
    execution: str = "server"
    tools: List["ToolDefinition"] = Field(default_factory=list)

    def declared(self, namespace: str = "") -> Iterator["Declared"]:
        """The tools that the client runs. Hosted ones, such as web search, are left out."""
        if self.type == "namespace":
            for member in self.tools:
                yield from member.declared(self.name)
        elif self.type == TOOL_SEARCH and self.execution == "client":
            yield Declared(self, TOOL_SEARCH, "")
        elif self.type in ("function", "custom"):
            if not self.name:
                raise InputError(f"a {self.type} tool needs a name")
            yield Declared(self, self.name, namespace)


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
        name = _shown_name(self.name, self.namespace)
        flags = {"strict": definition.strict, "defer_loading": deferred}
        return function_tool(name, definition.description, parameters, **flags)


def _declared(definitions: Sequence[ToolDefinition]) -> dict[str, Declared]:
    """Tools by the names that the model sees."""
    tools = (one for definition in definitions for one in definition.declared())
    return {_shown_name(one.name, one.namespace): one for one in tools}


class Part(Fields):
    type: str
    text: str | None = None
    refusal: str | None = None

    def part(self) -> Json:
        """As a part of a chat message. The prompt has a note for any that is not text."""
        text = self.refusal if self.text is None else self.text
        return {"type": self.type} if text is None else {"type": "text", "text": text}


Parts = Annotated[List[Part], BeforeValidator(as_parts), Field(default_factory=list)]


class Item(Fields):
    """The fields that we read, of every type of input item."""

    type: str = "message"
    role: str = ""
    content: Parts
    summary: Parts
    output: JsonValue = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: JsonValue = ""
    input: str = ""
    tools: List[ToolDefinition] = Field(default_factory=list)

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
                yield self._result(list(map(reference, _declared(self.tools))))
            case "additional_tools":
                added = _declared(self.tools).items()
                shown = (name for name, one in added if not one.definition.defer_loading)
                if names := [name for name in shown if name not in listed]:
                    yield {"role": "system", "content": list(map(reference, names))}
            case "item_reference":
                raise InputError("items are not stored: send each one whole, with store: false")
            case _:
                yield {"role": "user", "content": [{"type": self.type}]}

    def _call(self, name: str, arguments: Any) -> Message:
        function = {"name": _shown_name(name, self.namespace), "arguments": arguments}
        return {"role": "assistant", "tool_calls": [{"id": self.call_id, "function": function}]}

    def _result(self, content: Any) -> Message:
        return {"role": "tool", "tool_call_id": self.call_id, "content": content}


def _as_items(items: Any) -> Any:
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


class Text(Fields):
    format: ResponseFormat | None = None


class ReasoningOptions(Fields):
    effort: str | None = None


class ResponsesBody(Body):
    input: Annotated[Messages[Item], BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: List[ToolDefinition] = Field(default_factory=list)
    tool_choice: JsonValue = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    text: Text = Field(default_factory=Text)
    metadata: JsonObject = Field(default_factory=dict)
    previous_response_id: JsonValue = None
    conversation: JsonValue = None
    prompt: JsonValue = None
    background: bool = False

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
        return _declared([*self.tools, *(tool for item in adding for tool in item.tools)])

    def jobs(self, default_effort: str | None) -> list[Job]:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if getattr(self, name):
                raise InputError(f"{name} needs a server that stores: send the whole input instead")
        listed = self._listed()
        messages = [message for item in self.input for message in item.messages(listed)]
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        chat = ChatRequest(
            messages,
            [one.tool(deferred=name not in listed) for name, one in self.declared().items()],
            openai_tool_choice(self.tool_choice),
            self.parallel_tool_calls,
            schema_of(self.text.format),
            effort_level(self.reasoning.effort or None, default=default_effort),
        )
        return [Job(chat, self.sampling(), max_tokens=self.max_output_tokens)]


class ResponsesWriter(Writer[ResponsesBody]):
    def __init__(self, body: ResponsesBody) -> None:
        super().__init__(body)
        self._id, self._created = new_id("resp_"), int(time.time())
        self._sequence = itertools.count()
        self._tools = body.declared()
        self._output: list[Json] = []  # the items that are done

    def whole(self, replies: Sequence[ReplyStream]) -> Json:
        (reply,) = replies
        self._output = [
            self._item(part, new_id("item_"), done=True) for part in reply.whole_parts()
        ]
        return self._final(reply)

    async def stream(self, replies: Sequence[ReplyStream]) -> AsyncIterator[str]:
        (reply,) = replies
        yield self._event("created", response=self._response("in_progress"))
        yield self.keep_alive()
        item_id = ""
        async for event in reply:
            match event:
                case Opened(part) if self._item_type(part) in _STREAMED:
                    item_id = new_id("item_")
                    yield self._open(part, item_id)
                case Delta(part, text) if self._item_type(part) in _STREAMED:
                    yield self._text_event(part, item_id, "delta", delta=text)
                case Closed(part) if self._item_type(part) in _STREAMED:
                    yield self._close(part, item_id)
                case Closed(part) if not part.broken:
                    yield self._whole_call(part)
        final = self._final(reply)
        yield self._event(final["status"], response=final)

    def keep_alive(self) -> str:
        """A real event: Codex's idle timer does not see comments."""
        return self._event("in_progress", response=self._response("in_progress"))

    def reports_in_stream(self, error: Exception) -> bool:
        """Codex knows a full context only by a failed response, which is how OpenAI reports it."""
        return self.body.stream and isinstance(error, ContextOverflow)

    def failure(self, error: Exception) -> str:
        described = openai_error(error)
        usual = "server_error" if described["type"] == "server_error" else "invalid_prompt"
        cause = {"code": described["code"] or usual, "message": described["message"]}
        failed = self._response("failed", error=cause)
        number = next(self._sequence)
        return named_event("error", sequence_number=number, **cause, error=described) + self._event(
            "failed", response=failed
        )

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._sequence), **fields)

    def _open(self, part: ReplyPart, item_id: str) -> str:
        item, index = self._item(part, item_id, done=False), len(self._output)
        events = self._event("output_item.added", output_index=index, item=item)
        if part.kind != "call":
            events += self._part_event("added", item_id, _content(part, ""))
        return events

    def _close(self, part: ReplyPart, item_id: str) -> str:
        events = ""
        if part.kind != "call":
            events += self._text_event(part, item_id, "done", text=part.text)
            events += self._part_event("done", item_id, _content(part, part.text))
        elif self._item_type(part) == "function_call" and not part.broken:
            events += self._text_event(part, item_id, "done", name=part.name, arguments=part.text)
        item, index = self._item(part, item_id, done=True), len(self._output)
        self._output.append(item)
        return events + self._event("output_item.done", output_index=index, item=item)

    def _whole_call(self, part: ReplyPart) -> str:
        """A call whose input is not JSON text. A client could not tell that it was cut off."""
        item_id = new_id("item_")
        events = self._open(part, item_id)
        if self._item_type(part) == "custom_tool_call":
            events += self._text_event(part, item_id, "delta", delta=_free_text(part))
            events += self._text_event(part, item_id, "done", input=_free_text(part))
        return events + self._close(part, item_id)

    def _text_event(self, part: ReplyPart, item_id: str, step: str, **fields: Any) -> str:
        if part.kind != "call":
            fields["content_index"] = 0
        if part.kind == "content":
            fields["logprobs"] = []
        kind = f"{_TEXTS[self._item_type(part)]}.{step}"
        return self._event(kind, item_id=item_id, output_index=len(self._output), **fields)

    def _part_event(self, step: str, item_id: str, content: Json) -> str:
        place = {"item_id": item_id, "output_index": len(self._output), "content_index": 0}
        return self._event(f"content_part.{step}", **place, part=content)

    def _item_type(self, part: ReplyPart) -> str:
        if part.kind != "call":
            return "message" if part.kind == "content" else "reasoning"
        declared = self._tools.get(part.name)
        return _CALLS[declared.definition.type if declared else "function"]

    def _item(self, part: ReplyPart, item_id: str, done: bool) -> Json:
        """An output item; unless it is `done`, as a stream opens it."""
        status = "in_progress" if not done else "incomplete" if part.broken else "completed"
        item: Json = {"id": item_id, "type": self._item_type(part), "status": status}
        if part.kind != "call":
            item["content"] = [_content(part, part.text)] if done else []
            rest: Json = {"role": "assistant"} if part.kind == "content" else {"summary": []}
            return item | rest
        item["call_id"] = part.call_id
        if item["type"] == "tool_search_call":
            return item | {"execution": "client", "arguments": part.arguments}
        declared = self._tools.get(part.name)
        item["name"] = declared.name if declared else part.name
        if declared and declared.namespace:
            item["namespace"] = declared.namespace
        if item["type"] == "custom_tool_call":
            return item | {"input": _free_text(part) if done else ""}
        return item | {"arguments": part.text if done else ""}

    def _final(self, reply: ReplyStream) -> Json:
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.tokens,
        }
        if reply.ending == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=usage, incomplete_details=details)
        return self._response("completed", usage=usage)

    def _response(self, status: str, **fields: Any) -> Json:
        """The response object. It does not repeat the tools, since every keep-alive carries it."""
        body = self.body
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": body.model,
            "status": status,
            "output": [] if status == "in_progress" else self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "tools": [],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "store": False,
            **fields,
        }


_CALLS = {
    "function": "function_call",
    "custom": "custom_tool_call",
    TOOL_SEARCH: "tool_search_call",
}
_TEXTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
_STREAMED = ("reasoning", "message", "function_call")


def _content(part: ReplyPart, text: str) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _free_text(part: ReplyPart) -> str:
    """A custom tool's input: the model's one argument, whatever it called it, or else them all."""
    match list((part.arguments or {}).values()):
        case [str(text)]:
            return text
    return part.text
