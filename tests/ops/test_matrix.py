"""The readers of metal/weights.h, on their own."""

import mlx.core as mx
import pytest

from devtools.metalsim.kernels import run
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.kernel import SOURCES
from tests.ops.compare import formats

HEADER = "".join(
    line
    for name in ("common.h", "weights.h")
    for line in (SOURCES / name).read_text().splitlines(keepends=True)
    if not line.startswith(("#include", "#pragma once"))
)
FAR = 384 * 3072 * 7168  # the values in one of Pro's stacks of experts: nearly 2^33


@pytest.mark.parametrize("form", formats(mx.float32), ids=lambda form: f"{form.mode}{form.bits}")
def test_every_code_is_decoded_exactly_and_offsets_have_64_bits(metal, form):
    matrix = Draw().matrix([5, 1024], form)
    field = "values" if form.mode == "dense" else "words"
    source = f"""
        const auto reader = {form.reader("w")};
        float values[16];
        const uint chunk = {8 if form.bits in (0, 8) else 16}, at = i / chunk * chunk;
        decode(reader.skip(1024), at, values);
        out[i] = i ? values[i - at] : float(reader.skip({FAR}ul).{field} - reader.{field});
    """
    arrays = dict(zip(form.inputs("w"), matrix.arrays, strict=True))
    out = run(source, header=HEADER, threads=4096, size=4096, **arrays)
    assert out[0].item() == FAR * (form.bits or 32) // 32
    expected = matrix.mapped(lambda part: part[1:]).values().flatten()
    # An affine value is a product and a sum, which a GPU may fuse.
    assert mx.allclose(out[1:], expected[1:], rtol=0, atol=1e-6 if form.mode == "affine" else 0)
