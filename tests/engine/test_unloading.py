"""`unload_after`: the memory comes back, and the next request gets the same reply."""

import fcntl
import gc
import json
import os
import queue
import shutil
import time
import weakref
from contextlib import closing

import mlx.core as mx
import pytest

from devtools.engines import GREEDY
from mlx_hyds import settings
from mlx_hyds.checkpoint.shards import shard_bytes
from mlx_hyds.engine.engine import Engine
from mlx_hyds.engine.events import Done, Failed, Request, Token
from mlx_hyds.errors import Unavailable
from mlx_hyds.runtime import neighbours
from mlx_hyds.tools.demo import SAMPLES


def reply(engine):
    events, tokens = queue.SimpleQueue(), []
    engine.submit(Request([3, 4, 5], GREEDY, max_tokens=3), events.put)
    while not isinstance(event := events.get(timeout=60), Done):
        if isinstance(event, Failed):
            raise event.error
        tokens += [event.id] if isinstance(event, Token) else []
    return tokens


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v4", "hy_v4"])
def test_an_idle_engine_frees_its_model_and_loads_it_again_when_it_can(name, tmp_path, monkeypatch):
    monkeypatch.setattr(neighbours, "LOADED", loaded := tmp_path / "loaded")
    folder = shutil.copytree(SAMPLES / name, tmp_path / name)
    gc.collect()
    before = mx.get_active_memory()
    with closing(Engine(folder, unload_after=0.2)) as engine:
        first, model = reply(engine), weakref.ref(engine.call(lambda scheduler: scheduler.model))
        wait_until(lambda: model() is None and not any(loaded.iterdir()))
        wait_until(lambda: mx.get_active_memory() - before < shard_bytes(folder) / 4)
        assert not engine.loaded

        with (loaded / "other.json").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            json.dump([4321, "mlx_hyds", settings.working_set()], file)
            file.flush()
            with pytest.raises(Unavailable, match="process 4321"):
                reply(engine)
        assert reply(engine) == first

        wait_until(lambda: not engine.loaded)
        os.utime(folder / "config.json")
        with pytest.raises(Unavailable, match="see the server's log"):
            reply(engine)
    assert engine.failure is None
