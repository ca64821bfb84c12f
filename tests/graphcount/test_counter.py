"""The counter on graphs small enough to count by hand, and against MLX's own memory figures."""

import mlx.core as mx
import numpy as np
import pytest

from devtools.graphcount import Session, as_on_a_gpu
from devtools.graphcount.buffers import Queue, count_command_buffers
from devtools.graphcount.sizes import measure_sizes
from devtools.graphcount.tape import Array, Node
from devtools.graphcount.traffic import _sample, measure_traffic
from devtools.graphcount.waits import counting_waits
from devtools.metalsim.intercept import HAS_GPU
from devtools.metalsim.kernels import run

MIB = 2**20


@pytest.fixture
def session():
    """Of a step that is given a 1 MiB weight, and a dict that holds a 1 MiB cache buffer."""

    def make(step):
        weight, cache = mx.zeros((512, 512)), {"buffer": mx.zeros((2, 256, 512))}
        made = Session(lambda ids: step(ids.reshape(-1), weight, cache), [weight], cache)
        made.advance(1, 1)
        return made

    with as_on_a_gpu():
        yield make


def test_launches_and_their_chain(session):
    fused = mx.compile(lambda x: mx.exp(x) * 2 + 1)
    table = mx.arange(512.0)  # made once, so in no step's count

    def step(ids, weight, cache):
        x = mx.fast.rms_norm(weight[ids], None, 1e-6)
        both = mx.concatenate([fused(x), fused(x @ weight.T) + table]).reshape(-1)
        return run("", x=both, init_value=0)

    launches = session(step).launches(1)
    once = ["Gather", "RMSNorm", "Matmul", "Add", "Full", "snippet"]
    assert launches.by_name == dict.fromkeys(once, 1) | {"Compiled": 2, "Concatenate": 2}
    assert launches.chain == 7


@pytest.mark.parametrize(("length", "launches"), [(2048, 1), (2049, 4), (262144, 16)])
def test_long_sorts_take_several_launches(session, length, launches):
    best = mx.compile(lambda x: mx.argpartition(x, 5), shapeless=True)  # as mlx-vlm's indexer is

    def step(ids, weight, cache):
        return best(mx.broadcast_to(ids, (length,)))

    assert session(step).launches(1).total == launches


def write_in_place(ids, weight, cache):
    cache["buffer"][:, 7] = weight[ids]
    return cache["buffer"][0, :8] @ weight


def write_while_a_view_lives(ids, weight, cache):
    old = cache["buffer"][0, :8]
    cache["buffer"][:, 7] = weight[ids]
    return old + cache["buffer"][0, :8]


def append(ids, weight, cache):
    cache["buffer"] = mx.concatenate([cache["buffer"], weight[None, :2].swapaxes(0, 1)], axis=1)
    return ids


@pytest.mark.parametrize(
    ("step", "copies"),
    [
        (write_in_place, []),
        (write_while_a_view_lives, ["SliceUpdate of cache"]),
        (append, ["Concatenate of cache"]),
        (lambda ids, weight, cache: weight.astype(mx.bfloat16), ["AsType of weight"]),
        (lambda ids, weight, cache: run("", x=cache["buffer"][:, :99]), ["snippet of cache"]),
        (lambda ids, weight, cache: run("", x=cache["buffer"][:1, :99]), []),
    ],
)
def test_copies(session, step, copies):
    assert [name.split(" (")[0] for name in measure_sizes(session(step).tape(1)).copies] == copies


@pytest.mark.skipif(HAS_GPU, reason="a GPU holds memory until a whole command buffer ends")
def test_scratch_is_what_mlx_allocates():
    def step(weight):
        tiles = [mx.exp(mx.repeat(weight, 2 + n, axis=0)).sum(axis=0) for n in range(3)]
        return mx.stack(tiles)

    weight = mx.ones((512, 512))
    mx.eval(weight)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(step(weight))
    allocated = mx.get_peak_memory() - before
    with as_on_a_gpu():
        sizes = measure_sizes(Session(lambda _: step(weight), [weight], []).tape(1))
    assert sizes.largest_array == 4 * 512 * 512
    assert sizes.peak_scratch == pytest.approx(allocated, rel=0.01)


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="these are the limits of the CPU's queue")
@pytest.mark.parametrize("period", [10, 200])
def test_scratch_in_flight_is_what_mlx_holds(period):
    """The CPU's stream also holds inputs, and lets the host be ten tasks of five nodes ahead."""

    def step(weight):
        x = weight
        for n in range(1, 101):
            x = x @ weight  # far slower than the host, and never in place
            if n % period == 0:
                mx.eval(x)
        return x

    weight = mx.eye(384)
    mx.eval(weight)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(step(weight))
    mx.synchronize()
    held = mx.get_peak_memory() - before - weight.nbytes
    with as_on_a_gpu():
        tape = Session(lambda _: step(weight), [weight], []).tape(1, waits=True)
    assert measure_sizes(tape).peak_scratch == weight.nbytes
    assert held <= measure_sizes(tape, Queue(4, 2**30)).peak_scratch + weight.nbytes < 1.5 * held


@pytest.mark.skipif(HAS_GPU, reason="only the simulator counts a kernel's bytes")
def test_bytes_read(session):
    def step(ids, weight, cache):
        x = weight[ids] @ weight
        return run("out[i] = x[i] + c[i / 2];", x=x, c=cache["buffer"], group=32)

    tape = session(step).tape(1)
    read = {t.name: (t.threadgroups, t.weight, t.cache) for t in measure_traffic(tape)}
    assert read == {"Gather": (None, 2048, 0), "Matmul": (None, MIB, 0), "snippet": (2, 0, 128)}


def test_a_command_buffer_ends_once_either_limit_is_passed(session):
    def step(ids, weight, cache):
        x = weight[ids]
        for _ in range(9):
            x = x @ weight
        return x

    tape = session(step).tape(1)
    assert count_command_buffers(tape, 10, 1) == 1  # a quarter of 2^20 elements, bound once
    assert count_command_buffers(tape, 2, 1) == 4
    assert count_command_buffers(tape, 10, -1) == 11


def test_only_reads_that_follow_new_work_are_waits():
    with counting_waits() as waits:
        x, y = mx.arange(4) + 1, mx.arange(4) * 2
        mx.async_eval(x, y)
        assert waits.count == 0
        x.tolist(), np.array(y)
        assert waits.count == 1
        x.sum().item(), bool(y.any()), np.array([1])
        assert waits.count == 3


def test_a_hash_layers_tokens_choose_their_experts_at_random():
    """Dealt out evenly, they would leave no tile part full, and choose too many experts."""
    table = Array((1, 32, 6), mx.int32, Node("Gather", []))
    router = Node("route", [Array((1, 32, 256), mx.float32), table])
    chosen = np.array(_sample(router, table, None))[0]
    assert all(len(set(row)) == 6 for row in chosen)
    assert len(np.unique(chosen)) == pytest.approx(256 * (1 - (1 - 6 / 256) ** 32), rel=0.05)
