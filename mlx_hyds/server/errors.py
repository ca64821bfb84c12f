"""Errors in each API's shape. Agents match the words for a prompt that is too long, and compact."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from mlx_hyds.chat.parser import AmbiguousCalls
from mlx_hyds.errors import ContextOverflow, GarbageError, InputError, Unavailable
from mlx_hyds.server.wire import Json
from mlx_hyds.server.writer import to_wire

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "api_error",
}


def status_and_message(error: Exception) -> tuple[int, str]:
    """What a client is told. A fault of ours may name a path, so its text goes only to the log."""
    match error:
        case InputError():
            return 400, str(error)
        case GarbageError() | AmbiguousCalls():
            return 500, str(error)
        case Unavailable():
            return 503, str(error)
        case HTTPException():
            return error.status_code, error.detail
    return 500, f"the server failed with {type(error).__name__}: see its log"


def openai_error(error: Exception) -> Json:
    status, message = status_and_message(error)
    code = "invalid_api_key" if status == 401 else None
    if isinstance(error, ContextOverflow):
        code = "context_length_exceeded"
        message = (
            f"This model's maximum context length is {error.limit} tokens. However, your messages "
            f"resulted in {error.tokens} tokens. Please reduce the length of the messages. "
            f"({message})"
        )
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"message": message, "type": kind, "param": None, "code": code}


def anthropic_error(error: Exception) -> Json:
    status, message = status_and_message(error)
    if isinstance(error, ContextOverflow):
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum ({message})"
    return {"type": _ANTHROPIC_TYPES.get(status, "invalid_request_error"), "message": message}


def json_response(value: Json, status: int = 200, **options: Any) -> Response:
    return Response(to_wire(value), status, media_type="application/json", **options)


def error_response(path: str, error: Exception) -> Response:
    """The error as the API at that path would give it."""
    body: Json = {"error": openai_error(error)}
    if path.startswith("/v1/messages"):
        body = {"type": "error", "error": anthropic_error(error)}
    headers = error.headers if isinstance(error, HTTPException) else None
    return json_response(body, status_and_message(error)[0], headers=headers)
