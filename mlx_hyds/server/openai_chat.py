"""OpenAI's chat completions: POST /v1/chat/completions."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue

from mlx_hyds.chat.parser import Delta, Opened, ReplyPart
from mlx_hyds.chat.request import ChatRequest, effort_level
from mlx_hyds.server.logprobs import Scored
from mlx_hyds.server.openai_completions import (
    CompletionBody,
    CompletionWriter,
    content_logprobs,
    finish_reason,
)
from mlx_hyds.server.reply import ReplyStream
from mlx_hyds.server.service import Job
from mlx_hyds.server.wire import (
    Fields,
    Json,
    JsonObject,
    List,
    Messages,
    ResponseFormat,
    openai_tool_choice,
    schema_of,
)

# A client's template options that are passed on. Others could replace the template itself.
_SWITCHES = ("drop_thinking", "preserved_thinking")


class Function(Fields):
    name: str
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False


def _checked_tool(tool: Any) -> Any:
    """Checks a tool, but keeps its fields and their order: the prompt shows them as they came."""
    function = tool.get("function", tool) if isinstance(tool, dict) else tool
    Function.model_validate(function)
    return {"type": "function", "function": function}


class ThinkingSwitch(Fields):
    """As DeepSeek's own API has it."""

    type: str = "enabled"


class ReasoningOptions(Fields):
    """As OpenRouter has it."""

    enabled: bool | None = None
    effort: str | None = None


class ChatBody(CompletionBody):
    messages: Messages[JsonObject]  # `chat.messages` knows the ways that clients spell them
    tools: List[Annotated[JsonObject, BeforeValidator(_checked_tool)]] = Field(default_factory=list)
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

    def jobs(self, default_effort: str | None) -> list[Job]:
        options = self.chat_template_kwargs
        chat = ChatRequest(
            self.messages,
            self.tools,
            openai_tool_choice(self.tool_choice),
            parallel_calls=self.parallel_tool_calls,
            response_format=schema_of(self.response_format),
            effort=self._effort(default_effort),
            continue_final=self.continue_final_message,
            template_options={name: bool(options[name]) for name in _SWITCHES if name in options},
        )
        return [self.job(chat, top_logprobs=self.alternatives(self.logprobs))]

    def _effort(self, default: str | None) -> str | None:
        """The request's own fields overrule the default, and its template options those."""
        given = self.thinking
        switch = given.type != "disabled" if isinstance(given, ThinkingSwitch) else given
        thinking = _first(switch, self.enable_thinking, self.reasoning.enabled)
        effort = self.reasoning_effort or self.reasoning.effort or None
        default = effort_level(effort, thinking=thinking, default=default)

        options: Json = self.chat_template_kwargs
        mode = {"thinking": True, "chat": False}.get(str(options.get("thinking_mode")))
        thinking = _first(options.get("enable_thinking"), options.get("thinking"), mode)
        effort = options.get("reasoning_effort") or None
        return effort_level(effort, thinking=thinking, default=default)


def _first(*switches: Any) -> Any:
    return next((switch for switch in switches if switch is not None), None)


class ChatWriter(CompletionWriter[ChatBody]):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def choice(self, reply: ReplyStream) -> Json:
        calls = [_call(part, part.text) for part in reply.calls()]
        message: Json = {"role": "assistant", "content": reply.text("content") or None}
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
                case Opened(ReplyPart(kind="call") as part):
                    call += 1
                    yield chunk({"tool_calls": [{"index": call, **_call(part, "")}]})
                case Delta(ReplyPart(kind="call"), text):
                    yield chunk({"tool_calls": [{"index": call, "function": {"arguments": text}}]})
                case Delta(part, text):
                    yield chunk({"reasoning" if part.kind == "reasoning" else "content": text})
        yield chunk({}, finish_reason(reply))


def _call(part: ReplyPart, arguments: str) -> Json:
    function = {"name": part.name, "arguments": arguments}
    return {"id": part.call_id, "type": "function", "function": function}
