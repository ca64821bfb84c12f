"""Sends the answer to one request, and ends its generation if the client leaves."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlx_hyds.errors import InputError
from mlx_hyds.server.errors import error_response, json_response
from mlx_hyds.server.reply import ReplyStream
from mlx_hyds.server.writer import Writer

KEEP_ALIVE_SECONDS = 2.0  # a stream is silent for twice this at most
CLIENT_LEFT = 499  # nginx's status, which only the log sees
EVENT_STREAM = {"content-type": "text/event-stream", "cache-control": "no-cache"}

log = logging.getLogger(__package__)


class Exchange(Response):
    """The response to a request whose replies the engine has begun."""

    def __init__(self, writer: Writer, replies: Sequence[ReplyStream]) -> None:
        self.writer, self.replies = writer, replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with _in_background(self._cancel_on_disconnect(receive)):
                if self.writer.body.stream:
                    await self._stream(send)
                else:
                    await (await self._whole(scope["path"]))(scope, receive, send)
        finally:
            self._cancel()

    def _cancel(self) -> None:
        for reply in self.replies:
            reply.cancel(CLIENT_LEFT, "the client has left")

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    async def _whole(self, path: str) -> Response:
        try:
            for reply in self.replies:
                async for _ in reply:
                    pass
            return json_response(self.writer.whole(self.replies))
        except Exception as error:
            log_fault(error)
            return error_response(path, error)

    async def _stream(self, send: Send) -> None:
        silent = True

        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def keep_alive() -> None:
            nonlocal silent
            while True:
                silent = True
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if silent:
                    await write(self.writer.keep_alive())

        headers = [(name.encode(), value.encode()) for name, value in EVENT_STREAM.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        last = ""
        with _in_background(keep_alive()):
            try:
                async for event in self.writer.stream(self.replies):
                    await write(event)
                    silent = False
            except Exception as error:
                log_fault(error)
                last = self.writer.failure(error)
        await write(last, more=False)


def log_fault(error: Exception) -> None:
    """Logs the traceback of an error that was not the request's own fault."""
    if not isinstance(error, InputError | HTTPException):
        log.error("a request failed", exc_info=error)


@contextmanager
def _in_background(coroutine: Any) -> Iterator[None]:
    task = asyncio.create_task(coroutine)
    try:
        yield
    finally:
        task.cancel()
