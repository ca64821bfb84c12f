"""The fields of a request that mlx-lm's server would ignore, or die of."""

import re
from dataclasses import dataclass, field
from typing import Any

from mlx_hyds.chat.messages import function_of, normalized
from mlx_hyds.errors import InputError

Body = dict[str, Any]


@dataclass
class Chat:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    template_options: dict[str, Any] = field(default_factory=dict)
    forced_call: str | None = None  # the function that the reply must call; "" for any
    single_call: bool = False


def tidy(body: Body) -> Body:
    """Clients send null for "your default", and -1 for no top-k or no seed."""
    body = {key: value for key, value in body.items() if value is not None}
    if body.get("top_k") == -1:
        body["top_k"] = 0
    if body.get("seed") == -1:
        del body["seed"]
    if isinstance(body.get("stream_options"), dict):
        body["stream_options"].setdefault("include_usage", False)
    return body


def check_types(body: Body) -> None:
    _typed(body, "stream_options", dict)
    _typed(body, "prompt", str)
    for word in _typed(body, "stop", str, list) or ():
        if not isinstance(word, str) or re.search("[\ud800-\udfff]", word):
            raise InputError("stop must be a string or a list of strings, of whole characters")
    biases = _typed(body, "logit_bias", dict) or {}
    if not all(isinstance(bias, int | float) for bias in biases.values()):
        raise InputError("logit_bias must map token ids to numbers")
    for name in ("adapters", "functions"):
        if name in body:
            raise InputError(f"the field {name} is not supported")


def check_ranges(body: Body, vocabulary: int) -> None:
    """Call it after mlx-lm's own validation, which checks the types of the numbers."""
    if body.get("n", 1) != 1:
        raise InputError("n must be 1: send one request for each completion")
    if not 0 <= body.get("seed", 0) < 2**64:
        raise InputError("seed must be from 0 to 2^64 - 1, or -1 for none")
    if body.get("top_k", 0) >= vocabulary:
        raise InputError(f"top_k must be less than the vocabulary, {vocabulary:,}")
    if body.get("xtc_threshold", 0) > 0.5:
        raise InputError("xtc_threshold must be at most 0.5")
    if not all(0 <= int(token) < vocabulary for token in body.get("logit_bias", ())):
        raise InputError(f"logit_bias has a token id outside the vocabulary of {vocabulary:,}")


def read_chat(body: Body) -> Chat:
    chat = Chat(normalized(_typed(body, "messages", list) or []), _typed(body, "tools", list))
    for message in chat.messages:
        # OpenAI's newer name for system text. DeepSeek's role of that name is soon forgotten.
        if message["role"] == "developer":
            message["role"] = "system"
    options = chat.template_options
    if "reasoning_effort" in body:
        options["reasoning_effort"] = _typed(body, "reasoning_effort", str)
    if thinking := _typed(body, "thinking", dict):  # as DeepSeek's own API has it
        options["enable_thinking"] = thinking.get("type") != "disabled"
    if response_format := _response_format(body):
        options["response_format"] = response_format
    options.update(_typed(body, "chat_template_kwargs", dict) or {})
    _choose_tools(chat, body.get("tool_choice", "auto"))
    chat.single_call = body.get("parallel_tool_calls") is False
    return chat


def _response_format(body: Body) -> Any:
    match _typed(body, "response_format", dict):
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"strict": True}}:
            raise InputError("a response format is asked of the model, not enforced: drop strict")
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema
        case {"type": "json_object"}:
            return {"type": "json_object"}
    raise InputError("response_format must be text, json_object, or json_schema with a schema")


def _choose_tools(chat: Chat, choice: Any) -> None:
    names = [function_of(tool)["name"] for tool in chat.tools or ()]
    match choice:
        case "auto":
            return
        case "none":
            chat.tools = None
            return
        case "required" if names:
            chat.forced_call = ""
        case {"function": {"name": name}} if name in names:
            chat.forced_call, chat.single_call = name, True
            # Or the model might go on from the name to a longer one.
            chat.tools = [tool for tool in chat.tools or () if function_of(tool)["name"] == name]
        case _:
            raise InputError("tool_choice must be auto or none, or ask for a tool that tools lists")
    # The call is forced by beginning it in the prompt, which leaves no place to reason.
    chat.template_options["enable_thinking"] = False


def _typed(body: Body, name: str, *types: type) -> Any:
    if name in body and not isinstance(body[name], types):
        raise InputError(f"{name} must be of type {' or '.join(t.__name__ for t in types)}")
    return body.get(name)
