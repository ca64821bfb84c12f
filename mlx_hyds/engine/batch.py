"""Generations that decode together, one row of a cache each."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import mlx.core as mx
import numpy as np

from mlx_hyds.cache import Cache
from mlx_hyds.draft.policy import DraftPlan
from mlx_hyds.draft.proposer import Drafts
from mlx_hyds.engine.events import Logprobs
from mlx_hyds.engine.generation import Generation
from mlx_hyds.engine.sampling import Slot, UnreadLogprobs, sample, score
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
    """Tokens [N] that the GPU may still be choosing, and their logprobs if any are wanted."""

    tokens: mx.array
    scores: UnreadLogprobs | None
    logits: mx.array  # [N, V], as the model gave them

    def read(self) -> list[Choice]:
        tokens: Any = self.tokens.tolist()
        logprobs = self.scores.read() if self.scores else [None] * len(tokens)
        return list(map(Choice, tokens, logprobs, is_garbage(self.logits)))


def drafts_ahead(model: LoadedModel) -> bool:
    """Whether drafts are queued before it is known that a next round wants them.

    That pays where they fill a GPU's idle time. A CPU has none, and a pipeline must share them.
    """
    return mx.default_device() == mx.gpu and model.stage is None


class Batch:
    """Decodes a step ahead of the host: each step is queued before the last one's tokens are read.

    Once it is flushed, each row of the cache holds all of its generation's tokens but the last.
    """

    def __init__(self, model: LoadedModel, generations: list[Generation], cache: Cache) -> None:
        self.model, self.generations, self.cache = model, generations, cache
        self._unread: Sampled | None = None
        self._ahead: tuple[DraftPlan, Drafts] | None = None  # drafts for a next round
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
        """Runs a step or, if the batch is one generation and drafts pay, a round."""
        if self._unread is not None and all(each.remaining == 1 for each in self.generations):
            self.flush()  # the step in flight is the last
            return
        # A drafter starts from the features that a pass has left it.
        drafting = len(self.generations) == 1 and self._passes and self.model.draft_depth != 0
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

    def _hand_out(self) -> None:
        if (unread := self._unread) is not None:
            self._unread = None
            for generation, choice in zip(self.generations, unread.read(), strict=True):
                choice.give_to(generation)

    def _step_or_round(self) -> None:
        """Runs whichever the speculator expects to be faster, for the one generation."""
        (generation,), speculator = self.generations, self.model.drafting
        context, now, unread = self.cache.offset, speculator.clock(), self._unread is not None
        speculator.count_into(generation.statistics.drafts)
        speculator.time_step(self._steps_in_a_row, context, now - self._step_began)
        wanted, wait = generation.remaining - 1 - unread, self.flush if unread else None
        plan, found = speculator.plan(self.model, generation.history, context, wanted, wait)
        if generation.ended:
            return
        if plan.depth:
            self._round(generation, plan, found)
        else:
            self._ahead, self._step_began = None, now
            self._step()
            speculator.count_step()

    def _step(self) -> None:
        if self._unread is None:
            ids = mx.array([[each.history.tokens[-1]] for each in self.generations], mx.uint32)
        else:
            ids = self._unread.tokens[:, None]
        with self.cache.advancing(ids.shape, ids) as step:
            logits = self.model.forward(step)
        self._steps_in_a_row += 1
        if any(each.request.grammar for each in self.generations):
            mx.async_eval(logits)  # a mask needs the last token, and is made while the step runs
            self._hand_out()
        vocabulary = logits.shape[-1]
        sampled = self._sample(logits, [each.allowed(vocabulary) for each in self.generations])
        mx.async_eval(sampled)
        self._hand_out()
        self._unread = sampled

    def _round(self, generation: Generation, plan: DraftPlan, found: Sequence[int]) -> None:
        """Proposes drafts, verifies them in one pass, and keeps the tokens up to a wrong draft."""
        speculator, context = self.model.drafting, self.cache.offset
        began = speculator.clock()
        drafts = self._propose(generation, plan, found)
        sampled, first_wrong = self._verify(generation, drafts)
        self._propose_ahead(generation, plan, sampled.tokens, first_wrong)

        accepted: Any = first_wrong.item()
        speculator.count_round(plan, accepted, context, speculator.clock() - began)
        for choice in sampled.read()[: accepted + 1]:
            choice.give_to(generation)
        self.cache.trim(self.cache.offset - min(generation.length, context + 1 + accepted))

    def _propose(self, generation: Generation, plan: DraftPlan, found: Sequence[int]) -> Drafts:
        """The last token and its drafts: those queued by the last round, if they suit `plan`."""
        ahead, self._ahead = self._ahead, None
        if ahead is not None and ahead[0].source is plan.source and ahead[0].depth >= plan.depth:
            return ahead[1].first(plan.depth)
        token, first = mx.array([[generation.history.tokens[-1]]], mx.uint32), self.cache.offset + 1
        noise = generation.sampler.noise(range(first, first + plan.depth))
        return self.model.drafting.draft(self.model, self.cache, token, plan, found, noise)

    def _verify(self, generation: Generation, drafts: Drafts) -> tuple[Sampled, mx.array]:
        """Queues a choice after the token and each draft, and the count [1] of right drafts."""
        guesses, grammar = drafts.acceptable[0, 1:], generation.request.grammar
        on_host: Any = [0] * len(guesses)  # only a grammar reads them, while the pass runs
        if grammar:
            mx.async_eval(guesses)
        logits = self.model.drafting.verify(self.model, self.cache, drafts)
        if grammar:
            mx.async_eval(logits)
            on_host = guesses.tolist()
        sampled = self._sample(logits, [generation.allowed(logits.shape[-1], on_host)])
        right = mx.concatenate([guesses == sampled.tokens[:-1], mx.array([False])])
        first_wrong = mx.argmin(right, keepdims=True)
        mx.async_eval(sampled, first_wrong)
        return sampled, first_wrong

    def _propose_ahead(
        self, generation: Generation, plan: DraftPlan, sampled: mx.array, accepted: mx.array
    ) -> None:
        """Queues the next round's drafts, for the GPU to make while the host hands out tokens."""
        assert plan.source is not None
        model, is_last = self.model, generation.remaining <= plan.depth + 2
        if plan.source.is_match or is_last or not drafts_ahead(model):
            return
        first = self.cache.offset - plan.depth + 1  # the next round's first draft, if none is right
        noise = generation.sampler.noise(range(first, first + 2 * plan.depth))
        drafts = model.drafting.draft_ahead(model, self.cache, plan, sampled, accepted, noise)
        mx.async_eval(drafts)
        self._ahead = plan, drafts

    def _sample(self, logits: mx.array, allowed: Sequence[Sequence[np.ndarray | None]]) -> Sampled:
        """A choice from each row of `logits` [B, L, V], which end the cache's rows."""
        slots = []
        for row, (generation, masks) in enumerate(zip(self.generations, allowed, strict=True)):
            sampler, first = generation.sampler, self.cache.rows[row].length + 1 - len(masks)
            for position, mask in enumerate(masks, first):
                earlier = self.cache.tokens(row)[:position] if sampler.processors else None
                slots.append(Slot(sampler, position, earlier, mask))
        logits = logits.flatten(0, 1)
        tokens = sample(logits, slots)
        tops = [top for each in self.generations if (top := each.request.top_logprobs) is not None]
        return Sampled(tokens, score(logits, tokens, max(tops)) if tops else None, logits)
