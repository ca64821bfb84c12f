"""OpenAI's chat completions: POST /v1/chat/completions."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue

from mlx_hyds.chat.messages import Message, from_json
from mlx_hyds.chat.parser import Delta, Opened, ReplyPart
from mlx_hyds.chat.request import ANY_OBJECT, ChatRequest
from mlx_hyds.errors import InputError
from mlx_hyds.server.fields import unsupported
from mlx_hyds.server.logprobs import Scored
from mlx_hyds.server.openai_completions import (
    CompletionBody,
    CompletionWriter,
    content_logprobs,
    finish_reason,
)
from mlx_hyds.server.reply import ReplyStream
from mlx_hyds.server.service import Job, Service
from mlx_hyds.server.thinking import ThinkingBody
from mlx_hyds.server.wire import (
    Fields,
    Json,
    JsonObject,
    List,
    Messages,
    ResponseFormat,
    Verbosity,
    as_parts,
    openai_tool_choice,
    schema_of,
    spelled,
    verbosity_messages,
)


class Function(Fields):
    name: str
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False


def _checked_tool(tool: Any) -> Any:
    """Checks a tool, but keeps its fields and their order: the prompt shows them as they came."""
    if isinstance(tool, dict) and tool.get("type") not in (None, "function"):
        raise unsupported(f"a tool of type {tool['type']}")
    function = tool.get("function", tool) if isinstance(tool, dict) else tool
    Function.model_validate(function)
    return {"type": "function", "function": function}


JsonSchema = Annotated[
    JsonObject, BeforeValidator(lambda given: from_json(given) if isinstance(given, str) else given)
]


class StructuredOutputs(Fields):
    """As vLLM has it. We enforce only JSON."""

    model_config = ConfigDict(extra="forbid")

    json_: JsonSchema | None = spelled("json")
    json_object: bool = False


class ChatBody(ThinkingBody, CompletionBody):
    messages: Messages[JsonObject]  # `chat.messages` knows the ways that clients spell them
    tools: List[Annotated[JsonObject, BeforeValidator(_checked_tool)]] = Field(default_factory=list)
    tool_choice: JsonValue = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    guided_json: JsonSchema | None = spelled("guided_json", "json_schema")
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    verbosity: Verbosity = "medium"
    logprobs: bool = False
    include_reasoning: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def jobs(self, service: Service) -> list[Job]:
        last = self.messages[-1] if self.messages else {}
        # DeepSeek's API and Kimi's mark the message itself.
        begun = self.continue_final_message or bool(last.get("prefix") or last.get("partial"))
        if not (begun or self.add_generation_prompt):
            raise unsupported("add_generation_prompt: false without continue_final_message")
        for message in self.messages:
            _check_fields(message)
        chat = ChatRequest(
            [*verbosity_messages(self.verbosity), *map(_signed, self.messages)],
            self.tools,
            openai_tool_choice(self.tool_choice),
            parallel_calls=self.parallel_tool_calls,
            response_format=self._schema(),
            effort=self.effort(service.effort),
            continue_final=begun,
            template_options=self.template_options(),
            thinking_budget=self.budget(),
        )
        return [self.job(chat, top_logprobs=self.alternatives(self.logprobs))]

    def _schema(self) -> Json | None:
        structured = self.structured_outputs
        given = [schema_of(self.response_format), self.guided_json, structured.json_]
        given.append({} if structured.json_object else None)
        schemas = [schema or ANY_OBJECT for schema in given if schema is not None]
        if any(schema != schemas[0] for schema in schemas):
            raise InputError("response_format, guided_json and structured_outputs disagree")
        return schemas[0] if schemas else None


def _check_fields(message: Message) -> None:
    if message.get("audio"):
        raise unsupported("audio in a message")
    if message.get("role") not in ("system", "developer"):
        for name in ("tools", "response_format"):
            if message.get(name):
                raise unsupported(f"{name} in a message that is not the system's or a developer's")


def _signed(message: Message) -> Message:
    """A user's message, led by its `name`, for which neither format has a place."""
    match message:
        case {"role": "user", "name": str(name), "content": str() | list() as content} if name:
            return message | {"content": [f"{name}:", *as_parts(content)]}
    return message


class ChatWriter(CompletionWriter[ChatBody]):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def choice(self, reply: ReplyStream) -> Json:
        calls = [_call(part, part.text) for part in reply.calls()]
        message: Json = {"role": "assistant", "content": reply.text("content") or None}
        message |= self._reasoning(reply.text("reasoning"))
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
                case Delta(ReplyPart(kind="content"), text):
                    yield chunk({"content": text})
                case Delta(_, text) if reasoning := self._reasoning(text):
                    yield chunk(reasoning)
        yield chunk({}, finish_reason(reply))

    def _reasoning(self, text: str) -> Json:
        """By OpenRouter's name, and by DeepSeek's."""
        wanted = self.body.include_reasoning and not self.body.reasoning.exclude
        return {"reasoning": text, "reasoning_content": text} if text and wanted else {}


def _call(part: ReplyPart, arguments: str) -> Json:
    function = {"name": part.name, "arguments": arguments}
    return {"id": part.call_id, "type": "function", "function": function}
