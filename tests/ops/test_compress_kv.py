import mlx.core as mx
import pytest

from mlx_hyds.ops.compress_kv import Pool, compress_kv
from mlx_hyds.ops.norm_rope import draw_rotation
from mlx_hyds.ops.runtime.agreement import arrays_in
from mlx_hyds.ops.runtime.examples import Draw
from tests.ops.compare import assert_matches_definition

# The ratio, the rotated pairs, and for each pool an entry's width and a slot's values.
LAYERS = {
    "sparse": (4, 32, (512, 1024), (128, 256)),
    "heavy": (128, 32, (512, 512)),
    "ragged": (3, 5, (34, 34), (96, 192)),
}


def arguments(layer, dtype, writes):
    ratio, pairs, *widths = LAYERS[layer]
    draw, size = Draw(), 2 * ratio + 31
    channels = 2 * sum(width for _, width in widths)
    starts = mx.array([[0, 1], [2**20 // ratio - 2, 2**20 // ratio - 1]]) * ratio
    # One sequence's rows wrap round the ring's end, and the other's complete its last group.
    slots = (mx.array([[size - 2], [starts[1, 1] + ratio - 3]]) + mx.arange(5)) % size
    write = (draw.normal([2, 5, channels], scale=20.0), slots[..., None]) if writes else None
    pools = [Pool(draw.normal([ratio, w]), draw.norm(dims, dtype, 1e-2)) for dims, w in widths]
    ring = draw.normal([2, size, channels], scale=20.0)
    return ring, write, starts, draw_rotation(draw, 2, 2, pairs), *pools


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_matches_the_definition(layer, dtype, metal):
    assert_matches_definition(compress_kv, *arguments(layer, dtype, writes=True))
    assert metal.launches == {"compress_kv": 1}


def test_a_write_gives_the_bits_of_a_ring_that_was_written_before(metal):
    ring, (rows, slots), *rest = arguments("ragged", mx.float32, writes=True)
    fused = compress_kv(ring, (rows, slots), *rest)
    separate = compress_kv(mx.put_along_axis(ring, slots, rows, axis=1), None, *rest)
    assert all(map(mx.array_equal, arrays_in(fused), arrays_in(separate)))


@pytest.mark.parametrize("writes", [False, True])
def test_the_self_check_passes_in_float16(metal, tmp_path, monkeypatch, writes):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert compress_kv.trusts(compress_kv.launcher_for(*arguments("ragged", mx.float16, writes)))
