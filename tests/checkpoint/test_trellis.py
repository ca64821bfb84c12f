"""The trellis format, against a reading of docs/trellis.md that goes bit by bit."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_hyds.checkpoint import trellis
from mlx_hyds.checkpoint.formats import Packed, Trellis
from mlx_hyds.checkpoint.weights import Weight, recognize
from mlx_hyds.errors import InputError

MAGNITUDES = {
    2: np.array([1, 3, 6, 12]) / 2,
    3: np.array([1, 3, 5, 7, 10, 14, 20, 28]) / 4,
    4: np.array([1, 3, 5, 7, 9, 11, 13, 15, 18, 22, 26, 30, 36, 44, 52, 60]) / 8,
}


def specified_row(words, scales, channel_scales, bits):
    width, row = len(channel_scales), []
    group = width // len(scales)
    for n in range(width):
        if n % min(group, 64) == 0:
            p1 = p2 = p3 = 0
        block, span, i = words[n // 32 * bits :], n // 16 % 2, n % 16
        p0, sign = block[span] >> 2 * i & 1, block[span] >> 2 * i + 1 & 1
        high = 0
        if bits > 2:
            high = block[2] >> 2 * i + span & 1 if bits == 3 else block[2 + span] >> 2 * i & 3
        magnitude = MAGNITUDES[bits][4 * high + 2 * (p0 ^ p1 ^ p3 ^ sign) + (p2 ^ sign)]
        row.append((-1) ** sign * magnitude * scales[n // group])
        p1, p2, p3 = p0, p1, p2
    hadamard = np.array([[(-1) ** (i & j).bit_count() for i in range(group)] for j in range(group)])
    return (np.reshape(row, (-1, group)) @ hadamard).ravel() / group**0.5 * channel_scales


def random_tensors(form, shape):
    host = np.random.default_rng(0)
    return {
        name: mx.array(host.integers(0, 2**32, dims, np.uint32))
        if dtype == mx.uint32
        else mx.array(host.standard_normal(dims)).astype(dtype)
        for name, (dtype, dims) in form.arrays("w.weight", shape).items()
    }


@pytest.mark.parametrize("width", [32, 192, 256])
@pytest.mark.parametrize("bits", trellis.BITS)
def test_stored_experts_read_as_specified(bits, width):
    form, shape = Trellis(mx.bfloat16, bits, trellis.group_for(width)), (3, 2, width)
    tensors = random_tensors(form, shape)
    stored = recognize(tuple(tensors), tensors, shape)
    assert stored.format == form
    weight = Weight("w.weight", shape, ((stored, 0),), False, True, form)

    def fetch(name, start, stop):
        return tensors[name].flatten(0, 1)[start:stop]

    words, scales, channels = (x.tolist() for x in tensors.values())
    rows = [
        specified_row(words[e][r], scales[e][r], channels[e][0], bits) for e, r in np.ndindex(3, 2)
    ]
    for start, stop in ((0, 6), (2, 6), (3, 4)):
        values = weight.read(fetch, start, stop).values()
        np.testing.assert_allclose(values, rows[start:stop], atol=1e-4)
    codes = tensors["w.weight"]
    assert mx.array_equal(trellis.pack(trellis.unpack(codes, bits), bits), codes)


@pytest.mark.parametrize("shape", [(2048, 4096), (4096, 2048), (3072, 7168), (6144, 2048)])
@pytest.mark.parametrize("bits", trellis.BITS)
def test_scales_add_little_at_real_widths(bits, shape):
    form = Trellis(mx.bfloat16, bits, trellis.group_for(shape[-1]))
    assert bits < 8 * form.nbytes((8, *shape)) / (8 * np.prod(shape)) <= bits + 0.04


def test_misshapen_or_infinite_channel_scales_are_noticed():
    form, shape = Trellis(mx.float16, 2, 64), (3, 2, 64)
    tensors = random_tensors(form, shape)
    codes, scales, channels = tensors.values()
    assert Packed(form, (codes, scales, channels)).is_finite()
    assert not Packed(form, (codes, scales, channels / 0)).is_finite()
    with pytest.raises(InputError, match="no known way"):
        recognize(tuple(tensors), tensors | {"w.channel_scales": channels[:1]}, shape)
