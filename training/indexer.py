"""Top-k has no gradient, so an indexer learns by imitating where attention would look."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import mlx.core as mx

from mlx_hyds.ops.attend import attend, attention_weights, gather_keys
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.runtime.dispatch import Call, plain, recording

# Small, so that other parameters hardly feel it. The optimisers rescale the indexers' own share.
IMITATION_WEIGHT = 0.01


def with_indexers(
    reply_loss: Callable[[], mx.array], *, imitate: bool, sparse: bool
) -> dict[str, mx.array]:
    """Runs `reply_loss`, whose attention follows the indexers if `sparse`, and adds their loss."""
    attention = nullcontext() if sparse else _seeing_everything()
    with plain(), attention, recording() as calls:
        reply = reply_loss()
    imitation = _imitation_loss(calls if imitate else [])
    return {"reply": reply, "indexers": IMITATION_WEIGHT * imitation}


@contextmanager
def _seeing_everything() -> Iterator[None]:
    """Indexers still score the keys, but attention ignores their choice until they have learned."""
    sparse: Callable[..., mx.array] = attend.definition

    def dense(*args: Any) -> mx.array:
        entries = args[-1]
        return sparse(*args[:-1], entries and entries._replace(chosen=None))

    with patch.object(attend, "definition", dense):
        yield


def _imitation_loss(calls: list[Call]) -> mx.array:
    """The cross-entropy of each indexer's scores against the attention that its choice feeds.

    A query counts for as much as it attends to entries, rather than to its window or the sink.
    """
    loss = mx.array(0.0)
    for call in calls:
        if call.op is index_scores:
            heads, dims = call.args[0].shape[2:]
            scores = mx.maximum(call.result * (heads * dims) ** -0.5, -1e9)
            log_chances = scores - mx.logsumexp(scores, axis=-1, keepdims=True)
        elif call.op is attend:
            q, rotation, sinks, rule, window, entries = call.args
            if entries is not None and entries.chosen is not None:
                keys = gather_keys(window, entries._replace(chosen=None), slice(None))
                wanted = attention_weights(q, rotation, sinks, rule, keys)[-1].mean(axis=2)
                loss -= (mx.stop_gradient(wanted) * log_chances).sum(axis=-1).mean()
    return loss
