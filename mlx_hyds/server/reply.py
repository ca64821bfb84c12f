"""One reply as it is generated: carries the engine's tokens to an assembler on the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

from starlette.exceptions import HTTPException

from mlx_hyds.chat.parser import Closed, Delta, Opened, ReplyAssembler, ReplyParser
from mlx_hyds.engine import events as generated
from mlx_hyds.engine.engine import Engine
from mlx_hyds.server.activity import Task
from mlx_hyds.server.logprobs import Scored, Scorer

Event = Opened | Delta | Closed | Scored  # a token is `Scored` before its text comes


class ReplyStream(ReplyAssembler):
    """Iterating gives the events, and raises if generation fails. The totals are final after that.

    Tokens are parsed as they arrive, whether or not anyone reads the events. So a client that
    stops reading holds nobody up, and its reply still ends at its stop string.
    """

    task: Task  # set once it is submitted, before any event can come

    def __init__(self, parser: ReplyParser, request: generated.Request, scorer: Scorer) -> None:
        super().__init__(parser)
        self.scored: list[Scored] = []
        self.prompt_tokens, self.cached_tokens = len(request.tokens), 0
        self._request, self._scorer = request, scorer
        self._statistics = generated.Statistics()
        self._error: Exception | None = None
        self._wants_tokens = True
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def submit(self, engine: Engine, echo: str | None) -> None:
        """Starts generating. The reply begins with `echo`, if there is one."""
        if echo is not None:
            self._send(self.echo(echo))
        self._ticket = engine.submit(self._request, self._listen)

    def cancel(self, status: int, reason: str) -> None:
        """Ends a reply that is still being generated, with an error for whoever reads it."""
        self._fail(HTTPException(status, reason))

    async def __aiter__(self) -> AsyncIterator[Event]:
        while (event := await self._events.get()) is not None:
            yield event
        if self._error is not None:
            raise self._error

    def summary(self) -> str:
        speeds = self._statistics
        return (
            f"#{self.task.number} prompt {self.prompt_tokens:,} tokens "
            f"({self.cached_tokens:,} cached) at {speeds.prefill_speed:,.0f}/s, "
            f"reply {self.tokens:,} tokens at {speeds.decode_speed:,.1f}/s, {self.ending}"
        )

    def _listen(self, event: generated.Event) -> None:
        """Runs on the engine's thread, which outlives the event loop when the server stops."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._receive, event)

    def _receive(self, event: generated.Event) -> None:
        try:
            self.task.receive(event)
            match event:
                case generated.Token() if self._wants_tokens:
                    self._take(event)
                case generated.Progress():
                    self.cached_tokens = event.reused
                case generated.PromptLogprobs(logprobs):
                    for token, scores in zip(self._request.tokens, [None, *logprobs], strict=True):
                        self._score(token, scores)
                case generated.Done(statistics):
                    self._statistics, self.cached_tokens = statistics, statistics.reused_tokens
                    self._end(statistics.finish_reason)
                case generated.Failed(error):
                    self._fail(error)
        except Exception as error:  # left to the event loop, it would leave the client waiting
            self._fail(error)
        if isinstance(event, generated.Done | generated.Failed):
            self._events.put_nowait(None)

    def _take(self, token: generated.Token) -> None:
        if token.logprobs is not None:
            self._score(token.id, token.logprobs)
        self._send(self.feed(token.text, token.id))
        if self.parser.ended:
            self._end("stop")

    def _end(self, reason: generated.FinishReason) -> None:
        if reason == "interrupted":
            self.cancel(503, "the server is shutting down")
        elif self._wants_tokens:
            self._send(self.finish(cut_off=reason == "length"))
            self._stop_generating()

    def _fail(self, error: Exception) -> None:
        if self._wants_tokens:
            self._error = error
            self._stop_generating()

    def _stop_generating(self) -> None:
        self._wants_tokens = False
        self._ticket.cancel()

    def _score(self, token: int, logprobs: generated.Logprobs | None) -> None:
        self.scored.append(self._scorer(token, logprobs))
        self._send(self.scored[-1:])

    def _send(self, events: Iterable[Event]) -> None:
        for event in events:
            self._events.put_nowait(event)
