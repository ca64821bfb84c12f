"""Stock mlx-lm reports garbage, and keeps no cache of it, which would outlast its cause."""

import threading
from http.server import HTTPServer

import mlx.core as mx
import openai
import pytest
from mlx_lm import server
from mlx_lm.models import cache as caches

from devtools.drafting import drafting_model
from devtools.faults import spoil_logits
from devtools.tiny import CONFIGS
from mlx_hyds.errors import GarbageError
from mlx_hyds.plugin.register import register
from mlx_hyds.tools.demo import SAMPLES
from tests.server.serving import client_for, user

TOKENS = [3, 4, 5, 6]
HELLO = user("Hello!")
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


@pytest.mark.slow
def test_the_server_tells_its_client(model_type, monkeypatch):
    def ask(host, _, generator):
        def handler(*args):
            return server.APIHandler(generator, *args, system_fingerprint="")

        with HTTPServer((host, 0), handler) as http:
            chat = client_for(f"http://{host}:{http.server_port}/v1").chat.completions
            try:
                for stream, kind in ((False, openai.InternalServerError), (True, openai.APIError)):
                    threading.Thread(target=http.handle_request).start()
                    with pytest.raises(kind, match="computed garbage"):
                        list(chat.create(model="default_model", messages=HELLO, stream=stream))
            finally:
                generator.stop_and_join()

    register()
    spoil_logits(monkeypatch, 0)
    monkeypatch.setattr("sys.argv", ["server", "--model", str(SAMPLES / model_type)])
    monkeypatch.setattr(server, "_run_http_server", ask)
    server.main()
