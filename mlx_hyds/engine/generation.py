"""One request on its way through the engine."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from mlx_hyds.cache.buffers import SLACK
from mlx_hyds.chat.grammar import Matcher
from mlx_hyds.draft.lookup import History
from mlx_hyds.draft.speculator import Reply
from mlx_hyds.engine.events import (
    Done,
    Failed,
    FinishReason,
    Listener,
    Logprobs,
    Progress,
    Request,
    Statistics,
    Token,
)
from mlx_hyds.engine.options import MAX_BIAS
from mlx_hyds.engine.sampling import Sampler
from mlx_hyds.engine.thinking import ThinkingBudget
from mlx_hyds.errors import InputError
from mlx_hyds.offload.pool import Pool
from mlx_hyds.offload.usage import DiskUse

# Clients send calls back with keys reordered or defaults added. A resume point at a call's tag
# spares the reasoning and the long arguments before it.
MAX_CALL_POINTS = 2  # in a reply; more would push out the point at the end of its prompt


class Generation:
    """A request's tokens so far, and the events that it sends. It holds no cache.

    The request's `seed` and `max_tokens` must be numbers. `pools` are those of the model.
    """

    def __init__(
        self, request: Request, tokenizer: Any, send: Listener, pools: Sequence[Pool] = ()
    ) -> None:
        assert request.seed is not None and request.max_tokens is not None
        self.request, self.send = request, send
        self.history = History(np.array(request.tokens))
        self.statistics = Statistics(prompt_tokens=len(request.tokens))
        self.reply = Reply(self.history, self.statistics.drafts)
        self.remaining = request.max_tokens
        self.ended = False
        self.faulty = False  # true once it has failed by no fault of the request's
        self.on_fault: list[Callable[[], None]] = []  # each takes back something that it stored
        self.alone = False  # true once a batch has failed with it: it may be the cause
        self.admitted: float | None = None  # the time at which it first started
        self.needs_scores = request.score_prompt  # until its `PromptLogprobs` are sent
        self.wants_resume_point = False
        self._least_cached = len(request.tokens)
        self._call_tokens = _call_tokens(tokenizer)
        self._resume_points = [len(request.tokens)]

        self._stop_tokens = tokenizer.eos_token_ids
        newline = tokenizer.encode("\n", add_special_tokens=False)
        protected = [*newline, *self._stop_tokens]
        penalties, self._budget = request.penalties, None
        if request.thinking_budget is not None:
            self._budget = ThinkingBudget(tokenizer, request.thinking_budget, request.tokens)
            # Or the model could answer the end of its reasoning by opening another.
            biases = {**penalties.logit_bias, self._budget.start: -MAX_BIAS}
            penalties = replace(penalties, logit_bias=biases)
        self.sampler = Sampler(request.sampling, penalties, request.seed, protected)
        self._tokenizer, self._first_token = tokenizer, 0.0
        self._pools, self._disk_at_first_token = pools, DiskUse()
        self._detokenizer = tokenizer.detokenizer
        # mlx-lm drops a space at the very start of a text, which a continuation must keep.
        for token in newline:
            self._detokenizer.add_token(token)
        _ = self._detokenizer.last_segment

    @property
    def length(self) -> int:
        return len(self.history.tokens)

    def tokens(self) -> np.ndarray:
        """A copy of the prompt and the reply so far."""
        return np.array(self.history.tokens, np.uint32)

    def report_progress(self, cached: int) -> None:
        """Sends `Progress`, now that its cache holds so many tokens, unless the reply has begun.

        A prompt that was paused goes on from its own work, which does not count as reused.
        """
        counts = self.statistics
        if not counts.reply_tokens:
            reused = counts.reused_tokens = self._least_cached = min(self._least_cached, cached)
            self.send(Progress(cached - reused, counts.prompt_tokens - 1 - reused, reused))

    @cached_property
    def _matcher(self) -> Matcher:
        assert self.request.grammar is not None
        return Matcher(self._tokenizer, self.request.grammar)

    def is_masked_within(self, tokens: int) -> bool:
        """Whether what is `allowed` may depend on so many tokens that it has not yet been given."""
        spent = self._budget is not None and self._budget.runs_out_within(tokens)
        return spent or self.request.grammar is not None

    def allowed(self, vocabulary: int, drafts: Sequence[int] = ()) -> list[np.ndarray | None]:
        """The tokens that its grammar and budget permit next, and after each of `drafts`.

        None stands for any. Nothing is sampled after a draft that is forbidden, since that one is
        rejected.
        """
        masks: list[np.ndarray | None] = [None] * (1 + len(drafts))
        if self.ended or not self.is_masked_within(len(drafts)):
            return masks
        tokens = list(takewhile(lambda x: x not in self._stop_tokens and x < vocabulary, drafts))
        if self.request.grammar is not None:
            with self._failing_on_input():
                valid = tokens[: self._matcher.accepts(tokens)]
                masks[0] = self._matcher.allowed(vocabulary)
                for n, draft in enumerate(valid, 1):
                    self._matcher.advance(draft)
                    masks[n] = self._matcher.allowed(vocabulary)
                self._matcher.rollback(len(valid))
        if self._budget is not None:
            for n in range(1 + len(tokens)):
                masks[n] = self._budget.narrowed(masks[n], tokens[:n], vocabulary)
        return masks

    @contextmanager
    def _failing_on_input(self) -> Iterator[None]:
        """Fails this request if its grammar proves too complex in mid-reply, as on every rank."""
        try:
            yield
        except InputError as error:
            self.fail(error)

    def add(self, token: int, logprobs: Logprobs | None = None) -> None:
        """Appends a sampled token, sends it, and ends the reply if it is the last."""
        stop = token in self._stop_tokens
        if self.request.grammar is not None and not stop:
            with self._failing_on_input():
                self._matcher.advance(token)
            if self.ended:
                return
        if self._budget is not None:
            self._budget.add(token)
        self.history.append(token)
        self.remaining -= 1
        self._count_token()
        points = self._resume_points
        far = self.length > points[-1] + SLACK
        if token in self._call_tokens and far and len(points) <= MAX_CALL_POINTS:
            points.append(self.length)
            self.wants_resume_point = True
        if not stop:
            self._detokenizer.add_token(token)
        if stop or not self.remaining:
            self._detokenizer.finalize()
        if logprobs is not None:  # a batch computes as many as any of its requests wants
            top = self.request.top_logprobs
            logprobs = None if top is None else logprobs._replace(top=logprobs.top[:top])
        self.send(Token(token, self._detokenizer.last_segment, logprobs))
        if stop or not self.remaining:
            self.finish("stop" if stop else "length")

    def finish(self, reason: FinishReason) -> None:
        if not self.ended:
            self.ended, self.statistics.finish_reason = True, reason
            self.send(Done(self.statistics))

    def fail(self, error: Exception) -> None:
        """Ends it with an error. Unless its input was the cause, nothing of it may be kept."""
        if not isinstance(error, InputError):
            self.faulty = True
            while self.on_fault:
                self.on_fault.pop()()
        if not self.ended:
            self.ended = True
            self.send(Failed(error))

    def _count_token(self) -> None:
        counts, now = self.statistics, time.perf_counter()
        if counts.reply_tokens:
            counts.decode_speed = counts.reply_tokens / (now - self._first_token)
            counts.disk = DiskUse.of(self._pools) - self._disk_at_first_token
        else:
            assert self.admitted is not None
            self._first_token, self._disk_at_first_token = now, DiskUse.of(self._pools)
            run = counts.prompt_tokens - counts.reused_tokens
            counts.prefill_speed = run / (now - self.admitted)
        counts.reply_tokens += 1


def _call_tokens(tokenizer: Any) -> set[int]:
    """The ids of the control tokens in the tags of calls."""
    if (markup := getattr(tokenizer, "markup", None)) is None:
        return set()
    return {token for token, text in markup.controls.items() if text in markup.call_tokens}
