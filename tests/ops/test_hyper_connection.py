import mlx.core as mx
import numpy as np
import pytest

from mlx_hyds.ops.hyper_connection import Mixing, Streams, hyper_connect, sinkhorn
from mlx_hyds.ops.runtime.examples import Draw
from tests.ops.compare import assert_close, assert_matches_definition
from tests.ops.layers import DTYPES, REAL, assert_rows_stand_alone

SINKHORN = Mixing(1e-6, 1e-6, sinkhorn_rounds=20)
INDEPENDENT = Mixing(1e-5, 1e-6, post_eps=1e-6)


def parameters(draw, count, dims, parts):
    mixes = sum([count, count, count * count][:parts])
    fn = draw.normal([mixes, count * dims], scale=(count * dims) ** -0.5)
    return fn, draw.normal([mixes], scale=3.0), 1 + draw.normal([parts], scale=0.3)


def pending(draw, rows, count, dims, dtype, mixed=True):
    comb = draw.normal([*rows, count, count]) if mixed else None
    values, branch = draw.normal([*rows, count, dims], dtype), draw.normal([*rows, dims], dtype)
    return Streams(values, draw.normal([*rows, count]), comb, branch)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("model", REAL)
def test_real_sizes(metal, model, dtype):
    draw, dims = Draw(), REAL[model].dims
    rule, parts = (INDEPENDENT, 2) if model == "hy4" else (SINKHORN, 3)
    streams = pending(draw, (1, 1), 4, dims, dtype, parts == 3)
    rest = *parameters(draw, 4, dims, parts), rule, draw.norm(dims, dtype, 1e-6)
    x, after = hyper_connect(streams, *rest)
    # In two steps: one stream value that rounds the other way would blur the float32 results.
    assert_close(after.values, streams.merged())
    assert_close((x, after), hyper_connect.definition(Streams(after.values), *rest))
    mix, _ = metal.log
    assert mix.threadgroups >= 64
    if mix.bytes_read:
        assert mix.bytes_read["fn"] == rest[0].nbytes
        assert mix.bytes_read["values"] == streams.values.nbytes


@pytest.mark.parametrize(("count", "dims"), [(4, 96), (3, 160), (1, 32)])
def test_ragged_prefill_and_rows_that_stand_alone(metal, count, dims):
    draw, rule = Draw(), Mixing(0.1, 0.01, 1.5, 0.02, sinkhorn_rounds=3)
    streams = pending(draw, (2, 9), count, dims, mx.float32)
    rest = *parameters(draw, count, dims, 3), rule, draw.norm(dims, mx.float32, 0.3)
    assert_matches_definition(hyper_connect, streams, *rest)
    assert_rows_stand_alone(lambda *rows: hyper_connect(Streams(*rows), *rest), *streams[:4])


def test_the_first_has_no_branch_and_the_head_writes_nothing_back(metal):
    draw = Draw()
    streams = Streams(draw.normal([1, 3, 4, 64]))
    head = parameters(draw, 4, 64, 1)
    _, after = assert_matches_definition(hyper_connect, streams, *head, SINKHORN, None)
    assert after.values is streams.values and after.post is None


@pytest.mark.parametrize(("rounds", "eps"), [(1, 1e-6), (3, 0.05), (20, 1e-6)])
@pytest.mark.parametrize("spread", [1.0, 30.0])  # trained biases reach -30
def test_sinkhorn_equals_dividing_the_matrix_itself(rounds, eps, spread):
    logits = Draw().normal([2, 50, 4, 4], scale=spread)
    comb = np.array(mx.softmax(logits, axis=-1), np.float64) + eps
    for axis in [-2, *[-1, -2] * (rounds - 1)]:
        comb /= comb.sum(axis, keepdims=True) + eps
    np.testing.assert_allclose(sinkhorn(logits, rounds, eps), comb, rtol=1e-5)
