"""Anthropic's Messages API, which Claude Code speaks: POST /v1/messages."""

import re
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue

from mlx_hyds.chat.deferred import reference
from mlx_hyds.chat.messages import Message
from mlx_hyds.chat.parser import Closed, Delta, Opened, ReplyPart
from mlx_hyds.chat.request import ChatRequest, Tool, ToolChoice, effort_level
from mlx_hyds.errors import InputError
from mlx_hyds.server.errors import anthropic_error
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
    Stops,
    Writer,
    as_parts,
    function_tool,
    named_event,
    new_id,
    schema_of,
)

# Claude Code begins its system text with this line, and changes it in every request. Left in, it
# would leave the prefix cache nothing to reuse.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_FAILED = {"type": "text", "text": "[the tool failed]"}  # neither model has markup for that


class ContentBlock(Fields):
    """The fields that we read, of every type of block."""

    type: str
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

    def parts(self) -> Iterator[Json]:
        """The block as parts of a chat message. The prompt has a note for any that is not text."""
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
            case _:
                yield {"type": self.type}


Content = Annotated[List[ContentBlock], BeforeValidator(as_parts)]


def _parts(blocks: Sequence[ContentBlock]) -> list[Json]:
    return [part for block in blocks for part in block.parts()]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Content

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
        if message["content"] or self.role != "user" or not self.content:
            yield message


class ToolDefinition(Fields):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: JsonObject | None = None
    strict: bool = False
    defer_loading: bool = False

    def tool(self) -> Tool:
        if self.input_schema is None:
            raise InputError(
                f"the tool {self.name:.80} has no input_schema: "
                "this server has none of Anthropic's built-in tools"
            )
        flags = {"strict": self.strict, "defer_loading": self.defer_loading}
        return function_tool(self.name, self.description, self.input_schema, **flags)


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def tool_choice(self) -> ToolChoice:
        if self.type == "auto" or self.type == "none":
            return ToolChoice(self.type)
        return ToolChoice("required", [self.name] if self.type == "tool" else None)


class ThinkingConfig(Fields):
    type: str  # all but `disabled` turn it on. These models take no budget


class OutputConfig(Fields):
    effort: str | None = None
    format: ResponseFormat | None = None


class MessagesBody(Body):
    messages: Messages[Turn]
    system: Content = Field(default_factory=list)
    max_tokens: int | None = None
    stop_sequences: Stops = Field(default_factory=list)
    tools: List[ToolDefinition] = Field(default_factory=list)
    tool_choice: Choice = Field(default_factory=Choice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = None  # where the beta of the API had the format

    def jobs(self, default_effort: str | None) -> list[Job]:
        limits: Json = {"max_tokens": self.max_tokens, "stops": self.stop_sequences}
        return [Job(self.chat(default_effort), self.sampling(), **limits)]

    def chat(self, default_effort: str | None) -> ChatRequest:
        if not self.messages:
            raise InputError("there are no messages")
        messages = [message for turn in self.messages for message in turn.messages()]
        texts = [_ATTRIBUTION.sub("", block.text) for block in self.system]
        if system := [{"type": "text", "text": text} for text in texts if text]:
            messages.insert(0, {"role": "system", "content": system})
        config, last = self.output_config, messages[-1]
        enabled = self.thinking.type != "disabled" if self.thinking else None
        return ChatRequest(
            messages,
            [definition.tool() for definition in self.tools],
            self.tool_choice.tool_choice(),
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=schema_of(config.format or self.output_format),
            # In this API a model thinks only if it is asked to.
            effort=effort_level(
                config.effort or None, thinking=enabled, default=default_effort or "none"
            ),
            continue_final=last["role"] == "assistant" and "tool_calls" not in last,
        )


class MessagesWriter(Writer[MessagesBody]):
    def whole(self, replies: Sequence[ReplyStream]) -> Json:
        (reply,) = replies
        content = [_block(part, part.text) for part in reply.whole_parts()]
        return self._message(content, self._stop(reply), _usage(reply))

    async def stream(self, replies: Sequence[ReplyStream]) -> AsyncIterator[str]:
        (reply,) = replies
        usage = {"input_tokens": reply.prompt_tokens, "output_tokens": 0}
        unfinished = {"stop_reason": None, "stop_sequence": None}
        yield named_event("message_start", message=self._message([], unfinished, usage))
        index = -1
        async for event in reply:
            match event:
                case Opened(part):
                    index += 1
                    empty = _block(part, "")
                    yield named_event("content_block_start", index=index, content_block=empty)
                case Delta(part, text):
                    kind, name = _DELTAS[part.kind]
                    yield named_event(
                        "content_block_delta", index=index, delta={"type": kind, name: text}
                    )
                case Closed(part):
                    if part.kind == "reasoning":
                        delta = {"type": "signature_delta", "signature": _SIGNATURE}
                        yield named_event("content_block_delta", index=index, delta=delta)
                    yield named_event("content_block_stop", index=index)
        yield named_event("message_delta", delta=self._stop(reply), usage=_usage(reply))
        yield named_event("message_stop")

    def keep_alive(self) -> str:
        return named_event("ping")

    def failure(self, error: Exception) -> str:
        return named_event("error", error=anthropic_error(error))

    def _message(self, content: list[Json], stop: Json, usage: Json) -> Json:
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        return {**head, "model": self.body.model, "content": content, **stop, "usage": usage}

    def _stop(self, reply: ReplyStream) -> Json:
        reason = "end_turn"
        match reply.ending:
            case "stop_string":
                return {"stop_reason": "stop_sequence", "stop_sequence": reply.parser.stopped}
            case "length" if reply.tokens < (self.body.max_tokens or 0):
                reason = "model_context_window_exceeded"
            case "length":
                reason = "max_tokens"
            # Anthropic's client completes a broken call's JSON, and on `tool_use` would run it.
            case "tool_calls" if not (self.body.stream and any(p.broken for p in reply.parts)):
                reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": None}


_SIGNATURE = "unsigned"  # never checked, but clients drop thinking that has none
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _block(part: ReplyPart, text: str) -> Json:
    """A content block; with no text, as a stream opens it."""
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    if part.kind == "content":
        return {"type": "text", "text": text}
    arguments = part.arguments if text else {}
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}


def _usage(reply: ReplyStream) -> Json:
    """Unlike OpenAI's, `input_tokens` leaves out those that came from the cache."""
    return {
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.tokens,
    }
