"""The tile product of metal/tiles.h, on both back ends."""

import mlx.core as mx
import pytest

from devtools.attention.layers import Layer, attend_arguments, index_arguments
from devtools.metalsim.intercept import HAS_GPU
from devtools.metalsim.kernels import run
from mlx_hyds.ops.attend import attend
from mlx_hyds.ops.index_scores import index_scores
from mlx_hyds.ops.runtime.kernel import SOURCES
from mlx_hyds.ops.runtime.tensor_units import tile_variants
from tests.ops.planting import plant

# From a [16, 16] and b [32, 16]: a x transpose(b), by each product, and then its first 8 rows.
PRODUCTS = """
#define EACH for (int n = 0; n < 2; n++) for (int r = 0; r < 2; r++) for (int j = 0; j < 4; j++)
#define ROW(tile) tile.row(i, r, j)
#define COLUMN(tile) tile.column(i, r, j)
Tile<T> left, right[2], right_rows[2];
DotTile<T> dot_left;
Tile<float> sums[2] = {};
DotTile<float> dots[2] = {}, few[2] = {};
EACH {
  left.at[r][j] = a[ROW(left) * 16 + COLUMN(left)];
  dot_left.at[r][j] = a[ROW(dot_left) * 16 + COLUMN(dot_left)];
  right[n].at[r][j] = b[(n * 16 + COLUMN(left)) * 16 + ROW(left)];
  right_rows[n].at[r][j] = b[(n * 16 + ROW(left)) * 16 + COLUMN(left)];
}
for (int twice = 0; twice < 2; twice++) {
  multiply_add(sums, left, right);
  multiply_add_transposed(dots, dot_left, right_rows);
  multiply_add_transposed(few, dot_left, right_rows, 8);
}
EACH {
  const int at = ROW(dot_left) * 32 + n * 16 + COLUMN(dot_left);
  out[ROW(left) * 32 + n * 16 + COLUMN(left)] = sums[n].at[r][j];
  out[512 + at] = dots[n].at[r][j];
  if (at < 256) out[1024 + at] = few[n].at[r][j];
}
"""


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
def test_products(dtype, metal):
    values = mx.random.randint(-9, 10, (48, 16), key=mx.random.key(0))
    a, b = mx.split(values.astype(mx.float32), [16])
    product = 2 * a @ b.T
    text = "".join((SOURCES / name).read_text() for name in ("common.h", "tiles.h"))
    for variant in tile_variants(dtype):
        header = f"#define TENSOR_UNITS {variant.options['tensor_units']:d}\n{text}"
        out = run(
            PRODUCTS,
            header=header.replace('#include "common.h"', ""),
            a=a.astype(dtype),
            b=b.astype(dtype),
            template=[("T", dtype)],
            threads=32,
            size=40 * 32,
        )
        assert mx.array_equal(out.reshape(40, 32), mx.concatenate([product, product, product[:8]]))


@pytest.mark.parametrize(
    ("architecture", "dtype", "offered"),
    [
        ("applegpu_g15d", mx.bfloat16, [False]),
        ("applegpu_g17s", mx.bfloat16, [True, False]),
        ("applegpu_g20g", mx.float16, [True, False]),
        ("applegpu_g17s", mx.float32, [False]),
    ],
)
def test_tensor_units_are_offered_where_they_can_help(architecture, dtype, offered, monkeypatch):
    monkeypatch.setattr(mx, "device_info", lambda: {"architecture": architecture})
    variants = tile_variants(dtype)
    assert [variant.options["tensor_units"] for variant in variants] == offered
    assert [variant.optional for variant in variants] == offered


@pytest.mark.skipif(HAS_GPU, reason="this Mac may have no tensor units to break")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("op", "right", "wrong"),
    [
        (attend, "return n + 8 * i;", "return 2 * n + i;"),
        (index_scores, "b[n] = right[n / 8]", "b[n] = right[1 - n / 8]"),
        (index_scores, "Primitives.h>", "Absent.h>"),
    ],
    ids=["another layout of rows", "another order of tiles", "no Metal 4"],
)
def test_tensor_units_that_fail_give_way_silently(
    op, right, wrong, unchecked_mac, monkeypatch, tmp_path
):
    plant(monkeypatch, tmp_path, "tiles.h", right, wrong)
    if op is attend:
        arguments = attend_arguments(Layer(10, 32, 32, 4, 6, entries=50), mx.bfloat16, [[40]])
    else:
        arguments = index_arguments(3, 32, 5, mx.bfloat16, [[9]], 9)
    tensor, simdgroup, *_ = op.launchers_for(*arguments)
    assert mx.array_equal(op(*arguments), simdgroup(*arguments))
    assert op.trusts(simdgroup)
    assert not op.trusts(tensor)
