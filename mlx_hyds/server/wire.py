"""What every wire format is made of: a `Body` to read the request, and a `Writer` to answer it."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from mlx_hyds.chat.messages import function_of
from mlx_hyds.chat.request import ANY_OBJECT, Tool, ToolChoice
from mlx_hyds.errors import InputError
from mlx_hyds.server.reply import ReplyStream
from mlx_hyds.server.service import Job

MAX_STOPS = 256
MAX_STOP_LENGTH = 4096
MAX_MESSAGES = 50_000  # each takes time to read, even if it is empty

T = TypeVar("T")
Json = dict[str, Any]
JsonObject = dict[str, JsonValue]  # in a request: pydantic bounds its depth, and refuses NaN
List = Annotated[list[T], Field(fail_fast=True)]
Messages = Annotated[List[T], Field(max_length=MAX_MESSAGES)]
Stops = Annotated[
    List[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


def as_parts(content: Any) -> Any:
    """Content as a list of parts. Every API takes a string for a single part of text."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if isinstance(content, list):
        return [as_parts(part)[0] if isinstance(part, str) else part for part in content]
    return [content] if isinstance(content, dict) else content


class Fields(BaseModel):
    """A JSON object in a request. Types are strict, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class Schema(Fields):
    schema_: JsonObject | None = Field(default=None, alias="schema")


class ResponseFormat(Schema):
    """Chat completions have the schema inside `json_schema`, and the others beside `type`."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: Schema = Field(default_factory=Schema)


def schema_of(wanted: ResponseFormat | None) -> Json | None:
    """As a `ChatRequest.response_format`."""
    if wanted is None or wanted.type == "text" or not wanted.model_fields_set:
        return None
    return wanted.json_schema.schema_ or wanted.schema_ or ANY_OBJECT


def function_tool(name: str, description: str, parameters: Json, **flags: bool) -> Tool:
    """The `flags` are `strict` and `defer_loading`."""
    function: Json = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {k: v for k, v in flags.items() if v}}


def openai_tool_choice(choice: Any) -> ToolChoice:
    """Chat completions nest a choice under the name of its type, and the Responses API does not."""
    match choice:
        case "auto" | "none" | "required":
            return ToolChoice(choice)
        case {"function": {"name": str(name)}} | {"type": "function" | "custom", "name": str(name)}:
            return ToolChoice("required", [name])
        case {"allowed_tools": dict(allowed)}:
            return openai_tool_choice(allowed)
        case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
            return ToolChoice(mode, [function_of(tool)["name"] for tool in tools])
    raise InputError("tool_choice must be auto, none, required, a tool or allowed_tools")


class Body(Fields, ABC):
    """The body of a request, with the fields that all formats share."""

    model: Annotated[str, Field(max_length=1024)] = ""  # any name gets the one model
    stream: bool = False
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            value = json.loads(data)  # pydantic's parser refuses an emoji that a client cut in half
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not JSON: {error}") from None
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"])) or "the body"
            why = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            raise InputError(f"{place:.200}: {why:.400}") from None

    def sampling(self) -> Json:
        """The changes to the server's `Sampling`."""
        top_k = 0 if self.top_k == -1 else self.top_k
        return {"temp": self.temperature, "top_p": self.top_p, "top_k": top_k, "min_p": self.min_p}

    @abstractmethod
    def jobs(self, default_effort: str | None) -> list[Job]:
        """What to generate. Only a text completion can ask for more than one reply."""


B = TypeVar("B", bound=Body)


class Writer(ABC, Generic[B]):
    """Answers one request, whole or as server-sent events."""

    def __init__(self, body: B) -> None:
        self.body = body

    @abstractmethod
    def whole(self, replies: Sequence[ReplyStream]) -> Json:
        """The response, once the replies have ended."""

    @abstractmethod
    def stream(self, replies: Sequence[ReplyStream]) -> AsyncIterator[str]:
        """The events of the response, as the replies are generated."""

    @abstractmethod
    def keep_alive(self) -> str:
        """An event that says nothing, for a client that would take silence for a dead server."""

    @abstractmethod
    def failure(self, error: Exception) -> str:
        """The last event of a stream that failed."""

    def reports_in_stream(self, error: Exception) -> bool:
        """Whether a client learns of this refusal by a `failure` event, not by the status."""
        return False


def to_wire(value: Json) -> str:
    """JSON in ASCII, which can carry any string that a request brought."""
    return json.dumps(value, separators=(",", ":"))


def data_event(value: Json) -> str:
    return f"data: {to_wire(value)}\n\n"


def named_event(kind: str, /, **fields: Any) -> str:
    return f"event: {kind}\n" + data_event({"type": kind, **fields})


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
