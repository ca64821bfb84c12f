"""Counts a round of drafting as if it were a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import mlx.core as mx

from mlx_hyds.draft.policy import DraftPlan, DraftSource, RoundPlan
from mlx_hyds.models.network import Network

from .session import Session


@contextmanager
def drafting_at(
    session: Session, depth: int, source: DraftSource = DraftSource.DRAFTER
) -> Iterator[Session]:
    """At depth 0, a step that keeps the drafter's buffers filled.

    The engine's decisions are left out: they read tokens, and nothing here may be computed.
    """
    model, cache = session.model, session.cache[0]

    def step(ids: mx.array) -> mx.array:
        return Network.__call__(model, model.in_vocabulary(ids), cache)

    def round_(ids: mx.array) -> mx.array:
        plan = RoundPlan([DraftPlan(source, depth, [1] * depth)] * len(ids))
        drafts = model.drafting.draft(model, cache, ids, plan)
        logits = model.drafting.verify(model, cache, drafts)
        cache.trim(depth)
        return logits

    with patch.object(model, "draft_depth", None):
        model.drafting.proposer.prepare(model)  # or the first round would requantize the head
        session.forward = step
        session.advance(len(cache.rows), 1)
        session.forward = round_ if depth else step
        yield session
