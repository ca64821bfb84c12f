import mlx.core as mx
import pytest

from mlx_hyds.ops.compress_kv import compress_kv
from mlx_hyds.ops.norm_rope import draw_rotation
from mlx_hyds.ops.runtime.examples import Draw
from tests.ops.compare import assert_matches_definition

# An entry's width, the ratio, a slot's values, rotated pairs, and the first channel in the ring.
COMPRESSORS = {
    "sparse": (512, 4, 1024, 32, 0),
    "index": (128, 4, 256, 32, 2048),
    "heavy": (512, 128, 512, 32, 0),
    "ragged": (96, 3, 192, 5, 10),
}


def arguments(compressor, dtype):
    dims, ratio, width, pairs, first = COMPRESSORS[compressor]
    draw = Draw()
    slots = draw.normal([2, 2 * ratio + 31, first + 2 * width + 6], scale=20.0)
    starts = mx.array([[0, 1], [2**20 // ratio - 2, 2**20 // ratio - 1]]) * ratio
    bias, norm = draw.normal([ratio, width]), draw.norm(dims, dtype, 1e-2)
    return slots, starts, bias, norm, draw_rotation(draw, 2, 2, pairs), dtype, first


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_matches_the_definition(compressor, dtype, metal):
    assert_matches_definition(compress_kv, *arguments(compressor, dtype))
    assert metal.launches == {"compress_kv": 1}


def test_the_self_check_passes_in_float16(metal, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert compress_kv.trusts(compress_kv.launcher_for(*arguments("ragged", mx.float16)))
