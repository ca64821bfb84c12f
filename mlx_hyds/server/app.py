"""The routes, and the line that is logged as each request ends."""

import logging
import time
from dataclasses import dataclass
from functools import partial
from typing import get_args
from urllib.parse import quote

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlx_hyds.errors import InputError
from mlx_hyds.server import anthropic, openai_chat, openai_responses, openai_text
from mlx_hyds.server.access import Access, AccessMiddleware
from mlx_hyds.server.activity import Phase
from mlx_hyds.server.errors import error_response, json_response
from mlx_hyds.server.exchange import EVENT_STREAM, Exchange
from mlx_hyds.server.metrics import Metrics
from mlx_hyds.server.service import Service
from mlx_hyds.server.wire import Body, Json
from mlx_hyds.server.writer import Writer

MAX_BODY_BYTES = 128 * 2**20  # agents resend every screenshot of a conversation
POLLED = ("/health", "/metrics")  # which would fill the log

FORMATS: dict[str, tuple[type[Body], type[Writer]]] = {
    "/v1/chat/completions": (openai_chat.ChatBody, openai_chat.ChatWriter),
    "/chat/completions": (openai_chat.ChatBody, openai_chat.ChatWriter),
    "/v1/completions": (openai_text.TextBody, openai_text.TextWriter),
    "/v1/responses": (openai_responses.ResponsesBody, openai_responses.ResponsesWriter),
    "/v1/messages": (anthropic.MessagesBody, anthropic.MessagesWriter),
}

log = logging.getLogger(__package__)


def create_app(service: Service, access: Access) -> Starlette:
    routes = [
        Route(path, partial(_generate, service, *wire_format), methods=["POST"])
        for path, wire_format in FORMATS.items()
    ]
    routes += [
        Route("/v1/messages/count_tokens", partial(_count_tokens, service), methods=["POST"]),
        Route("/v1/models", partial(_models, service)),
        Route("/v1/models/{name:path}", partial(_models, service)),
        Route("/health", partial(_health, service)),
        Route("/metrics", partial(_metrics, service)),
    ]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=access.allowed_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
    )
    logged = Middleware(LogMiddleware, service.activity.metrics)
    return Starlette(
        routes=routes,
        middleware=[logged, cors, Middleware(AccessMiddleware, access)],
        exception_handlers=dict.fromkeys((InputError, HTTPException, Exception), _refuse),
    )


async def _refuse(request: Request, error: Exception) -> Response:
    request.state.refusal = type(error).__name__  # its message may quote the request
    return error_response(request.scope["path"], error)


async def _generate(
    service: Service, body_type: type[Body], writer_type: type[Writer], request: Request
) -> Response:
    body = await run_in_threadpool(body_type.parse, await _read(request))
    body.model = body.model or service.name
    writer = writer_type(body, service)
    try:
        jobs = await run_in_threadpool(body.jobs, service)
        replies = await service.start(jobs, streamed=body.stream)
    except InputError as error:
        if not writer.reports_in_stream(error):
            raise
        request.state.refusal = type(error).__name__
        return Response(writer.failure(error), headers=EVENT_STREAM)
    request.state.replies = replies
    return Exchange(writer, replies)


async def _count_tokens(service: Service, request: Request) -> Response:
    def count(data: bytes) -> int:
        return service.count_tokens(anthropic.MessagesBody.parse(data).chat(service.effort))

    return json_response({"input_tokens": await run_in_threadpool(count, await _read(request))})


async def _read(request: Request) -> bytes:
    """The body. Starlette's own limit would answer in a shape that no client shows."""
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            chunks.append(chunk)
            size += len(chunk)
            if size > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    except ClientDisconnect:
        raise InputError("the client left before it had sent the body") from None
    return b"".join(chunks)


async def _models(service: Service, request: Request) -> Response:
    """The one model, with the fields of OpenAI's listing and of Anthropic's."""
    model: Json = {
        "id": service.name,
        "object": "model",
        "created": service.started,
        "owned_by": "mlx_hyds",
        "max_model_len": service.context,
        "type": "model",
        "display_name": service.name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(service.started)),
        "lifecycle": "active",
        "max_input_tokens": service.context,
    }
    if request.path_params.get("name"):
        return json_response(model)
    return json_response({"object": "list", "data": [model], "has_more": False})


async def _health(service: Service, request: Request) -> Response:
    if service.engine.failure is not None:
        return json_response({"status": "unavailable"}, 503)
    return json_response({"status": "ok"})


async def _metrics(service: Service, request: Request) -> Response:
    metrics = service.activity.metrics
    for phase in get_args(Phase):
        metrics.requests.labels(phase).set(service.activity.count(phase))
    for kind, size in service.engine.memory_use()._asdict().items():
        metrics.memory.labels(kind).set(size)
    metrics.loaded.set(service.engine.loaded)
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(metrics.registry), headers={"content-type": content_type})


@dataclass
class LogMiddleware:
    """Logs and counts each response, with its speeds and none of its text."""

    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), 500
        state = scope.setdefault("state", {})

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, note_status)
        finally:
            if scope["path"] not in POLLED:
                path = scope["path"] if scope["path"] in FORMATS else "other"
                self.metrics.responses.labels(path, status).inc()
                line = f"{scope['method']} {quote(scope['path']):.80} {status}"
                outcome = "; ".join(reply.summary() for reply in state.get("replies", ()))
                seconds = time.monotonic() - began
                log.info("%s in %.1f s  %s", line, seconds, state.get("refusal", outcome))
