"""Makes the prompts of jobs, and submits them to the engine."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakSet

from starlette.concurrency import run_in_threadpool

from mlx_hyds.chat.prompt import Prompt, chat_prompt, text_prompt
from mlx_hyds.chat.request import ChatRequest, at_most, smallest_budget
from mlx_hyds.engine.engine import Engine
from mlx_hyds.engine.events import Request
from mlx_hyds.engine.options import Penalties, Sampling
from mlx_hyds.errors import ContextOverflow
from mlx_hyds.server.activity import Activity
from mlx_hyds.server.item_store import ItemStore
from mlx_hyds.server.logprobs import Scorer
from mlx_hyds.server.reply import ReplyStream
from mlx_hyds.server.tool_memory import ToolMemory

Input = ChatRequest | str | list[int]  # text and token ids are taken as they are
SUMMARY_ROOM = 2048  # tokens


@dataclass(frozen=True)
class Job:
    """One reply to generate, in no API's terms. What is None is left to the server's defaults."""

    input: Input
    sampling: Mapping[str, Any] = field(default_factory=dict)  # changes to `Sampling`
    penalties: Penalties = field(default_factory=Penalties)
    max_tokens: int | None = None
    seed: int | None = None
    stops: Sequence[str] = ()
    top_logprobs: int | None = None  # None for no logprobs
    echo: bool = False  # the reply begins with the prompt


class Service:
    """The engine, with the name that clients see and the defaults for what they leave out.

    `max_effort` and `thinking_budget` also bind a client that asks for more.
    """

    def __init__(
        self,
        engine: Engine,
        name: str,
        sampling: Sampling,
        effort: str | None = None,
        max_tokens: int | None = None,
        *,
        max_effort: str | None = None,
        thinking_budget: int | None = None,
    ) -> None:
        self.engine, self.name, self.context = engine, name, engine.memory.context
        self.sampling, self.effort, self.max_tokens = sampling, effort, max_tokens
        self.max_effort, self.thinking_budget = max_effort, thinking_budget
        self.items = ItemStore()
        self.started, self.activity = int(time.time()), Activity()
        self._scorer, self._tool_memory = Scorer(engine.tokenizer), ToolMemory()
        self._replies: WeakSet[ReplyStream] = WeakSet()

    async def start(self, jobs: Sequence[Job], *, streamed: bool) -> list[ReplyStream]:
        """Submits all the jobs, or none if one is refused."""
        prompts = await run_in_threadpool(lambda: [self._prompt(job.input) for job in jobs])
        replies: list[ReplyStream] = []
        try:
            for job, prompt in zip(jobs, prompts, strict=True):
                parser = prompt.parser(stop=job.stops, streamed=streamed)
                reply = ReplyStream(parser, self._request(job, prompt), self._scorer)
                reply.submit(self.engine, self._text(job.input, prompt) if job.echo else None)
                reply.task = self.activity.begin(prompt)
                replies.append(reply)
        except BaseException:
            for reply in replies:
                reply.cancel(400, "another prompt of the request was refused")
            raise
        self._replies.update(replies)
        return replies

    def stop(self) -> None:
        for reply in list(self._replies):
            reply.cancel(503, "the server is shutting down")

    def count_tokens(self, chat: ChatRequest) -> int:
        """The length of a prompt, or a lower bound if it is far too long to be worth tokenizing."""
        try:
            return len(self._prompt(chat).tokens)
        except ContextOverflow as overflow:
            return overflow.tokens

    def _request(self, job: Job, prompt: Prompt) -> Request:
        return Request(
            prompt.tokens,
            self.sampling.changed(**job.sampling),
            job.penalties,
            max_tokens=self.max_tokens if job.max_tokens is None else job.max_tokens,
            seed=job.seed,
            top_logprobs=job.top_logprobs,
            grammar=prompt.grammar,
            branches=prompt.branches,
            thinking_budget=prompt.thinking_budget,
            score_prompt=job.echo and job.top_logprobs is not None,
        )

    def _prompt(self, given: Input) -> Prompt:
        match given:
            case ChatRequest():
                chat = replace(
                    given,
                    effort=at_most(given.effort, self.max_effort),
                    thinking_budget=smallest_budget(given.thinking_budget, self.thinking_budget),
                )
                return self._chat_prompt(chat)
            case str():
                return text_prompt(self.engine.tokenizer, given, limit=self.context)
        return Prompt(given)

    def _chat_prompt(self, chat: ChatRequest) -> Prompt:
        if (restored := self._tool_memory.restored(chat)) is not chat:
            with suppress(ContextOverflow):  # as it was sent, it may still fit
                limit = self.context - SUMMARY_ROOM
                return chat_prompt(self.engine.tokenizer, restored, limit=limit)
        return chat_prompt(self.engine.tokenizer, chat, limit=self.context)

    def _text(self, given: Input, prompt: Prompt) -> str:
        return given if isinstance(given, str) else self._scorer.text(prompt.tokens)
