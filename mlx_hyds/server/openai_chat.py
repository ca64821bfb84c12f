"""OpenAI's chat completions: POST /v1/chat/completions."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue

from mlx_hyds.chat.messages import function_of
from mlx_hyds.errors import InputError
from mlx_hyds.server.job import ANY_OBJECT, Chat, Job, Thinking, ToolChoice
from mlx_hyds.server.logprobs import Scored
from mlx_hyds.server.openai_completions import (
    CompletionBody,
    CompletionWriter,
    content_logprobs,
    finish_reason,
)
from mlx_hyds.server.reply import Delta, Opened, ReplyPart, ReplyStream
from mlx_hyds.server.wire import Fields, Json, JsonObject, List, Messages


class Function(Fields):
    name: str
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False


def _checked_function(tool: Any) -> Any:
    """Checks a tool, but keeps its fields and their order: the prompt shows them as they came."""
    function = tool.get("function", tool) if isinstance(tool, dict) else tool
    Function.model_validate(function)
    return function


class Schema(Fields):
    schema_: JsonObject | None = Field(default=None, alias="schema")


class ResponseFormat(Schema):
    """OpenAI's has the schema inside `json_schema`, and llama.cpp's has it beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema = Field(default_factory=Schema)


class ThinkingSwitch(Fields):
    """As DeepSeek's own API has it."""

    type: str = "enabled"


class ReasoningOptions(Fields):
    """As OpenRouter has it."""

    enabled: bool | None = None
    effort: str | None = None


class ChatBody(CompletionBody):
    messages: Messages[JsonObject]  # `chat.messages` knows the ways that clients spell them
    tools: List[Annotated[JsonObject, BeforeValidator(_checked_function)]] = Field(
        default_factory=list
    )
    tool_choice: JsonValue = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    logprobs: bool = False
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    thinking: ThinkingSwitch | bool | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    continue_final_message: bool = False

    def jobs(self) -> list[Job]:
        chat = Chat(
            self.messages,
            self.tools,
            self._tool_choice(),
            parallel_calls=self.parallel_tool_calls,
            response_format=self._response_format(),
            thinking=self._thinking(),
            continue_final=self.continue_final_message,
            template_options=self.chat_template_kwargs,
        )
        return [self.job(chat, top_logprobs=self.alternatives(self.logprobs))]

    def _thinking(self) -> Thinking:
        given = self.thinking
        switch = given.type != "disabled" if isinstance(given, ThinkingSwitch) else given
        said = (switch, self.enable_thinking, self.reasoning.enabled)
        enabled = next((one for one in said if one is not None), None)
        return Thinking(enabled, self.reasoning_effort or self.reasoning.effort)

    def _tool_choice(self) -> ToolChoice:
        match self.tool_choice:
            case "auto" | "none" | "required" as mode:
                return ToolChoice(mode)
            case {"function": {"name": str(name)}}:
                return ToolChoice("required", [name])
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
                return ToolChoice(mode, [function_of(tool)["name"] for tool in tools])
        raise InputError("tool_choice must be auto, none, required, a function or allowed_tools")

    def _response_format(self) -> Json | None:
        if self.response_format is None or self.response_format.type == "text":
            return None
        return (
            self.response_format.json_schema.schema_ or self.response_format.schema_ or ANY_OBJECT
        )


class ChatWriter(CompletionWriter[ChatBody]):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def choice(self, reply: ReplyStream) -> Json:
        calls = [_call(block, block.text) for block in reply.whole_blocks() if block.kind == "call"]
        message: Json = {"role": "assistant", "content": reply.text("text") or None}
        if reasoning := reply.text("reasoning"):
            message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = calls
        logprobs = content_logprobs(reply.scored) if reply.scored else None
        return {"message": message, "logprobs": logprobs, "finish_reason": finish_reason(reply)}

    async def choice_chunks(self, reply: ReplyStream) -> AsyncIterator[Json]:
        scored: list[Scored] = []
        call = -1

        def chunk(delta: Json, finish: str | None = None) -> Json:
            logprobs = content_logprobs(scored) if scored else None
            scored.clear()
            return {"delta": delta, "logprobs": logprobs, "finish_reason": finish}

        yield chunk({"role": "assistant"})
        async for event in reply:
            match event:
                case Scored():
                    scored.append(event)
                case Opened(ReplyPart(kind="call") as block):
                    call += 1
                    yield chunk({"tool_calls": [{"index": call, **_call(block, "")}]})
                case Delta(ReplyPart(kind="call"), text):
                    yield chunk({"tool_calls": [{"index": call, "function": {"arguments": text}}]})
                case Delta(block, text):
                    yield chunk({"reasoning" if block.kind == "reasoning" else "content": text})
        yield chunk({}, finish_reason(reply))


def _call(block: ReplyPart, arguments: str) -> Json:
    function = {"name": block.name, "arguments": arguments}
    return {"id": block.call_id, "type": "function", "function": function}
