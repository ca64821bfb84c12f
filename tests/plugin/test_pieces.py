"""A call too large for the free memory runs in pieces, and gives the same."""

import mlx.core as mx
import pytest

from devtools.tiny import CONFIGS, random_tokens, relative_error, tiny_model
from mlx_hyds.ops.runtime.dispatch import recording
from mlx_hyds.plugin.cache import HydsCache

TOKENS, LENGTHS, CHUNK = random_tokens(41, batch=3), [40, 5, 27], 54


def results(model):
    """Of a padded batch, a step after a long trim, no cache, and embeddings."""
    cache = [HydsCache.merge([model.make_cache()[0] for _ in LENGTHS])]
    cache[0].prepare(lengths=LENGTHS)
    padded = model(TOKENS[:, :40], cache)
    cache[0].finalize()
    cache[0].trim(35)
    rows = [row[:length] for row, length in zip(padded, LENGTHS, strict=True)]
    embedded = model(TOKENS, input_embeddings=model.model.embed(TOKENS) * 2)
    return [*rows, model(TOKENS, cache), model(TOKENS), embedded]


@pytest.mark.parametrize("model_type", CONFIGS)
def test_only_where_memory_is_short(model_type, monkeypatch):
    for module in ("models.budget", "plugin.model"):
        monkeypatch.setattr(f"mlx_hyds.{module}.BASE_CHUNK", CHUNK)
    found, most = [], []
    for memory in ("4096", "1e-6"):
        monkeypatch.setenv("MLX_HYDS_MEMORY_GB", memory)
        with recording() as calls:
            mx.eval(logits := results(tiny_model(model_type)))
        found.append(logits)
        most.append(max(x.result[..., 0].size for x in calls if x.op.name == "mix_experts"))
    assert most == [TOKENS.size, CHUNK]
    assert max(map(relative_error, *found)) < 1e-4
