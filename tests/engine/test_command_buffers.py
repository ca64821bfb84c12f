import os
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx

from mlx_hyds.ops.runtime.slices import BULKY_ELEMENTS
from mlx_hyds.ops.top_k import top_k
from mlx_hyds.runtime.command_buffers import LIMITS, large_command_buffers


def limits():
    return {name: mx.config.get(name, 50) for name in LIMITS}


def test_the_limits_change_only_inside_the_block_and_on_its_thread():
    before, environment = limits(), dict(os.environ)
    with large_command_buffers(), ThreadPoolExecutor(1) as other_thread:
        assert limits() == LIMITS != before
        assert other_thread.submit(limits).result() == before
        assert os.environ == environment
    assert limits() == before


def test_a_limit_that_the_user_set_stands(monkeypatch):
    before = limits()
    monkeypatch.setenv("MLX_MAX_MB_PER_BUFFER", "50")
    with large_command_buffers():
        assert limits() == LIMITS | {"MLX_MAX_MB_PER_BUFFER": before["MLX_MAX_MB_PER_BUFFER"]}


def test_a_bulky_call_brings_mlxs_own_limits_back():
    before, scores = limits(), mx.zeros((1, 1, BULKY_ELEMENTS))
    with large_command_buffers():
        top_k(scores[..., :8192], 1)
        assert limits() == LIMITS
        top_k(scores, 1)
        assert limits() == before
    with large_command_buffers():
        assert limits() == LIMITS
