"""Drafting for stock mlx-lm, which calls the model with one token at a time.

A round runs the given token and some drafts in one pass, moves the cache's offset back to just
after that token, and keeps the other rows of logits. Whenever the next call brings the next
draft, the offset moves on and its row is the answer. So the text is what it would have been, and
the cache never claims more than it was given.

If the caller's sampler is known, the drafter adds its noise. If that is predictable too, a round
samples all its rows at once and queues the next drafts, and the host waits once, as in the engine.
"""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_hyds.cache import Cache
from mlx_hyds.draft.lookup import History
from mlx_hyds.draft.policy import RoundPlan
from mlx_hyds.draft.proposer import Drafts
from mlx_hyds.draft.sampler import KeyedSampler, Token
from mlx_hyds.draft.speculator import Ahead, Reply, Speculator
from mlx_hyds.models.network import Network


@dataclass
class Round:
    """A verified pass, and how many of its drafts the caller has brought back so far."""

    plan: RoundPlan
    ids: mx.array  # [1, 1 + depth]: the token that began it, and the drafts
    logits: list[mx.array]  # [1, 1, vocabulary] after each of `ids`
    sampler: KeyedSampler | None
    predicted: list[Token] | None = None  # what `sampler` makes of each of `logits`
    ahead: Ahead | None = None  # the drafts that follow, if the caller brings those tokens
    accepted: int = 0

    def expects(self, token: int) -> bool:
        ids: Any = self.ids.tolist()  # finished before the logits were, so this does not wait
        return ids[0][self.accepted + 1 : self.accepted + 2] == [token]

    def answer(self) -> mx.array:
        """The logits after the last token that was brought. Its sampler gets the next token."""
        if self.sampler is not None and self.predicted is not None:
            self.sampler.prepared = self.predicted[self.accepted]
        return self.logits[self.accepted]


@dataclass
class Run:
    """Consecutive one-token calls on a cache. Any other change to the cache ends it."""

    reply: Reply
    unread: list[mx.array] = field(default_factory=list)  # tokens that are still on the GPU
    round: Round | None = None  # if the last pass was one
    steps: int = 0  # since the last wait for the GPU
    began: float = 0.0  # the last pass

    def read(self) -> None:
        for token in self.unread:
            self.reply.history.append(int(token.item()))  # type: ignore[arg-type]
        self.unread.clear()

    def wait(self) -> None:
        """Reads the token that the GPU is still choosing."""
        self.read()
        self.steps = 0


class Lookahead(Speculator):
    """Answers one-token calls, from the logits of an earlier round where it can."""

    def __call__(
        self, network: Network, cache: Cache, token: mx.array, sampler: KeyedSampler | None = None
    ) -> mx.array:
        """Logits [1, 1, vocabulary] for `token` [1, 1], which is added to the one-row `cache`.

        `sampler`, if known, gave the token and will sample from these logits.
        """
        run, cache.lookahead = cache.lookahead, None  # a call that is interrupted ends the run too
        if isinstance(run, Run):
            logits = self._continue(network, cache, token, run, sampler)
        else:
            # The first call is a step, which leaves the drafter the features that it starts from.
            run = Run(Reply(History(np.array(cache.tokens()))), [token])
            logits = self._step(network, cache, token, run)
        cache.lookahead = run
        return logits

    def _continue(
        self,
        network: Network,
        cache: Cache,
        token: mx.array,
        run: Run,
        sampler: KeyedSampler | None,
    ) -> mx.array:
        run.read()  # the last call's token, which the caller has waited for already
        run.unread.append(token)
        if (last := run.round) is not None:
            run.read()
            if last.sampler is not sampler:  # another loop has taken the cache over
                last.sampler = last.predicted = last.ahead = None
            if last.expects(run.reply.history.tokens[-1]):
                cache.rows[0].computed += 1
                last.accepted += 1
                return last.answer()
        context, seconds = cache.rows[0].length, self.clock() - run.began
        if last is not None:
            self.count_round([run.reply], last.plan, [last.accepted], context, seconds)
        else:
            self.time_step(1, run.steps, context, seconds)

        plan = self.plan(network, [run.reply], context, wait=run.wait if run.unread else None)
        if not plan.depth:
            return self._step(network, cache, token, run)
        run.began, run.steps = self.clock(), 0
        ahead, noise = last.ahead if last else None, None
        if sampler is not None and plan.drafter is not None and not (ahead and ahead.suits(plan)):
            noise = sampler.noise(plan.drafter_depth)
        drafts = self.draft(network, cache, token, plan, noise, ahead)
        run.round = self._round(network, cache, plan, drafts, sampler)
        return run.round.answer()

    def _round(
        self,
        network: Network,
        cache: Cache,
        plan: RoundPlan,
        drafts: Drafts,
        sampler: KeyedSampler | None,
    ) -> Round:
        """Queues all that the next calls will read, and only then the next round's drafts.

        Nothing is left lazy: it would wait for those drafts, and a call may be on another thread.
        """
        mx.async_eval(ids := drafts.acceptable)
        logits = self.verify(network, cache, drafts)
        verified = Round(plan, ids, [logits[:, n : n + 1] for n in range(1 + plan.depth)], sampler)
        if sampler is None or not sampler.predictable:
            mx.async_eval(verified.logits)
        else:
            sampled = sampler.predict(logits[0])[None]
            verified.predicted = [Token.of(sampled[:, n]) for n in range(1 + plan.depth)]
            mx.async_eval(verified.logits, verified.predicted)
            has_room = cache.offset + plan.depth < network.config.max_position_embeddings
            if plan.drafter is not None and has_room and self.drafts_ahead():
                noise = sampler.noise(plan.depth + plan.drafter_depth, skip=1)
                accepted = drafts.accepted(sampled)
                verified.ahead = self.draft_ahead(network, cache, plan, sampled, accepted, noise)
        cache.trim(plan.depth)
        return verified

    def _step(self, network: Network, cache: Cache, token: mx.array, run: Run) -> mx.array:
        run.began, run.round = self.clock(), None
        run.steps += 1
        self.count_step([run.reply])
        return Network.__call__(network, network.in_vocabulary(token), cache)
