"""Turns jobs into prompts, and submits them to the engine."""

import time
from collections.abc import Sequence
from weakref import WeakSet

from starlette.concurrency import run_in_threadpool

from mlx_hyds.chat.prompt import Prompt, chat_prompt, text_prompt
from mlx_hyds.engine.engine import Engine
from mlx_hyds.engine.events import Request
from mlx_hyds.engine.options import Sampling
from mlx_hyds.errors import ContextOverflow
from mlx_hyds.server.job import Chat, Job
from mlx_hyds.server.logprobs import Scorer
from mlx_hyds.server.reply import ReplyStream


class Service:
    """The engine, with the name that clients see and the defaults for what they leave out."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        sampling: Sampling,
        effort: str | None = None,
        max_tokens: int | None = None,
    ) -> None:
        self.engine, self.name, self.context = engine, name, engine.memory.context
        self.sampling, self.effort, self.max_tokens = sampling, effort, max_tokens
        self.started = int(time.time())
        self._scorer = Scorer(engine.tokenizer)
        self._replies: WeakSet[ReplyStream] = WeakSet()

    async def start(self, jobs: Sequence[Job], *, streamed: bool) -> list[ReplyStream]:
        """Submits all the jobs, or none if one is refused."""
        prompts = await run_in_threadpool(lambda: [self._prompt(job) for job in jobs])
        replies: list[ReplyStream] = []
        try:
            for job, prompt in zip(jobs, prompts, strict=True):
                reply = ReplyStream(job, prompt, self._scorer, streamed)
                reply.submit(self.engine, self._request(job, prompt))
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

    def count_tokens(self, chat: Chat) -> int:
        """The length of a prompt, or a lower bound if it is far too long to be worth tokenizing."""
        try:
            return len(self._chat_prompt(chat).tokens)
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
            score_prompt=job.echo and job.top_logprobs is not None,
        )

    def _prompt(self, job: Job) -> Prompt:
        match job.input:
            case Chat() as chat:
                return self._chat_prompt(chat)
            case str(text):
                return text_prompt(self.engine.tokenizer, text, limit=self.context)
            case tokens:
                return Prompt(tokens)

    def _chat_prompt(self, chat: Chat) -> Prompt:
        """Every API's response format, strict tools and tool choice become a grammar here."""
        tools, forced_call = chat.offered_tools()
        return chat_prompt(
            self.engine.tokenizer,
            chat.messages,
            limit=self.context,
            tools=[{"type": "function", "function": tool} for tool in tools] or None,
            effort=chat.thinking.level(self.effort),
            response_format=chat.response_format,
            continue_final=chat.continue_final,
            forced_call=forced_call,
            single_call=not chat.parallel_calls,
            options=chat.template_options,
        )
