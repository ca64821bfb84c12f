from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from devtools.attention.layers import REAL, Layer, attend_arguments
from devtools.metalsim import simulate
from devtools.metalsim.intercept import HAS_GPU
from mlx_hyds.checkpoint.formats import Affine, Packed
from mlx_hyds.ops.attend import attend
from mlx_hyds.ops.attend_keys import Entries, Window
from mlx_hyds.ops.runtime import slices
from mlx_hyds.ops.runtime.dispatch import forcing
from tests.ops.compare import assert_matches_definition, assert_variants_match_definition

pytestmark = pytest.mark.usefixtures("metal")
both_back_ends = pytest.mark.parametrize(
    ("dtype", "tensor_units"), [(mx.float32, False), (mx.bfloat16, True)], ids=["float32", "tensor"]
)
decode_and_prefill = pytest.mark.parametrize("length", [2, 19], ids=["decode", "prefill"])
counts_bytes = pytest.mark.skipif(HAS_GPU, reason="only the simulator counts bytes")


RAGGED = {
    "sparse": Layer(6, 96, 96, 5, window=13, entries=50, top_k=7),
    "heavy": Layer(3, 32, 32, 16, window=40, entries=301),
    "sliding": Layer(18, 64, 64, 8, window=5, entries=0),
    "latent": Layer(5, 352, 288, 16, window=0, entries=90, top_k=37),
}


def runs(starts, length):
    return np.array(starts)[:, None] + np.arange(length)


@pytest.mark.parametrize(
    ("model", "dtype"), [("flash", mx.float32), ("pro", mx.bfloat16), ("hy4", mx.float32)], ids=str
)
def test_real_decode_sizes(model, dtype, metal):
    with simulate(checked=False):
        assert_matches_definition(attend, *attend_arguments(REAL[model], dtype, [[9000]]))
    assert metal.launches == {"attend": 1, "attend_merge": 1}
    assert 40 <= metal.log[0].threadgroups <= 150


@pytest.mark.parametrize("model", ["flash", "hy4"])
@pytest.mark.parametrize("length", [1, 17], ids=["decode", "prefill"])
def test_every_variant_at_real_widths(model, length):
    layer = replace(REAL[model], heads=16, top_k=37 if length > 1 else 300)
    starts = [25 * layer.ratio if length > 1 else 2000]
    assert_variants_match_definition(
        attend, *attend_arguments(layer, mx.bfloat16, runs(starts, length))
    )


@both_back_ends
@decode_and_prefill
@pytest.mark.parametrize("kind", RAGGED)
def test_ragged_sizes(kind, length, dtype, tensor_units):
    args = attend_arguments(RAGGED[kind], dtype, runs([0, 400], length))
    with forcing(tensor_units=tensor_units):
        assert_matches_definition(attend, *args)


@decode_and_prefill
def test_float16_in_reverse_order(length):
    with simulate(reverse=True):
        assert_matches_definition(
            attend, *attend_arguments(RAGGED["sparse"], mx.float16, runs([3], length))
        )


@decode_and_prefill
@pytest.mark.parametrize(("bits", "group"), [(2, 32), (3, 32), (4, 64), (5, 64), (6, 32), (8, 64)])
def test_packed_caches(bits, group, length):
    layer = Layer(2, 192, 128, 32, window=4 * (bits % 3), entries=40, top_k=11)
    layer = replace(layer, values=192) if layer.window else layer
    form = Affine(mx.float32, bits, group)
    assert_matches_definition(
        attend, *attend_arguments(layer, mx.float32, runs([2, 30], length), form)
    )


def test_a_packed_cache_at_real_width():
    layer, form = (
        replace(REAL["hy4"], heads=2, top_k=300),
        Affine(mx.bfloat16, 4, 64),
    )
    assert_variants_match_definition(attend, *attend_arguments(layer, mx.bfloat16, [[9000]], form))


def test_a_long_past_is_spread_over_threadgroups(metal):
    layer = Layer(2, 512, 512, 32, window=128, entries=8192)
    assert_matches_definition(attend, *attend_arguments(layer, mx.bfloat16, [[2**20]]))
    assert metal.log[0].threadgroups == (128 + 8192) // 64


@decode_and_prefill
@pytest.mark.parametrize("sink", [0.0, -mx.inf, 80.0])
def test_extreme_logits_and_rows_without_keys(sink, length):
    q, rotation, sinks, heads, _, entries = attend_arguments(
        RAGGED["latent"], mx.float32, runs([80], length)
    )
    sinks = mx.full(sinks.shape, sink)
    assert_matches_definition(attend, 8 * q, rotation, sinks, heads, None, entries)
    nothing = entries._replace(chosen=mx.full(entries.chosen.shape, -1))
    assert not attend(q, rotation, sinks, heads, None, nothing).any()


@decode_and_prefill
@pytest.mark.parametrize("seed", range(4))
def test_random_choices_of_keys_that_keep_raising_the_maximum(seed, length):
    """Runs of empty slots make the kernel skip whole steps and spans."""
    host = np.random.default_rng(seed)
    *queries, _, entries = attend_arguments(RAGGED["latent"], mx.float32, runs([99], length))
    count = int(host.integers(1, 300))
    chosen = np.sort(host.integers(0, entries.length, (1, length, count)))
    empty = (host.random((1, length, count)) < 0.4).repeat(host.integers(1, 70), axis=2)
    growth = mx.linspace(0.1, 6, entries.buffer.data.shape[1])[:, None]
    entries = entries._replace(
        buffer=Packed.dense(entries.buffer.data * growth),
        chosen=mx.array(np.where(empty[..., :count], -1, chosen), mx.int32),
    )
    assert_matches_definition(attend, *queries, None, entries)


