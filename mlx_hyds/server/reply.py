"""One reply as it is generated: the engine's tokens, parsed into blocks of three kinds."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from starlette.exceptions import HTTPException

from mlx_hyds.chat import events as parsed
from mlx_hyds.chat.prompt import Prompt
from mlx_hyds.engine import events as generated
from mlx_hyds.engine.engine import Engine
from mlx_hyds.server.job import Chat, Job
from mlx_hyds.server.logprobs import Scored, Scorer

Kind = Literal["reasoning", "text", "call"]
Finish = Literal["stop", "stop_string", "tool_calls", "length", "interrupted"]


@dataclass
class ReplyPart:
    """A run of reasoning or of text, or a tool call, whose text is its arguments as JSON."""

    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    arguments: dict[str, Any] | None = None  # once a call is complete

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def broken(self) -> bool:
        """Whether this is a call that was cut off or unreadable. Its raw text is the next block."""
        return self.kind == "call" and self.arguments is None


class Opened(NamedTuple):
    block: ReplyPart


class Delta(NamedTuple):
    block: ReplyPart
    text: str


class Closed(NamedTuple):
    block: ReplyPart


Event = Opened | Delta | Closed | Scored  # a token is `Scored` before its text comes


class ReplyStream:
    """Iterating gives the events, and raises if generation fails. The totals are final after that.

    Tokens are parsed as they arrive, whether or not anyone reads the events. So a client that
    stops reading holds nobody up, and its reply still ends at its stop string.
    """

    def __init__(self, job: Job, prompt: Prompt, scorer: Scorer, streamed: bool) -> None:
        self.blocks: list[ReplyPart] = []
        self.scored: list[Scored] = []
        self.finish: Finish = "interrupted"
        self.prompt_tokens = len(prompt.tokens)
        self.cached_tokens = self.reply_tokens = self.reasoning_tokens = 0
        self._tokens, self._scorer = prompt.tokens, scorer
        self._thinking = prompt.thinking
        self._single_call = isinstance(job.input, Chat) and not job.input.parallel_calls
        self._parser = prompt.parser(
            stop=job.stops, streamed=streamed, single_call=self._single_call
        )
        self._open: ReplyPart | None = None
        self._statistics = generated.Statistics()
        self._error: Exception | None = None
        self._wants_tokens = True
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        if job.echo:
            self._add(
                "text", job.input if isinstance(job.input, str) else scorer.text(self._tokens)
            )

    def submit(self, engine: Engine, request: generated.Request) -> None:
        self._ticket = engine.submit(request, self._listen)

    def cancel(self, status: int, reason: str) -> None:
        """Ends a reply that is still being generated, with an error for whoever reads it."""
        self._fail(HTTPException(status, reason))

    async def __aiter__(self) -> AsyncIterator[Event]:
        while (event := await self._events.get()) is not None:
            yield event
        if self._error is not None:
            raise self._error

    @property
    def stop_string(self) -> str | None:
        return self._parser.stopped

    def whole_blocks(self) -> list[ReplyPart]:
        """The blocks without the broken calls, which only a stream cannot take back."""
        return [block for block in self.blocks if not block.broken]

    def text(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def summary(self) -> str:
        speeds = self._statistics
        return (
            f"prompt {self.prompt_tokens:,} tokens ({self.cached_tokens:,} cached) at "
            f"{speeds.prefill_speed:,.0f}/s, reply {self.reply_tokens:,} tokens at "
            f"{speeds.decode_speed:,.1f}/s, {self.finish}"
        )

    def _listen(self, event: generated.Event) -> None:
        """Runs on the engine's thread, which outlives the event loop when the server stops."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._receive, event)

    def _receive(self, event: generated.Event) -> None:
        try:
            match event:
                case generated.Token() if self._wants_tokens:
                    self._take(event)
                case generated.Progress():
                    self.cached_tokens = event.reused
                case generated.PromptLogprobs(logprobs):
                    for token, scores in zip(self._tokens, [None, *logprobs], strict=True):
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
        self.reply_tokens += 1
        if token.logprobs is not None:
            self._score(token.id, token.logprobs)
        self._parse(self._parser.feed(token.text, token.id))
        self.reasoning_tokens += self._thinking
        if self.stop_string is not None:
            self._end("stop")

    def _parse(self, events: Iterable[parsed.Event]) -> None:
        for event in events:
            self._thinking = isinstance(event, parsed.Reasoning)
            match event:
                case parsed.Reasoning(text):
                    self._add("reasoning", text)
                case parsed.Content(text):
                    self._add("text", text)
                case parsed.CallStart(call_id, name):
                    self._switch_to(ReplyPart("call", call_id, name))
                case parsed.CallArguments(text):
                    self._add("call", text)
                case parsed.CallEnd(call):
                    self.blocks[-1].arguments = call["arguments"]
                    self._switch_to(None)
                    if self._single_call:
                        self.finish = "tool_calls"
                        self._stop_generating()
                        return

    def _end(self, reason: generated.FinishReason) -> None:
        if self._wants_tokens:
            if reason == "interrupted":
                self.cancel(503, "the server is shutting down")
                return
            self._parse(self._parser.finish(cut_off=reason == "length"))
            self._switch_to(None)
        if self._wants_tokens:  # unless that brought the single call
            self._stop_generating()
            called = any(block.arguments is not None for block in self.blocks)
            if reason == "length" and self.stop_string is None:
                self.finish = "length"
            elif called:
                self.finish = "tool_calls"
            else:
                self.finish = "stop" if self.stop_string is None else "stop_string"

    def _fail(self, error: Exception) -> None:
        if self._wants_tokens:
            self._error = error
            self._stop_generating()

    def _stop_generating(self) -> None:
        self._wants_tokens = False
        self._ticket.cancel()

    def _score(self, token: int, logprobs: generated.Logprobs | None) -> None:
        self.scored.append(self._scorer(token, logprobs))
        self._events.put_nowait(self.scored[-1])

    def _add(self, kind: Kind, text: str) -> None:
        if self._open is None or self._open.kind != kind:
            self._switch_to(ReplyPart(kind))
        self.blocks[-1].pieces.append(text)
        self._events.put_nowait(Delta(self.blocks[-1], text))

    def _switch_to(self, block: ReplyPart | None) -> None:
        if self._open is not None:
            self._events.put_nowait(Closed(self._open))
        self._open = block
        if block is not None:
            self.blocks.append(block)
            self._events.put_nowait(Opened(block))
