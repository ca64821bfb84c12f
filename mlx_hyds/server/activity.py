"""Follows what the engine does with each request, for the log, the live view and the metrics.

All of it runs on the event loop.
"""

import itertools
import logging
import time
from datetime import timedelta
from typing import Literal

import numpy as np

from mlx_hyds.chat.prompt import Prompt
from mlx_hyds.engine.events import Done, Event, Failed, Progress, Token
from mlx_hyds.server.metrics import Metrics
from mlx_hyds.server.misses import RecentPrompts

PROGRESS_SECONDS = 10.0  # between two lines about one prefill

Phase = Literal["waiting", "prefill", "decode"]

log = logging.getLogger(__package__)


class Activity:
    """The requests that the engine has, oldest first, and the totals of all so far."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.metrics, self.recent = Metrics(), RecentPrompts()
        self._numbers = itertools.count(1)

    def begin(self, prompt: Prompt) -> "Task":
        """Follows a request that the engine has taken."""
        task = Task(self, next(self._numbers), prompt)
        beside = f", beside {len(self.tasks)} more" if self.tasks else ""
        log.info("#%d starts: prompt %s tokens%s", task.number, f"{task.prompt_tokens:,}", beside)
        self.tasks.append(task)
        return task

    def count(self, phase: Phase) -> int:
        return sum(task.phase == phase for task in self.tasks)


class Task:
    """How far the engine has come with one request."""

    def __init__(self, activity: Activity, number: int, prompt: Prompt) -> None:
        self.number, self.prompt_tokens = number, len(prompt.tokens)
        self.phase: Phase = "waiting"
        self.progress = Progress(0, self.prompt_tokens, 0)
        self.reply: list[int] = []
        # The times at which it came, its phase began, and it last advanced and was logged.
        self.arrived = self._began = self._advanced = self._logged = time.monotonic()
        self._activity, self._metrics = activity, activity.metrics
        self._seen, self._match = activity.recent.add(number, prompt)

    @property
    def speed(self) -> float:
        """The tokens a second of its phase so far."""
        tokens = len(self.reply) - 1 if self.phase == "decode" else self.progress.done
        seconds = self._advanced - self._began
        return tokens / seconds if seconds else 0.0

    def describe_prefill(self) -> str:
        done, total, _ = self.progress
        text = f"{done:,} of {total:,} tokens"
        if self.speed:
            left = timedelta(seconds=round((total - done) / self.speed))
            text += f" at {self.speed:,.0f}/s, {left} left"
        return text

    def receive(self, event: Event) -> None:
        now = time.monotonic()
        if self.phase != "waiting":
            self._metrics.seconds.labels(self.phase).inc(now - self._advanced)
        self._advanced = now
        match event:
            case Progress():
                self._prefilled(event)
            case Token():
                if self.phase != "decode":
                    self.phase, self._began = "decode", now
                    self._metrics.first_token.observe(now - self.arrived)
                self.reply.append(event.id)
                self._metrics.tokens.labels("reply").inc()
            case Done(statistics):
                self._metrics.drafts.labels("drafted").inc(statistics.drafts.drafted)
                self._metrics.drafts.labels("accepted").inc(statistics.drafts.accepted)
                self._end()
            case Failed():
                self._metrics.failures.inc()
                self._end()

    def _prefilled(self, progress: Progress) -> None:
        # A prompt that was paused goes back to its last whole chunk.
        self._metrics.tokens.labels("prefilled").inc(max(progress.done - self.progress.done, 0))
        self.progress = progress
        if self.phase == "waiting":
            self.phase, self._began = "prefill", self._advanced
            self._metrics.queue.observe(self._began - self.arrived)
            self._metrics.tokens.labels("cached").inc(progress.reused)
            if miss := self._match and self._match.miss(progress.reused):
                self._metrics.misses.labels(miss.cause).inc()
                log.info("#%d %s", self.number, miss.text)
        if progress.done < progress.total and self._advanced - self._logged >= PROGRESS_SECONDS:
            self._logged = self._advanced
            log.info("#%d prefill: %s", self.number, self.describe_prefill())

    def _end(self) -> None:
        self._seen.tokens = np.append(self._seen.tokens, np.array(self.reply, np.uint32))
        self._activity.tasks.remove(self)