@both_back_ends
@pytest.mark.parametrize(
    ("layer", "bits"),
    [(RAGGED["sliding"], 0), (Layer(3, 64, 64, 16, window=40, entries=70, ratio=3), 4)],
    ids=["window", "packed entries"],
)
def test_neighbours_that_share_keys_see_only_their_own(layer, bits, dtype, tensor_units):
    """The rows start a prompt, wrap around the ring, end in padding, and jump about."""
    positions = runs([0, layer.window + 22, 90, 0], 17)
    positions[2, 7:] = -1
    positions[3] = np.random.default_rng(0).integers(0, 3 * layer.window, 17)
    form = Affine(dtype, bits, 32) if bits else None
    args = attend_arguments(layer, dtype, positions, form)
    with forcing(tensor_units=tensor_units, queries=2):
        assert attend.launcher_for(*args).queries == 2
        assert_matches_definition(attend, *args)


def test_queries_that_choose_their_keys_do_not_share_them():
    args = attend_arguments(RAGGED["sparse"], mx.bfloat16, runs([40], 17))
    assert {launcher.queries for launcher in attend.launchers_for(*args)} == {1}


@counts_bytes
@pytest.mark.parametrize("tensor_units", [False, True])
def test_neighbours_load_their_keys_once_at_real_width(tensor_units, metal):
    layer = replace(REAL["flash"], heads=2, entries=32, top_k=0, ratio=128)
    args = attend_arguments(layer, mx.bfloat16, runs([4127], 17))
    with forcing(tensor_units=tensor_units, queries=2):
        assert_matches_definition(attend, *args)
    (launch,) = metal.log
    assert launch.threadgroups == 9
    assert launch.bytes_read["entries"] == 9 * layer.entries * 2 * layer.width


def alone(args, b, n):
    """The call that row b would make for its n-th query, were it decoding by itself."""
    q, rotation, sinks, heads, window, entries = args
    rows, query = slice(b, b + 1), (slice(b, b + 1), slice(n, n + 1))
    if window is not None:
        window = Window(window.ring[rows], window.last[query], window.size)
    visible, chosen = entries.visible[query], entries.chosen
    chosen = chosen[query] if chosen is not None and visible.item() > chosen.shape[2] else None
    entries = Entries(Packed.dense(entries.buffer.data[rows]), visible, visible.item(), chosen)
    return q[query], rotation[query], sinks, heads, window, entries


@both_back_ends
@pytest.mark.parametrize(
    ("layer", "starts"),
    [
        (replace(RAGGED["sparse"], top_k=20), [0, 17]),
        (RAGGED["latent"], [30]),
        (RAGGED["heavy"], [5, 56, 250]),
    ],
    ids=["past top-k", "latent", "past a span"],
)
def test_a_row_does_not_depend_on_its_company(layer, starts, dtype, tensor_units):
    args = attend_arguments(layer, dtype, runs(starts, 16))
    with forcing(tensor_units=tensor_units):
        together = attend(*args)
        for b, n in np.ndindex(len(starts), 16):
            assert mx.array_equal(attend(*alone(args, b, n))[0, 0], together[b, n])


@counts_bytes
@decode_and_prefill
def test_only_chosen_keys_are_read(length, metal):
    layer = Layer(32, 256, 256, 8, window=0, entries=4000, top_k=32)  # no lane is past the end
    args = attend_arguments(layer, mx.bfloat16, runs([3000], length))
    attend(*args)
    launch = metal.log[0]
    row_bytes = 2 * layer.width
    distinct = len(np.unique(np.array(args[-1].chosen)))
    assert launch.bytes_touched["entries"] == distinct * row_bytes
    assert launch.bytes_read["entries"] == launch.threadgroups * layer.top_k * row_bytes
    assert launch.threadgroups == length * layer.heads // 16


def test_prefill_work_is_capped_for_each_launch(metal, monkeypatch):
    args = attend_arguments(RAGGED["sparse"], mx.float32, runs([0, 40], 19))
    whole = attend(*args)
    monkeypatch.setattr(slices, "MAX_LAUNCH_FLOPS", 1_300_000)
    assert mx.array_equal(attend(*args), whole)
    assert metal.launches == {"attend": 1 + 3}
    assert [launch.threadgroups for launch in metal.log] == [38, 14, 14, 10]


@pytest.mark.parametrize(
    "positions", [[[5]], runs([40], 17), [[5] * 17]], ids=["decode", "prefill", "no choice"]
)
def test_the_self_check_reaches_every_variant(positions, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    arguments = attend_arguments(RAGGED["sparse"], mx.bfloat16, positions)
    for launcher in attend.launchers_for(*arguments):
        assert attend.trusts(launcher)


def test_a_packed_buffer_of_one_entry_gives_the_bits_of_a_roomy_one(metal):
    """A row that leaves a batch keeps no spare room, and its reply must not depend on that."""
    layer = Layer(4, 64, 64, 8, window=5, entries=20)
    *rest, entries = attend_arguments(layer, mx.bfloat16, runs([400], 2))
    roomy = Packed(Affine(mx.bfloat16, 4, 64), tuple(mx.quantize(entries.buffer.data, 64, 4)))
    results = [
        attend(*rest, Entries(buffer, mx.array([[0, 1]]), 1))
        for buffer in (roomy, roomy.mapped(lambda array: array[:, :1]))
    ]
    assert metal.launches["attend"] == 2 and mx.array_equal(*results)
