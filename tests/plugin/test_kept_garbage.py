"""Stock mlx-lm keeps no cache of garbage, which would outlast its cause."""

import mlx.core as mx
import pytest
from mlx_lm import server
from mlx_lm.models import cache as caches

from devtools.drafting import drafting_model
from devtools.tiny import CONFIGS
from mlx_hyds.errors import GarbageError
from mlx_hyds.plugin.register import register

TOKENS = [3, 4, 5, 6]
pytestmark = pytest.mark.parametrize("model_type", CONFIGS)


def filled(model_type, factor):
    register()
    model = drafting_model(model_type, "mtp", 0)
    cache, ids = model.make_cache(), mx.array([TOKENS])
    model(ids, cache, input_embeddings=model.model.embed_tokens(ids) * factor)
    return cache


def test_it_does_not_replace_a_saved_cache(model_type, tmp_path):
    sound, garbage = filled(model_type, 1), filled(model_type, mx.nan)
    caches.save_prompt_cache(str(file := tmp_path / "cache.safetensors"), sound)
    before = file.read_bytes()
    with pytest.raises(GarbageError):
        caches.save_prompt_cache(str(file), garbage)
    assert file.read_bytes() == before


def test_the_server_keeps_sound_caches_and_other_models(model_type):
    offered = {"sound": filled(model_type, 1), "garbage": filled(model_type, mx.nan)}
    kept = server.LRUPromptCache()
    for name, cache in {**offered, "other": [caches.KVCache()]}.items():
        kept.insert_cache(name, TOKENS, cache, cache_type="system")
        found, _ = kept.fetch_nearest_cache(name, [*TOKENS, 7])
        assert (found is None) == (name == "garbage")
