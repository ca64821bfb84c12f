"""OpenAI's text completions: POST /v1/completions."""

import codecs
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from mlx_hyds.chat.parser import Delta
from mlx_hyds.server.logprobs import Scored
from mlx_hyds.server.openai_completions import (
    CompletionBody,
    CompletionWriter,
    content_logprobs,
    finish_reason,
)
from mlx_hyds.server.reply import ReplyStream
from mlx_hyds.server.service import Job, Service
from mlx_hyds.server.wire import (
    Json,
    List,
)

MAX_PROMPTS = 2048


def _as_prompts(prompt: Any) -> Any:
    tokens = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
    return [prompt] if tokens or isinstance(prompt, str) else prompt


class TextBody(CompletionBody):
    prompt: Annotated[
        List[str | List[Annotated[int, Field(ge=0, lt=2**31)]]],
        Field(min_length=1, max_length=MAX_PROMPTS),
        BeforeValidator(_as_prompts),
    ]
    echo: bool = False
    logprobs: int | bool = False  # how many alternatives; mlx-lm's clients send true

    def jobs(self, service: Service) -> list[Job]:
        top = self.alternatives(self.logprobs) if isinstance(self.logprobs, bool) else self.logprobs
        return [self.job(prompt, top_logprobs=top, echo=self.echo) for prompt in self.prompt]


class Offsets:
    """Where each token begins in the text, in characters."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def place(self, token: Scored) -> int:
        start = self._length
        self._length += len(self._decoder.decode(token.bytes))
        return start


class TextWriter(CompletionWriter[TextBody]):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    def choice(self, reply: ReplyStream) -> Json:
        return self._choice(reply.text("content"), reply.scored, Offsets(), finish_reason(reply))

    async def choice_chunks(self, reply: ReplyStream) -> AsyncIterator[Json]:
        scored: list[Scored] = []
        offsets = Offsets()
        async for event in reply:
            if isinstance(event, Scored):
                scored.append(event)
            elif isinstance(event, Delta):
                yield self._choice(event.text, scored, offsets, None)
                scored = []
        yield self._choice("", scored, offsets, finish_reason(reply))

    def _choice(
        self, text: str, tokens: Sequence[Scored], offsets: Offsets, finish: str | None
    ) -> Json:
        logprobs = None
        if tokens and isinstance(self.body.logprobs, bool):
            logprobs = content_logprobs(tokens)
        elif tokens:
            logprobs = {
                "tokens": [token.name for token in tokens],
                "token_logprobs": [token.logprob for token in tokens],
                "top_logprobs": [_alternatives(token) for token in tokens],
                "text_offset": [offsets.place(token) for token in tokens],
            }
        return {"text": text, "logprobs": logprobs, "finish_reason": finish}


def _alternatives(token: Scored) -> Json | None:
    """The likeliest tokens, and the token itself even if it is not among them."""
    if token.logprob is None:
        return None
    return {one.name: one.logprob for one in (*token.top, token)}
