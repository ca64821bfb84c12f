"""Runs a call that is too large for the free memory a few positions at a time.

Stock mlx-lm sizes its calls by no budget: its server reads 8 prompts of 2,048 tokens at once.
"""

import mlx.core as mx

from mlx_hyds.cache import Cache
from mlx_hyds.models import budget
from mlx_hyds.models.network import Network
from mlx_hyds.parallel.ranks import is_distributed
from mlx_hyds.runtime.model import LoadedModel


def piece_length(model: LoadedModel, batch: int) -> int:
    """How many positions of `batch` rows there is scratch for.

    Half of the free memory is left to the cache. Ranks must agree, so they keep to the reserve.
    """
    spare = 0 if is_distributed() else (model.usable_bytes - mx.get_active_memory()) // 2
    tokens = max(budget.BASE_CHUNK, spare // budget.scratch_bytes(model.config, 1))
    return max(tokens // batch, 1)


def hidden_in_pieces(
    network: Network, tokens: mx.array | None, cache: Cache, embeddings: mx.array | None, size: int
) -> mx.array:
    """The final hidden state, computed. Lazy logits of each piece would hold all its scratch."""
    given = tokens if embeddings is None else embeddings
    assert given is not None
    cache.recompute_pending(network.forward)
    pieces = []
    for start in range(0, given.shape[1], size):
        span = slice(start, start + size)
        ids, embedded = (x if x is None else x[:, span] for x in (tokens, embeddings))
        with cache.advancing(given[:, span].shape, ids, embeddings is None) as step:
            pieces.append(step.after_writes(network.hidden(step, embedded)))
        mx.eval(pieces[-1], cache.arrays())
    return mx.concatenate(pieces, axis=1)
