"""What every API's request is read with: a `Body`, and the types of its fields."""

import json
from abc import ABC, abstractmethod
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from mlx_hyds.chat.messages import Message, function_of
from mlx_hyds.chat.request import ANY_OBJECT, Tool, ToolChoice
from mlx_hyds.engine.options import Penalties
from mlx_hyds.errors import InputError
from mlx_hyds.server.fields import check_unread, log_unknown, unsupported
from mlx_hyds.server.service import Input, Job, Service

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


TokenId = Annotated[str, Field(pattern="^-?[0-9]{1,10}$")]
Verbosity = Literal["low", "medium", "high"]
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


def _refuse_if_set(value: Any) -> None:
    if value:
        raise unsupported("this")


Unsupported = Annotated[Any, AfterValidator(_refuse_if_set)]
NONE_FOR_MINUS_ONE = AfterValidator(lambda number: None if number == -1 else number)


def spelled(*names: str) -> Any:
    """A field that clients know by several names, of which the first that is given counts."""
    return Field(None, validation_alias=AliasChoices(*names))


def known(*types: str) -> AfterValidator:
    """Refuses any other `type` by its name, which a `Literal` would not say."""

    def check(name: str) -> str:
        if name not in types:
            raise unsupported(name)
        return name

    return AfterValidator(check)


def as_parts(content: Any) -> Any:
    """Content as a list of parts. Every API takes a string for a single part of text."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if isinstance(content, list):
        return [as_parts(part)[0] if isinstance(part, str) else part for part in content]
    return [content] if isinstance(content, dict) else content


class Fields(BaseModel):
    """A JSON object in a request. Types are strict."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class Settings(Fields):
    """An object of settings, of which those that we do not read are logged."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _log_unread(self) -> Self:
        log_unknown(_unread(self))
        return self


class NoChatMessage(Fields):
    """A message in another API. What only chat completions keep beside the content is refused."""

    tool_calls: Unsupported = None
    function_call: Unsupported = None


class Schema(Fields):
    schema_: JsonObject | None = Field(default=None, alias="schema")
    description: str = ""

    def described(self) -> Json | None:
        """The schema, which is all that the model sees, with what it is for."""
        if not (self.schema_ and self.description):
            return self.schema_
        about = dict.fromkeys([self.description, str(self.schema_.get("description", ""))])
        return self.schema_ | {"description": "\n".join(filter(None, about))}


class ResponseFormat(Schema):
    """Chat completions have the schema inside `json_schema`, and the others beside `type`."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    name: str = "response"
    json_schema: Schema = Field(default_factory=Schema)

    @model_validator(mode="before")
    @classmethod
    def _is_of_a_known_kind(cls, data: Any) -> Any:
        """With no `type`, a format of another kind would pass for none at all."""
        if isinstance(data, dict):
            given = [name for name, value in data.items() if value is not None]
            if given and not {"type", "schema", "json_schema"} & {*given}:
                raise unsupported(f"a format with {given[0]} and no type")
        return data


def schema_of(wanted: ResponseFormat | None) -> Json | None:
    """As a `ChatRequest.response_format`."""
    if wanted is None or wanted.type == "text" or not wanted.model_fields_set:
        return None
    return wanted.json_schema.described() or wanted.described() or ANY_OBJECT


def verbosity_messages(verbosity: Verbosity) -> list[Message]:
    """Neither model has such a setting, so it is asked for in words."""
    return [] if verbosity == "medium" else [{"role": "system", "content": _VERBOSITY[verbosity]}]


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
        case {"tools": list(tools)} if choice.get("mode", "auto") in ("auto", "none", "required"):
            return ToolChoice(choice.get("mode", "auto"), [function_of(x)["name"] for x in tools])
    raise InputError(
        f"tool_choice must be auto, none, required, a function or allowed_tools, not {choice!r:.80}"
    )


class Body(Fields, ABC):
    """The body of a request, with the fields that all formats share."""

    model_config = ConfigDict(extra="allow")  # for `Penalties`, which checks its own

    model: Annotated[str, Field(max_length=1024)] = ""  # any name gets the one model
    stream: bool = False
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    max_tokens: Annotated[int, NONE_FOR_MINUS_ONE] | None = spelled(
        "max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens", "n_predict"
    )
    seed: Annotated[int, NONE_FOR_MINUS_ONE] | None = None
    stop: Stops | None = spelled("stop_sequences", "stop")
    logit_bias: dict[TokenId, float] = Field(default_factory=dict)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            value = json.loads(data)  # pydantic's parser refuses an emoji that a client cut in half
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not JSON: {error}") from None
        try:
            body = cls.model_validate(value)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"])) or "the body"
            why = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            why = why.removeprefix("Value error, ")
            raise InputError(f"{place:.200}: {why:.400}") from None
        check_unread(_unread(body))
        return body

    def sampling(self) -> Json:
        """The changes to the server's `Sampling`."""
        top_k = 0 if self.top_k == -1 else self.top_k
        return {"temp": self.temperature, "top_p": self.top_p, "top_k": top_k, "min_p": self.min_p}

    def penalties(self) -> Penalties:
        extra = self.model_extra or {}
        given = {ours: extra[name] for name, ours in _PENALTIES.items() if name in extra}
        return Penalties({int(token): bias for token, bias in self.logit_bias.items()}, **given)

    def job(self, prompt: Input, **options: Any) -> Job:
        limits: Json = {"max_tokens": self.max_tokens, "seed": self.seed, "stops": self.stop or ()}
        return Job(prompt, self.sampling(), self.penalties(), **limits, **options)

    @abstractmethod
    def jobs(self, service: Service) -> list[Job]:
        """What to generate. Only a text completion can ask for more than one reply."""


# mlx-lm's names, and llama.cpp's for two of them.
_PENALTIES = {"repeat_penalty": "repetition_penalty", "repeat_last_n": "repetition_context_size"}
_PENALTIES |= {field.name: field.name for field in fields(Penalties)}


def _unread(given: Fields) -> Json:
    read = _names_read(type(given))
    return {name: value for name, value in (given.model_extra or {}).items() if name not in read}


@cache
def _names_read(kind: type[Fields]) -> set[Any]:
    aliases = (field.validation_alias for field in kind.model_fields.values())
    choices = (alias.choices for alias in aliases if isinstance(alias, AliasChoices))
    return set(kind.model_fields).union(*choices, _PENALTIES if issubclass(kind, Body) else ())
