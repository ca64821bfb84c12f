import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_hyds.ops.norm_rope import draw_rotation, norm_rope
from mlx_hyds.ops.runtime.examples import Draw
from tests.ops.compare import assert_matches_definition

# Width, normed channels, rotated pairs and the kind of norm.
CHAINS = {
    "deepseek": (512, 512, 32, nn.RMSNorm),
    "hy4": (576, 512, 32, nn.RMSNorm),
    "hy4 index": (128, 128, 32, nn.LayerNorm),
    "ragged": (96, 70, 3, nn.LayerNorm),
}


def arguments(chain, dtype):
    width, normed, pairs, kind = CHAINS[chain]
    draw, norm = Draw(), kind(normed, 1e-2)
    norm.update({name: draw.normal([normed], dtype) for name in norm.parameters()})
    return draw.normal([2, 3, width], dtype) + 1, draw_rotation(draw, 2, 3, pairs), norm


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
@pytest.mark.parametrize("chain", CHAINS)
def test_matches_the_definition(chain, dtype, metal):
    assert_matches_definition(norm_rope, *arguments(chain, dtype))
    assert metal.launches == {"norm_rope": 1}


def test_the_self_check_passes_in_float16(metal, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert norm_rope.trusts(norm_rope.launcher_for(*arguments("ragged", mx.float16)))
