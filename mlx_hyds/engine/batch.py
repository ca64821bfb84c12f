"""Generations that decode together, one row of a cache each."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import mlx.core as mx
import numpy as np

from mlx_hyds.cache import Cache
from mlx_hyds.draft.policy import RoundPlan
from mlx_hyds.draft.proposer import Drafts, Noise
from mlx_hyds.draft.speculator import Ahead
from mlx_hyds.engine.events import Logprobs
from mlx_hyds.engine.generation import Generation
from mlx_hyds.engine.sampling import Slot, UnreadLogprobs, sample, score, shared_noise
from mlx_hyds.errors import GarbageError
from mlx_hyds.models.garbage import is_garbage
from mlx_hyds.runtime.model import LoadedModel


class Choice(NamedTuple):
    """A sampled token, on the host."""

    token: int
    logprobs: Logprobs | None
    from_garbage: bool

    def give_to(self, generation: Generation) -> None:
        if self.from_garbage:
            generation.fail(GarbageError())
        elif not generation.ended:
            generation.add(self.token, self.logprobs)


class Sampled(NamedTuple):
    """Tokens [B, L] that the GPU may still be choosing, and their logprobs if any are wanted."""

    tokens: mx.array
    scores: UnreadLogprobs | None  # of the B x L tokens
    logits: mx.array  # [B, L, V], as the model gave them

    def read(self, counts: Sequence[int]) -> Iterator[Iterable[Choice]]:
        """The first `counts[b]` choices of each row b."""
        tokens: Any = self.tokens.tolist()
        logprobs = self.scores.read() if self.scores else [None] * self.tokens.size
        logits, length = np.asarray(self.logits), self.tokens.shape[1]
        for row, count in enumerate(counts):
            garbage = is_garbage(logits[row, :count])
            yield map(Choice, tokens[row][:count], logprobs[row * length :], garbage)


class Batch:
    """Decodes a step ahead of the host: each step is queued before the last one's tokens are read.

    Once it is flushed, each row of the cache holds all of its generation's tokens but the last.
    """

    def __init__(self, model: LoadedModel, generations: list[Generation], cache: Cache) -> None:
        self.model, self.generations, self.cache = model, generations, cache
        self._replies = [each.reply for each in generations]
        self._unread: Sampled | None = None
        self._ahead: Ahead | None = None
        self._passes = 0
        self._steps_in_a_row, self._step_began = 0, 0.0

    @property
    def longest(self) -> int:
        return max(generation.length for generation in self.generations)

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        """One batch of all the rows of flushed `batches`."""
        generations = [each for batch in batches for each in batch.generations]
        return cls(batches[0].model, generations, Cache.joined([b.cache for b in batches]))

    def part(self, rows: Sequence[int]) -> Self:
        """A batch of these rows of a flushed one."""
        if len(rows) == len(self.generations):
            return self
        cache = self.cache.select(rows)
        mx.async_eval(cache.arrays())  # or it would keep the whole batch's buffers alive
        return type(self)(self.model, [self.generations[row] for row in rows], cache)

    def advance(self) -> None:
        """Runs a single step or, if drafts pay, a round."""
        if self._unread is not None and all(each.remaining == 1 for each in self.generations):
            self.flush()  # the step in flight is the last
            return
        if any(each.wants_resume_point for each in self.generations):
            self._add_resume_points()
            return  # a reply may have ended
        # A drafter starts from the features that a pass has left it.
        drafting = self._passes and self.model.draft_depth != 0
        self._passes += 1
        if drafting:
            self._step_or_round()
            return
        self._step()
        if not all(each.statistics.reply_tokens for each in self.generations):
            self.flush()  # a reply's first token should not wait for the next step

    def flush(self) -> None:
        """Waits for the step in flight, and hands out its tokens."""
        self._hand_out()
        self._steps_in_a_row = 0

    def _add_resume_points(self) -> None:
        self.flush()
        for row, generation in enumerate(self.generations):
            if generation.wants_resume_point:
                generation.wants_resume_point = False
                self.cache.add_resume_point(row)

    def _hand_out(self) -> None:
        if (unread := self._unread) is not None:
            self._unread = None
            self._give(unread, [1] * len(self.generations))

    def _give(self, sampled: Sampled, counts: Sequence[int]) -> None:
        for generation, choices in zip(self.generations, sampled.read(counts), strict=True):
            for choice in choices:
                choice.give_to(generation)

    def _step_or_round(self) -> None:
        """Runs whichever the speculator expects to give more tokens a second."""
        speculator, context, replies = self.model.drafting, self.cache.offset, self._replies
        now, unread = speculator.clock(), self._unread is not None
        speculator.time_step(len(replies), self._steps_in_a_row, context, now - self._step_began)
        wanted = [each.remaining - 1 - unread for each in self.generations]
        plan = speculator.plan(self.model, replies, context, wanted, self.flush if unread else None)
        if any(each.ended for each in self.generations):
            return
        if plan.depth:
            self._round(plan)
        else:
            self._ahead, self._step_began = None, now
            self._step()
            speculator.count_step(replies)

    def _last_tokens(self) -> mx.array:
        """The tokens [B, 1] that the cache lacks."""
        if self._unread is not None:
            return self._unread.tokens
        return mx.array([[each.history.tokens[-1]] for each in self.generations], mx.uint32)

    def _is_masked_within(self, tokens: int) -> bool:
        return any(each.is_masked_within(tokens) for each in self.generations)

    def _step(self) -> None:
        ids = self._last_tokens()
        with self.cache.advancing(ids.shape, ids) as step:
            logits = self.model.forward(step)
        self._steps_in_a_row += 1
        if self._is_masked_within(1):
            mx.async_eval(logits)  # a mask needs the last token, and is made while the step runs
            self._hand_out()
        sampled = self._sample(logits, [()] * len(ids))
        mx.async_eval(sampled)
        self._hand_out()
        self._unread = sampled

    def _round(self, plan: RoundPlan) -> None:
        """Proposes drafts, verifies them in one pass, and keeps each row's up to a wrong one."""
        speculator, context = self.model.drafting, self.cache.offset
        began = speculator.clock()
        drafts = self._propose(plan)
        sampled = self._verify(drafts)
        mx.async_eval(sampled, first_wrong := drafts.accepted(sampled.tokens))
        self._propose_ahead(plan, sampled.tokens, first_wrong)

        accepted: Any = first_wrong.tolist()
        speculator.count_round(self._replies, plan, accepted, context, speculator.clock() - began)
        self._give(sampled, [1 + count for count in accepted])
        # A reply may also end in the middle of its accepted drafts.
        rows = zip(self.cache.rows, self.generations, accepted, strict=True)
        self.cache.trim_rows(
            [max(plan.depth - n, row.length - each.length) for row, each, n in rows]
        )

    def _propose(self, plan: RoundPlan) -> Drafts:
        """Each row's last token and its drafts, which the last round may have queued."""
        ahead, self._ahead = self._ahead, None
        runs_drafter = plan.drafter is not None and not (ahead and ahead.suits(plan))
        noise = self._noise(0, plan.drafter_depth) if runs_drafter else None
        return self.model.drafting.draft(
            self.model, self.cache, self._last_tokens(), plan, noise, ahead
        )

    def _verify(self, drafts: Drafts) -> Sampled:
        """Runs the tokens and drafts, and chooses a token after each."""
        batch, length = drafts.ids.shape
        on_host: Any = [[0] * (length - 1)] * batch  # only masks need them, during the pass
        if masked := self._is_masked_within(length - 1):
            mx.async_eval(guesses := drafts.acceptable[:, 1:])
        logits = self.model.drafting.verify(self.model, self.cache, drafts)
        if masked:
            mx.async_eval(logits)
            on_host = guesses.tolist()
        return self._sample(logits, on_host)

    def _propose_ahead(self, plan: RoundPlan, sampled: mx.array, accepted: mx.array) -> None:
        """Queues the next round's drafts, for the GPU to make while the host hands out tokens."""
        model, speculator = self.model, self.model.drafting
        may_end = any(each.remaining <= plan.depth + 2 for each in self.generations)
        if plan.drafter is not None and not may_end and speculator.drafts_ahead():
            noise = self._noise(plan.depth, plan.depth + plan.drafter_depth)
            self._ahead = speculator.draft_ahead(model, self.cache, plan, sampled, accepted, noise)

    def _noise(self, rejected: int, count: int) -> Noise | None:
        """The noise for `count` drafts a row, if its last `rejected` positions are trimmed."""
        starts = [row.length - rejected + 1 for row in self.cache.rows]
        return shared_noise([each.sampler for each in self.generations], starts, count)

    def _sample(self, logits: mx.array, drafts: Sequence[Sequence[int]]) -> Sampled:
        """Choices from `logits` [B, L, V], those of each row's last token and `drafts`."""
        (batch, length, vocabulary), slots = logits.shape, []
        for row, generation in enumerate(self.generations):
            sampler, first = generation.sampler, self.cache.rows[row].length + 1 - length
            for position, mask in enumerate(generation.allowed(vocabulary, drafts[row]), first):
                earlier = self.cache.tokens(row)[:position] if sampler.processors else None
                slots.append(Slot(sampler, position, earlier, mask))
        tokens = sample(flat := logits.flatten(0, 1), slots)
        tops = [top for each in self.generations if (top := each.request.top_logprobs) is not None]
        scores = score(flat, tokens, max(tops)) if tops else None
        return Sampled(tokens.reshape(batch, length), scores, logits)
