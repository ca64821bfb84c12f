"""Runs a call that is too large for the free memory a few positions at a time.

Stock mlx-lm sizes its calls by no budget: its server reads 8 prompts of 2,048 tokens at once.
"""

import mlx.core as mx

from mlx_hyds.cache import Cache
from mlx_hyds.models import Config, budget
from mlx_hyds.models.network import Network
from mlx_hyds.parallel.ranks import is_distributed


def piece_length(config: Config, batch: int, usable: int) -> int:
    """The positions that there is scratch for. Ranks must agree, so they keep to the reserve."""
    spare = 0 if is_distributed() else (usable - mx.get_active_memory()) // 2  # the cache grows too
    return max(max(budget.BASE_CHUNK, spare // budget.scratch_bytes(config, 1)) // batch, 1)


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
