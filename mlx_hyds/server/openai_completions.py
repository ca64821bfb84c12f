"""What OpenAI's chat completions and text completions share."""

import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import ClassVar, TypeVar

from pydantic import Field

from mlx_hyds.server.errors import openai_error
from mlx_hyds.server.logprobs import Scored
from mlx_hyds.server.reply import ReplyStream
from mlx_hyds.server.service import Service
from mlx_hyds.server.wire import Body, Fields, Json
from mlx_hyds.server.writer import Writer, data_event, new_id


class StreamOptions(Fields):
    include_usage: bool = False


class CompletionBody(Body):
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    top_logprobs: int = 0

    def alternatives(self, logprobs: bool) -> int | None:
        """`Job.top_logprobs`, for a request in the form `logprobs: true, top_logprobs: N`."""
        wanted = 0 if self.top_logprobs == -1 else self.top_logprobs
        return wanted if logprobs or wanted else None


B = TypeVar("B", bound=CompletionBody)


class CompletionWriter(Writer[B]):
    """The envelope around the choices, which a subclass writes."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: B, service: Service) -> None:
        super().__init__(body, service)
        self.head = {"id": new_id(self.ID_PREFIX), "created": int(time.time()), "model": body.model}

    @abstractmethod
    def choice(self, reply: ReplyStream) -> Json:
        """The choice for a reply that has ended, without its index."""

    @abstractmethod
    def choice_chunks(self, reply: ReplyStream) -> AsyncIterator[Json]:
        """The same in pieces, as the reply is generated."""

    def whole(self, replies: Sequence[ReplyStream]) -> Json:
        choices = [{"index": index, **self.choice(reply)} for index, reply in enumerate(replies)]
        return {**self.head, "object": self.OBJECT, "choices": choices, "usage": _usage(replies)}

    async def stream(self, replies: Sequence[ReplyStream]) -> AsyncIterator[str]:
        head: Json = {**self.head, "object": self.CHUNK_OBJECT}
        if self.body.stream_options.include_usage:
            head["usage"] = None
        for index, reply in enumerate(replies):
            async for chunk in self.choice_chunks(reply):
                yield data_event({**head, "choices": [{"index": index, **chunk}]})
        if self.body.stream_options.include_usage:
            yield data_event({**head, "choices": [], "usage": _usage(replies)})
        yield "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def failure(self, error: Exception) -> str:
        return data_event({"error": openai_error(error)})


def finish_reason(reply: ReplyStream) -> str:
    return {"tool_calls": "tool_calls", "length": "length"}.get(reply.ending, "stop")


def content_logprobs(tokens: Sequence[Scored]) -> Json:
    """Logprobs in the form of a chat completion, with each token's `id` as mlx-lm adds it."""

    def entry(token: Scored) -> Json:
        named = {"token": token.name, "bytes": list(token.bytes)}
        return {"id": token.id, **named, "logprob": token.logprob}

    content = [{**entry(token), "top_logprobs": list(map(entry, token.top))} for token in tokens]
    return {"content": content}


def _usage(replies: Sequence[ReplyStream]) -> Json:
    prompt = sum(reply.prompt_tokens for reply in replies)
    completion = sum(reply.tokens for reply in replies)
    reasoning = sum(reply.reasoning_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in replies)},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
