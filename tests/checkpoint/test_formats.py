import mlx.core as mx
import numpy as np
import pytest
import torch

from devtools.releases import published
from mlx_hyds.checkpoint.formats import FLOATS, MODES, MXFP4, MXFP8, NVFP4, Affine, Packed, normal
from mlx_hyds.checkpoint.weights import Weight, recognize, scale_bytes
from mlx_hyds.converter.quantize.quantize import quantize

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def decode_fp8(codes):
    return torch.from_numpy(codes.copy()).view(torch.float8_e4m3fn).float().numpy()


def decode_fp4(codes):
    return FP4[np.stack([codes & 15, codes >> 4], axis=-1)].reshape(len(codes), -1)


def powers(exponents):
    return np.exp2(exponents.astype(np.float32) - 127)


def read(codes, scales, shape, start=0, stop=None, any_scales=False):
    arrays = {"w": mx.array(codes), "s": mx.array(scales)}
    stored = recognize(("w", "s"), arrays, shape)
    stored = stored.with_any_scales() if any_scales else stored
    weight = Weight("w", shape, ((stored, 0),), False, True, stored.format)
    return weight.read(lambda name, first, last: arrays[name][first:last], start, stop)


@pytest.mark.parametrize("seed", range(12))
def test_any_rows_of_block_scaled_fp8_keep_their_codes_and_values(seed):
    rng = np.random.default_rng(seed)
    rows, width = int(rng.integers(2, 400)), 32 * int(rng.integers(2, 12))
    codes = rng.choice([c for c in range(256) if c & 127 != 127], (rows, width)).astype(np.uint8)
    exponents = rng.integers(100, 140, (-(-rows // 128), -(-width // 128)), np.uint8)
    start, stop = sorted(int(row) for row in rng.choice(rows + 1, 2, replace=False))

    packed = read(codes, powers(exponents) if seed % 2 else exponents, (rows, width), start, stop)

    scales = np.kron(powers(exponents), np.ones((128, 128), np.float32))[:rows, :width]
    assert packed.format.mode == "mxfp8"
    assert np.array(packed.arrays[0]).tobytes() == codes[start:stop].tobytes()
    assert np.array_equal(packed.values(), (decode_fp8(codes) * scales)[start:stop])


@pytest.mark.parametrize("seed", range(6))
def test_any_rows_of_fp8_with_any_block_scales_are_code_times_scale(seed):
    rng = np.random.default_rng(seed)
    rows, width = int(rng.integers(2, 400)), 32 * int(rng.integers(2, 12))
    codes = rng.integers(0, 256, (rows, width), np.uint8)  # two of which mean NaN
    blocks = rng.uniform(1e-5, 1e-2, (-(-rows // 128), -(-width // 128))).astype(np.float32)
    start, stop = sorted(int(row) for row in rng.choice(rows + 1, 2, replace=False))

    packed = read(codes, blocks, (rows, width), start, stop, any_scales=True)

    scales = np.kron(blocks, np.ones((128, 128), np.float32))[:rows, :width]
    assert np.array_equal(packed.values(), (decode_fp8(codes) * scales)[start:stop], equal_nan=True)


def test_fp4_keeps_its_codes_and_values():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 256, (9, 48), np.uint8)
    exponents = rng.integers(100, 140, (9, 3), np.uint8)
    packed = read(codes.view(np.int8), exponents, (9, 96))
    assert packed.format.mode == "mxfp4"
    assert np.array(packed.arrays[0]).tobytes() == codes.tobytes()
    assert np.array_equal(packed.values(), decode_fp4(codes) * powers(exponents).repeat(32, 1))


@pytest.mark.parametrize(
    ("name", "width", "decode", "scale_rows", "error"),
    # The expected products include DeepSeek's rounding of activations, which we leave out.
    [("wq_a", 4096, decode_fp8, 1, 0.01), ("w2", 2048, decode_fp4, 8, 0.05)],
)
def test_real_bytes_arrive_bit_for_bit(name, width, decode, scale_rows, error):
    def sample(part):
        return np.fromfile(published(f"deepseek-v4/weight-samples/{name}.{part}.bin"), np.uint8)

    codes, exponents = sample("weight").reshape(8, -1), sample("scale").reshape(scale_rows, -1)
    packed = read(codes, exponents, (8, width))

    scales = powers(exponents).repeat(width // exponents.shape[1], 1)
    assert np.array(packed.arrays[0]).tobytes() == codes.tobytes()
    assert np.array_equal(packed.values(), decode(codes) * scales)
    x, expected = (mx.array(sample(part)).view(mx.bfloat16) for part in ("input", "expected"))
    product = packed.values() @ x
    assert mx.linalg.norm(product - expected) < error * mx.linalg.norm(expected)


def test_only_powers_of_two_become_scale_bytes():
    scales = mx.array([1, 2.0**-9, 2.0**20, 1.5, -2, float("inf"), float("nan")])
    assert scale_bytes(scales).tolist() == [127, 118, 147, 255, 255, 255, 255]


@pytest.mark.parametrize("dtype", FLOATS.values(), ids=FLOATS)
def test_non_finite_floats_are_found_whatever_their_sign(dtype):
    largest = mx.finfo(dtype).max
    for value in (largest, -largest, 0.0, float("inf"), -float("inf"), float("nan"), -float("nan")):
        rows = mx.array([[1.0, value, -1.0]]).astype(dtype)
        assert Packed.dense(rows).is_finite() == np.isfinite(value)


def test_non_finite_fp8_codes_and_scales_are_found():
    def finite(mode, code, scale):
        arrays = mx.full((1, 32), code, mx.uint8).view(mx.uint32), mx.array([[scale]], mx.uint8)
        return Packed(MODES[mode].sized(mx.uint8, None, None), arrays).is_finite()

    assert [code for code in range(256) if not finite("mxfp8", code, 127)] == [127, 255]
    assert all(finite("mxfp4", code, 254) for code in range(256))
    assert not finite("mxfp4", 0, 255)
    assert not finite("nvfp4", 0, 127)


@pytest.mark.parametrize(
    "target",
    [Affine(mx.bfloat16, b, g) for b, g in [(2, 128), (3, 64), (5, 32), (6, 64), (8, 32)]]
    + [MXFP4, MXFP8, NVFP4],
    ids=str,
)
def test_formats_describe_and_recognize_what_mlx_makes(target):
    shape = (2, 5, 256)
    made = mx.quantize(mx.zeros(shape, mx.bfloat16), **target.options)
    described = target.arrays("m.weight", shape)
    assert list(described.values()) == [(array.dtype, array.shape) for array in made]
    assert target.nbytes(shape) == sum(array.nbytes for array in made)
    arrays = dict(zip(described, made, strict=True))
    assert recognize(tuple(arrays), arrays, shape).format == target


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_every_mode_is_rounded_stored_recognized_and_decoded_as_it_says(mode):
    shape, rng = (2, 8, 192), np.random.default_rng(0)
    form = mode.sized(mx.float32, None, None).for_width(shape[-1])
    values = normal(rng, shape)
    packed = quantize(values, form) if form.quantized else Packed.dense(values.flatten(0, 1))
    error = packed.values().reshape(shape) - values
    assert mx.square(error).mean() < 0.02 and packed.is_finite()

    described = form.arrays("m.weight", shape)
    stored = Weight("m.weight", shape, (), False, True, form).parameters(packed)
    assert {name: (x.dtype, x.shape) for name, x in stored.items()} == described
    assert form.nbytes(shape) == sum(array.nbytes for array in packed.arrays)
    assert recognize(tuple(stored), stored, shape).format == form
    assert form.made_portable().portable
    if form.readable:
        assert [(x.dtype, x.shape) for x in form.random(rng, shape, 1.0)] == [*described.values()]
