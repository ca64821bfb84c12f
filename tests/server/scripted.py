"""An engine that says what a test tells it to, through a real tokenizer and on its own thread."""

import queue
import threading
from types import SimpleNamespace

from mlx_lm.utils import load_tokenizer

from mlx_hyds.engine.events import (
    Done,
    Failed,
    Logprobs,
    Progress,
    PromptLogprobs,
    Statistics,
    Token,
)
from mlx_hyds.engine.memory import MemoryUse
from mlx_hyds.errors import ContextOverflow, InputError
from mlx_hyds.plugin.register import register

CACHED = 3  # of every prompt's tokens
WAIT = object()  # in a script: nothing more until the request is cancelled or `resume` is set


class Ticket:
    def __init__(self, request):
        self.request = request
        self.resume, self.cancelled, self.ended = (threading.Event() for _ in range(3))

    def cancel(self):
        self.cancelled.set()
        self.resume.set()


class ScriptedEngine:
    """`script` is a list of texts to say, exceptions to fail with, and `WAIT`."""

    failure = disk = None
    loaded = True

    def __init__(self, folder, context=4096):
        register()
        self.folder, self.tokenizer = folder, load_tokenizer(folder)
        self.memory = SimpleNamespace(context=context, cache_budget=2**30)
        self.say("Hm.</think>Hello.")

    def say(self, *script):
        self.script, self.tickets = script, queue.Queue()

    @property
    def prompt(self):
        return self.tokenizer.decode(list(self.request.tokens))

    def submit(self, request, listener):
        length, context = len(request.tokens), self.memory.context
        if length == 0:
            raise InputError("the prompt is empty")
        if length >= context:
            raise ContextOverflow("the prompt is too long", length, context)
        self.request, ticket = request, Ticket(request)
        self.tickets.put(ticket)
        threading.Thread(
            target=self._run, args=(self.script, ticket, listener), daemon=True
        ).start()
        return ticket

    def memory_use(self):
        return MemoryUse(3 * 2**30, 8 * 2**30, 2**29)

    def close(self):
        pass

    def _run(self, script, ticket, listener):
        try:
            listener(Done(self._reply(script, ticket, listener)))
        except Exception as error:
            listener(Failed(error))
        ticket.ended.set()

    def _reply(self, script, ticket, listener):
        request = ticket.request
        length = len(request.tokens)
        totals = Statistics(length, min(CACHED, length - 1), finish_reason="stop")
        room = self.memory.context - length
        room = room if request.max_tokens is None else min(room, request.max_tokens)
        listener(Progress(0, length - totals.reused_tokens, totals.reused_tokens))
        if request.score_prompt:
            listener(
                PromptLogprobs([self._logprobs(request, token) for token in request.tokens[1:]])
            )
        for token, text in self._tokens(script, ticket):
            if ticket.cancelled.is_set() or totals.reply_tokens == room:
                totals.finish_reason = "interrupted" if ticket.cancelled.is_set() else "length"
                break
            totals.reply_tokens += 1
            listener(Token(token, text, self._logprobs(request, token)))
        return totals

    def _tokens(self, script, ticket):
        pending = []
        for step in script:
            if isinstance(step, Exception):
                raise step
            if step is WAIT:
                ticket.resume.wait()
                continue
            for token in self.tokenizer.encode(step, add_special_tokens=False):
                text = self.tokenizer.decode([*pending, token])
                pending = [*pending, token] if text.endswith("\ufffd") else []
                yield token, "" if pending else text
        yield self.tokenizer.eos_token_id, ""

    def _logprobs(self, request, token):
        if request.top_logprobs is None:
            return None
        top = [(token, -0.5), *((100 + i, -float("inf")) for i in range(19))]
        return Logprobs(-0.5, top[: request.top_logprobs])
